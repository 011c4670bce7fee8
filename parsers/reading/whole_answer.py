"""Reading calls that are the whole answer. There, a fence, a pair of tags or a missing opener marks no example."""

import re
from dataclasses import replace
from functools import lru_cache

from parsers import declaration
from parsers.declaration import EnvelopeBody, Format, Section
from parsers.events import Call, Event
from parsers.format_markers import markers_of
from parsers.markers import MarkerSet, marker_set
from parsers.reading.bodies.json_checks import members_of
from parsers.reading.section_reader import Certainty, SectionReader
from parsers.reading.tape import Mismatch, ReaderContext, Reading, Tape
from parsers.tool_names import ToolNames

_FENCE_SIGNS = {sign: re.compile(f"{sign}*") for sign in "`~"}
_WORD = re.compile(r"[\w+#.:-]*")
_MAX_WORD_LENGTH = 32
_ARGUMENTS_KEY = re.compile(r"""(?:arguments|parameters|args)["']?\s*:""")


def read_whole_answer(context: ReaderContext, watched: MarkerSet) -> Reading[list[Event]]:
    """The events of such calls, if only the end of the turn follows. If there are none, the caller must rewind."""
    tape, events = context.tape, list[Event]()
    yield from tape.skip_space()
    if (yield from tape.peek()) not in ("`", "~", "<", "{", "[") or (yield from tape.next(watched)):
        return []
    try:
        closer = yield from _read_enclosure(tape)
        call_context = context if (yield from tape.next(context.markers.call_starts)) else _without_openers(context)
        start = tape.offset
        while (yield from tape.next(call_context.markers.call_starts)):
            if not (yield from SectionReader(call_context, events.append, Certainty.DRAFT).read()):
                return []
            yield from tape.skip_space()
    except Mismatch:
        return []
    if call_context is not context and not _are_plainly_calls(events, tape.since(start), context.tools):
        return []
    yield from tape.accept(marker_set(closer, *context.markers.call_closers.texts))
    yield from tape.skip_space()
    return events if events and (yield from stops_here(context)) else []


def stops_here(context: ReaderContext) -> Reading[bool]:
    """Skip any markers that end a turn, and return whether the model has stopped."""
    tape = context.tape
    while (yield from tape.accept(context.markers.turn_ends)):
        yield from tape.skip_space()
    return (yield from tape.at_clean_stop())


def _are_plainly_calls(events: list[Event], text: str, tools: ToolNames) -> bool:
    """Whether each has arguments that suit its tool. Mere data may name a tool too, as a list of tools does."""
    calls = [event for event in events if isinstance(event, Call)]
    given = (((members_of(call.arguments) or {}).keys(), tools.types_of(call.name).keys) for call in calls)
    has_arguments = len(_ARGUMENTS_KEY.findall(text)) >= len(calls)
    return has_arguments and all(not (keys and declared) or keys & declared.keys() for keys, declared in given)


def _read_enclosure(tape: Tape) -> Reading[str]:
    """Consume what opens code or an element, if that comes next, and return its closer."""
    first, closer = (yield from tape.peek()), ""
    if first in _FENCE_SIGNS:
        closer = yield from tape.take_while(_FENCE_SIGNS[first], _MAX_WORD_LENGTH)
        if len(closer) >= 3:
            yield from tape.take_while(_WORD, _MAX_WORD_LENGTH)
    elif first == "<":
        tape.take(first)
        closer = f"</{(yield from tape.take_while(_WORD, _MAX_WORD_LENGTH))}>"
        if not (yield from tape.accept(marker_set(">"))):
            raise Mismatch
    yield from tape.skip_space()
    return closer


def _without_openers(context: ReaderContext) -> ReaderContext:
    format = _bare_format(context.format) if context.reads_bare_json and context.tools.known else context.format
    return replace(context, format=format, markers=markers_of(format))


@lru_cache(maxsize=256)
def _bare_format(format: Format) -> Format:
    """The format as a model writes it when it forgets the opener before a call's envelope."""
    bodies = [each.call.body for each in format.calls if each.call.opener and isinstance(each.call.body, EnvelopeBody)]
    return replace(format, calls=tuple(Section(declaration.CallSyntax("", body)) for body in bodies[:1]))
