"""Cutting the assistant's own words out of a rendered probe, and comparing texts without splitting a marker."""

import re

from parsers.declaration import Between
from parsers.detection.probes import NAMES, PROBE_ANSWER, PROBE_QUESTION, RenderedProbes
from parsers.markers import TAG

_UNIT = re.compile(rf"{TAG.pattern}|\{{[a-z]+\}}|\w+|.", re.DOTALL)
"""Matches a piece that a comparison never splits: a tag, a hole, a word, or else one character."""
_VISIBLE_UNIT = re.compile(rf"(?!\s)(?:{_UNIT.pattern})")


def common_prefix(one: str, other: str) -> str:
    return "".join(_common_units(_units(one), _units(other)))


def common_suffix(one: str, other: str) -> str:
    return "".join(reversed(_common_units(_units(one)[::-1], _units(other)[::-1])))


def after_question(rendered: RenderedProbes, probe: str) -> str:
    return rendered.get(probe, "").partition(PROBE_QUESTION)[2]


def role_header(rendered: RenderedProbes) -> str:
    """The text between the question and every reply. A generation prompt may hold more than this."""
    return _shared_lead(rendered).removesuffix(begun_opener(rendered))


def begun_opener(rendered: RenderedProbes) -> str:
    """The sign for a recipient, such as `>>>`, if every reply starts with one. It looks like part of the header."""
    lead = _shared_lead(rendered)
    calls = _without_lead(after_question(rendered, "two calls"), lead)
    if not calls.startswith(NAMES[0]) or NAMES[1] not in calls:
        return ""
    shared = common_suffix(lead, calls.partition(NAMES[1])[0]).lstrip()
    # The marker that ends every message also stands before each recipient, and is not part of the sign.
    end = TAG.match(after_question(rendered, "answer").partition(PROBE_ANSWER)[2])
    return shared.removeprefix(end[0] if end else "").lstrip()


def turn(rendered: RenderedProbes, probe: str, until: str) -> str:
    """The assistant's turn in a probe, up to the word `until` or else to the end."""
    return _without_lead(after_question(rendered, probe), role_header(rendered)).partition(until)[0]


def without_spans(text: str, spans: tuple[Between, ...]) -> str:
    """Drop the empty reasoning or answer that some templates start every turn with."""
    for marker in (marker.strip() for span in spans for marker in (span.opener, span.closer)):
        if marker and text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text


def _shared_lead(rendered: RenderedProbes) -> str:
    """The text that follows the question in every probe, whatever the reply is."""
    question = after_question(rendered, "question")
    replies = [after_question(rendered, probe) for probe in ("answer", "call", "thought") if probe in rendered]
    lead = replies[0] if replies else question
    for reply in replies:
        lead = _common_leads(lead, reply)[0]
    agreed = _common_leads(lead, question)[0]
    # A generation prompt may put one more message of its own before the header.
    return lead if question.endswith(lead.removeprefix(agreed).strip() or "\0") else agreed


def _without_lead(text: str, lead: str) -> str:
    own, shared = _common_leads(text, lead)
    return text.removeprefix(own) if shared.strip() == lead.strip() else text


def _common_leads(one: str, other: str) -> tuple[str, str]:
    """The beginning that two texts share, as each spells it. A template may indent one header in two ways."""
    one_end = other_end = 0
    for ours, theirs in zip(_VISIBLE_UNIT.finditer(one), _VISIBLE_UNIT.finditer(other), strict=False):
        if ours[0] != theirs[0]:
            break
        one_end, other_end = ours.end(), theirs.end()
    framing = common_prefix(one[one_end:], other[other_end:])
    return one[:one_end] + framing, other[:other_end] + framing


def _units(text: str) -> list[str]:
    return [match[0] for match in _UNIT.finditer(text)]


def _common_units(ones: list[str], others: list[str]) -> list[str]:
    pairs = enumerate(zip(ones, others, strict=False))
    return ones[: next((at for at, (one, other) in pairs if one != other), min(len(ones), len(others)))]
