"""Cutting the assistant's own words out of a rendered probe, and comparing texts without splitting a marker."""

import re

from parsers.detection.probes import QUESTION, Rendered

MARKER = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")
_UNIT = re.compile(rf"{MARKER.pattern}|\{{[a-z]+\}}|\w+|.", re.DOTALL)


def common_prefix(one: str, other: str) -> str:
    return "".join(_shared(_UNIT.findall(one), _UNIT.findall(other)))


def common_suffix(one: str, other: str) -> str:
    return "".join(reversed(_shared(_UNIT.findall(one)[::-1], _UNIT.findall(other)[::-1])))


def _shared(ones: list[str], others: list[str]) -> list[str]:
    pairs = enumerate(zip(ones, others, strict=False))
    return ones[: next((at for at, (one, other) in pairs if one != other), min(len(ones), len(others)))]


def after_question(rendered: Rendered, probe: str) -> str:
    return rendered.get(probe, "").partition(QUESTION)[2]


def role_header(rendered: Rendered) -> str:
    """What stands between the question and every reply. A generation prompt may hold more."""
    header = after_question(rendered, "question")
    for probe in ("answer", "call", "thought"):
        if probe in rendered:
            header = common_prefix(header, after_question(rendered, probe))
    return header


def turn(rendered: Rendered, probe: str, until: str) -> str:
    """From the start of the assistant's turn up to the word `until`, or else to the end."""
    return after_question(rendered, probe).removeprefix(role_header(rendered)).partition(until)[0]
