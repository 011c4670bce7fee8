"""Reading a call's tagged parameters into one JSON object."""

import html
from json.encoder import encode_basestring

from parsers.declaration import TagsBody
from parsers.header import header
from parsers.lexicon import Lexicon
from parsers.markers import markers
from parsers.reading.bodies.nested_tags import closer_of, is_nested, read_nested
from parsers.reading.bodies.notations import JSON
from parsers.reading.bodies.raw_value import RawValue
from parsers.reading.bodies.value_end import ValueEnd
from parsers.reading.bodies.values import ValueReader
from parsers.reading.headers import read_header, skip_repetition
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Broken, Reading, Sink, Tape, discard
from parsers.shape import Shape


class TagsReader:
    def __init__(self, tape: Tape, words: Lexicon, body: TagsBody, call_closer: str, pending: PendingCall) -> None:
        self._tape, self._words, self._body, self._pending = tape, words, body, pending
        self._call_closer = markers(header(call_closer).trigger)
        self._written: dict[str, str] = {}
        """Each key so far, with its value as the model wrote it."""
        self._end = ValueEnd(tape, words, body, header(call_closer).trigger, pending, self._written)
        lead = body.opener.removeprefix(body.opener.rstrip())
        self._framing = markers(lead, lead and "\r" + lead)

    def read(self) -> Reading[None]:
        """Read up to the call's closer, or to where it should have been."""
        pending, write = self._pending, None
        while parameter := (yield from self._next_parameter()):
            write = write or pending.begin_arguments()
            yield from self._parameter(*parameter, write)
        if not ((yield from self._tape.next(self._call_closer)) or (yield from self._is_complete())):
            raise Broken
        if write:
            write("}")
        else:
            pending.take_arguments("{}")

    def _is_complete(self) -> Reading[bool]:
        """With no closer to say so, only the schema can."""
        shape = self._pending.shape
        has_all = shape.required <= self._written.keys() and bool(self._written or shape.schema is not True)
        return (yield from self._tape.at_end_or(self._words.sequels)) and has_all

    def _next_parameter(self) -> Reading[tuple[str, str | None] | None]:
        """Its key, and the type that its opener states."""
        tape, body, pending = self._tape, self._body, self._pending
        yield from tape.run()
        if (yield from tape.next(self._call_closer)):
            return None
        if not (found := (yield from read_header(tape, (body.opener, *body.variants), pending.repairs))):
            return None
        if body.closer.strip() and (yield from skip_repetition(tape, found)):
            pending.repairs.add("doubled_tag")
        if "missing_tag" in pending.repairs and (yield from self._has_no_value(found.spelling)):
            raise Broken
        key, declared = found.holes["key"], pending.shape.keys
        if key not in declared and html.unescape(key) in declared:
            key = html.unescape(key)
        return key, found.holes.get("type")

    def _has_no_value(self, opener: str) -> Reading[bool]:
        """Whether both of a value's tags are gone, with nothing in their place. An empty one would be our invention."""
        tape, start, declared = self._tape, self._tape.offset, header(opener)
        if not declared.tags or tape.behind(len(declared.tags[-1])) == declared.tags[-1]:
            return False
        yield from tape.run()
        sequel = yield from tape.next(markers(declared.trigger, *self._call_closer.texts))
        tape.rewind(start)
        return bool(sequel)

    def _parameter(self, key: str, stated_type: str | None, write: Sink) -> Reading[None]:
        tape, pending, start = self._tape, self._pending, self._tape.offset
        is_repeated = key in self._written
        if not is_repeated:
            write(f"{', ' if self._written else '{'}{encode_basestring(key)}: ")
        shape = pending.shape.member(key, declared_only=True)
        yield from self._value(key, shape, stated_type, discard if is_repeated else write)
        # A parameter said twice is harmless. Two values for one key leave no right choice.
        if self._written.setdefault(key, text := tape.since(start)) != text:
            raise Broken
        yield from tape.run()
        while (yield from tape.accept(markers(closer_of(self._body, key)))):
            is_repeated = True
            yield from tape.run()
        if is_repeated:
            pending.repairs.add("doubled_tag")
        if self._body.separator:
            yield from tape.accept(markers(self._body.separator.strip()))

    def _value(self, key: str, shape: Shape, stated_type: str | None, write: Sink) -> Reading[None]:
        """Read a value and its closer."""
        tape, body = self._tape, self._body
        self._pending.last_value = tape.offset
        framing = yield from tape.accept(self._framing)
        if body.json_values:
            yield from ValueReader(tape, JSON, self._pending).value(shape, write)
            if (closer := closer_of(body, key)) and not (yield from read_header(tape, (closer,))):
                raise Broken
        elif (yield from is_nested(tape, body, key, shape)):
            write((yield from read_nested(tape, body, key, shape)))
        else:
            value = RawValue(body, shape, stated_type, write)
            yield from self._raw_text(key, framing, value.add)
            value.close()

    def _raw_text(self, key: str, framing: str, add: Sink) -> Reading[None]:
        tape, quote, closer = self._tape, self._body.quote, closer_of(self._body, key)
        if quote and (yield from tape.accept(markers(quote.opener))):
            if not tape.take((yield from tape.until(markers(quote.closer + closer), add))):
                raise Broken
        elif not closer:
            yield from self._end.pour_unclosed(add)
        # An empty value's two newlines may be one.
        elif not (framing and (yield from tape.accept(markers(closer)))):
            yield from self._end.pour(key, closer, framing, add)
