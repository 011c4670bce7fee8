"""Deriving the spelling of tagged parameters from a rendered call that has two: a text, and then a number."""

import re
from dataclasses import replace

from parsers.declaration import Between, TagsBody
from parsers.detection.excerpts import common_prefix, common_suffix, turn
from parsers.detection.probes import MARKUP, NUMBER, NUMBER_KEY, RESULT, TEXT, TEXT_KEY, RenderedProbes

_PARAMETERS = re.compile(rf"{TEXT_KEY}(.*?){TEXT}(.*?){NUMBER_KEY}(.*?){NUMBER}", re.DOTALL)
_OPENING_BRACKET = re.compile(r"[<\[«⟦]")


def derive_tags(text: str, rendered: RenderedProbes) -> tuple[TagsBody, str] | None:
    """The body's declaration, and the stretch of `text` that the two parameters take up."""
    if not (found := _PARAMETERS.search(text)):
        return None
    before_text, between, before_number = found.groups()
    json_values = before_text == before_number + '"' and between.startswith('"')
    if json_values:
        before_text, between = before_number, between[1:]
    lead = _text_before_keys(text[: found.start()], between)
    if not (lead or json_values):
        # Without a marker, the next key could not be told from more of a raw value.
        return None
    gap = between.removesuffix(lead).replace(TEXT_KEY, NUMBER_KEY)
    last_closer = common_prefix(gap, text[found.end() :])
    closer, separator = last_closer.replace(NUMBER_KEY, "{key}"), gap.removeprefix(last_closer)
    body = TagsBody(f"{lead}{{key}}{before_text}", closer, json_values=json_values, separator=separator)
    if before_text != before_number:
        body = _with_type(body, lead, before_text, before_number)
    if "None" in turn(rendered, "null", RESULT):
        body = replace(body, null="None")
    marked = _PARAMETERS.search(turn(rendered, "markup", RESULT).replace(MARKUP, TEXT))
    if marked and not json_values and marked[1] != before_text:
        body = replace(body, quote=Between(marked[1].removeprefix(before_text), marked[2].removesuffix(between)))
    return body, lead + found[0] + last_closer


def _text_before_keys(before_first: str, between: str) -> str:
    """The text that stands before both keys, without the end of whatever came before each."""
    lead = common_suffix(before_first, between)
    bracket = _OPENING_BRACKET.search(lead)
    if bracket and not between.startswith(lead[: bracket.end()]):
        lead = lead[bracket.start() :]
    return lead.lstrip()


def _with_type(body: TagsBody, lead: str, before_text: str, before_number: str) -> TagsBody:
    """Put a `{type}` hole where the text before a string differs from the text before a number."""
    head, tail = common_prefix(before_text, before_number), common_suffix(before_text, before_number)
    string, other = (middle.removeprefix(head).removesuffix(tail) for middle in (before_text, before_number))
    other_type = None if other in ("number", "integer") else other
    return replace(body, opener=f"{lead}{{key}}{head}{{type}}{tail}", string_type=string, other_type=other_type)
