"""Reading a call's tagged parameters into one JSON object."""

import html

from parsers.declaration import CallSyntax, TagsBody
from parsers.delimiter import delimiter
from parsers.format_markers import FormatMarkers
from parsers.markers import marker_set
from parsers.reading.bodies.nested_tags import closer_of, is_nested, read_nested
from parsers.reading.bodies.notations import JSON
from parsers.reading.bodies.raw_value import RawValue
from parsers.reading.bodies.strings import encode
from parsers.reading.bodies.value_end import ValueEnd
from parsers.reading.bodies.value_reader import ValueReader
from parsers.reading.delimiter_reader import DelimiterMatch, read_delimiter, skip_doubling
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, Reading, Sink, Tape
from parsers.schema.types import SchemaTypes


class TagsReader:
    """Reads the parameters of one call whose body is a `TagsBody`."""

    def __init__(self, tape: Tape, markers: FormatMarkers, call: CallSyntax, pending: PendingCall) -> None:
        body = call.body
        assert isinstance(body, TagsBody)
        self._tape, self._markers, self._body, self._pending = tape, markers, body, pending
        self._call_closer = marker_set(delimiter(call.closer).trigger)
        self._given: set[str] = set()
        """The keys that have been read so far."""
        self._end = ValueEnd(tape, markers, call, pending, self._given)
        lead = body.opener.removeprefix(body.opener.rstrip())
        self._framing = marker_set(lead, lead and "\r" + lead)

    def read(self) -> Reading[None]:
        """Read up to the call's closer, or to where it should have been."""
        pending, write = self._pending, None
        if (yield from self._tape.next(marker_set(delimiter(self._body.opener).trigger))):
            yield from pending.gather(self._tape)
        while True:
            yield from self._tape.skip_space()
            if (yield from self._tape.next(self._call_closer)):
                break
            if found := (yield from self._read_opener()):
                write = write or pending.begin_arguments()
                yield from self._parameter(found, write)
            elif (yield from self._is_complete()):
                break
            else:
                raise Mismatch
        if write:
            write("}")
        else:
            pending.take_arguments("{}")

    def _is_complete(self) -> Reading[bool]:
        """Whether a call that lacks its closer is complete, which only its schema can tell."""
        types = self._pending.types
        has_all = types.required <= self._given and bool(self._given or types.schema is not True)
        return (yield from self._tape.at_end_or(self._markers.after_call)) and has_all

    def _read_opener(self) -> Reading[DelimiterMatch | None]:
        tape, body, repairs = self._tape, self._body, self._pending.repairs
        found = yield from read_delimiter(tape, (body.opener, *body.variants), repairs)
        if found and "missing_tag" in repairs and (tags := delimiter(found.spelling).tags):
            yield from self._check_start_without(tags[-1])
        return found

    def _check_start_without(self, tag: str) -> Reading[None]:
        """If the value's opening tag is missing, its text must start at once, or its start is unknown."""
        tape = self._tape
        if tape.behind(len(tag)) != tag:
            yield from tape.accept(marker_set("\n"))
            first = yield from tape.peek()
            is_markup = first == tag[0] and not (yield from tape.next(marker_set(self._body.closer.strip())))
            if first.isspace() or is_markup:
                raise Mismatch

    def _parameter(self, found: DelimiterMatch, write: Sink) -> Reading[None]:
        tape, body, pending, key = self._tape, self._body, self._pending, found.holes["key"]
        if key not in pending.types.keys and html.unescape(key) in pending.types.keys:
            key = html.unescape(key)
        types = pending.types.member(key, declared_only=True)
        # A tag that comes twice may be part of free text. In any other value it can only be doubled.
        may_double = not types.takes_any_string and "{key}" not in body.closer and bool(body.closer.strip())
        is_doubled = may_double and (yield from skip_doubling(tape, found))
        if key in self._given:
            raise Mismatch
        write(f"{', ' if self._given else '{'}{encode(key)}: ")
        yield from self._value(key, types, found.holes.get("type"), write)
        self._given.add(key)
        if may_double:
            yield from tape.skip_space()
            is_doubled |= bool((yield from tape.accept(marker_set(body.closer.strip()))))
        if is_doubled:
            pending.repairs.add("doubled_tag")
        if body.separator:
            yield from tape.skip_space()
            yield from tape.accept(marker_set(body.separator.strip()))

    def _value(self, key: str, types: SchemaTypes, stated_type: str | None, write: Sink) -> Reading[None]:
        """Read a value and its closer."""
        tape, body = self._tape, self._body
        self._pending.last_value = tape.offset
        framing = yield from tape.accept(self._framing)
        if body.json_values:
            yield from ValueReader(tape, JSON, self._pending).value(types, write)
            if (closer := closer_of(body, key)) and not (yield from read_delimiter(tape, (closer,))):
                raise Mismatch
        elif "{key}" in body.closer and (yield from is_nested(tape, body, key, types)):
            write((yield from read_nested(tape, body, self._end, key, types)))
        else:
            value = RawValue(body, types, stated_type, write)
            yield from self._raw_text(key, framing, value.add)
            value.close()

    def _raw_text(self, key: str, framing: str, add: Sink) -> Reading[None]:
        tape, quote, closer = self._tape, self._body.quote, closer_of(self._body, key)
        self._pending.value_closers |= {closer} - {""}
        if quote and (yield from tape.accept(marker_set(quote.opener))):
            yield from self._end.read_value(key, "", add, quote)
        elif not closer:
            yield from self._end.read_unclosed_value(add)
        # An empty value may have one newline, which frames both its opener and its closer.
        elif not (framing and (yield from tape.accept(marker_set(closer)))):
            yield from self._end.read_value(key, framing, add)
