"""Checking a format against what a template renders: whether it reads the calls back, and whether it writes them."""

import json
import re
from collections.abc import Collection

from parsers.declaration import Format, LiteralBody
from parsers.delimiter import HOLE
from parsers.detection import probes
from parsers.detection.derived_spans import end_of_turn
from parsers.detection.excerpts import turn
from parsers.detection.probes import RESULT, RenderedProbes
from parsers.events import Call, Content, Damaged, Event, Note
from parsers.format_markers import markers_of
from parsers.schema.walk import Json
from parsers.session import open_session
from parsers.writing.layout import layouts, write_arguments

_NESTED_TOOLS = [
    {
        "name": name,
        "parameters": {"properties": {**probes.PARAMETERS["properties"], probes.LIST_KEY: {"type": "array"}}},
    }
    for name in probes.NAMES
]


def writes_probe_call(format: Format, rendered: RenderedProbes) -> bool:
    """Whether the template's call is the format's first spelling, to the character."""
    written = turn(rendered, "call", RESULT)
    # If another section's wrapper stands in the text, the template uses that section's spelling.
    others = {section.opener.strip() for section in format.calls} - {"", format.calls[0].opener.strip()}
    arguments = write_arguments(format.calls[0].call.body, probes.ARGUMENTS)
    for layout in layouts(format):
        text = (layout.opening + layout.before + arguments + layout.after).strip()
        pattern = r"\w+".join(map(re.escape, HOLE.split(text)[::2]))
        if re.search(pattern, written) and not any(opener in written for opener in others):
            return True
    return False


def reads_probe_calls(format: Format, rendered: RenderedProbes, repairs: Collection[str] = ()) -> bool:
    """Whether one call and two calls are read back whole, with no text around them and no repairs but `repairs`."""
    return all(_reads_probe(format, rendered, probe, probes.ARGUMENTS, repairs) for probe in ("call", "two calls"))


def reads_any_value(format: Format, rendered: RenderedProbes) -> bool:
    """Whether nested values, and text with markup in it, are read back too."""
    body = format.calls[0].call.body
    values = {"nested": probes.NESTED_ARGUMENTS, "markup": probes.MARKUP_ARGUMENTS}
    if repr(probes.NESTED_ARGUMENTS[probes.LIST_KEY]) in rendered.get("nested", "") and isinstance(body, LiteralBody):
        del values["nested"]  # The template has no way to write a list, and prints Python's.
    return all(_reads_probe(format, rendered, *probe, repairs=("quoting", "value_type")) for probe in values.items())


def reads_an_answer(format: Format, rendered: RenderedProbes) -> bool:
    """Whether the template's own plain answer is read as text, and not as a call or as damage."""
    session = open_session(format, _NESTED_TOOLS)
    answer = turn(rendered, "answer", probes.PROBE_ANSWER) + probes.PROBE_ANSWER
    events = session.feed(answer) + session.finalize("stop")
    text = "".join(event.text for event in events if isinstance(event, Content))
    has_opener = any(opener in text for opener in markers_of(format).call_openers)
    return not (has_opener or any(isinstance(event, Call | Damaged) for event in events))


def _reads_probe(
    format: Format, rendered: RenderedProbes, probe: str, arguments: Json, repairs: Collection[str]
) -> bool:
    text, end = turn(rendered, probe, RESULT), end_of_turn(rendered, format.answer)
    expected = [(name, arguments) for name in probes.NAMES[: text.count(str(probes.NUMBER))]]
    # A turn of calls may end in a way of its own, and then we cannot tell where.
    end_at = text.find(end, text.rfind(str(probes.NUMBER))) if end and not format.messages else -1
    if is_whole_turn := end_at >= 0:
        text = text[:end_at]
    session, calls = open_session(format, _NESTED_TOOLS), list[object]()
    for event in session.feed(text) + session.finalize("stop"):
        if len(calls) == len(expected) and not is_whole_turn:
            break
        if isinstance(event, Call):
            calls.append((event.name, json.loads(event.arguments)))
        elif _is_misreading(event, repairs):
            return False
    return calls == expected and (bool(calls) or probe != "call")


def _is_misreading(event: Event, repairs: Collection[str]) -> bool:
    if isinstance(event, Note):
        return event.kind not in ("stray_marker", *repairs)
    return isinstance(event, Damaged) or (isinstance(event, Content) and not event.text.isspace())
