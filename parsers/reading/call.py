"""Reading one spelling of a call: its opener, its body and its closer. Anything amiss raises `Broken`."""

import re
from typing import Protocol

from parsers.declaration import Call, EnvelopeBody, JsonBody, LiteralBody, PythonBody, TagsBody
from parsers.header import header, loose_spellings
from parsers.markers import marker_set
from parsers.reading.bodies.arguments import read_arguments, unwrap_arguments
from parsers.reading.bodies.envelope import EnvelopeReader
from parsers.reading.bodies.notations import JSON, raw_quoted
from parsers.reading.bodies.python_calls import read_python_calls
from parsers.reading.bodies.tags import TagsReader
from parsers.reading.context import Context
from parsers.reading.damage import was_cut_short
from parsers.reading.headers import Found, read_header, skip_doubling
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Broken, Reading

BETWEEN_CALLS = re.compile(r"[\s,;]*")
_BRACE = marker_set("}")
_MORE_OF_THE_BODY = marker_set("}", ',"', ', "')
"""After a call with no closer, these show that a bracket closed too early."""


class Run(Protocol):
    """The run of calls that this one is part of."""

    def new_call(self) -> PendingCall: ...

    def deliver(self, calls: list[PendingCall]) -> None: ...

    def resume(self, broken: PendingCall, body: EnvelopeBody) -> Reading[bool]: ...


class CallReader:
    def __init__(self, context: Context, call: Call, run: Run) -> None:
        self._tape, self._words, self._call, self._run = context.tape, context.words, call, run
        self.pending = run.new_call()
        """The call being read. One opener can be followed by several."""

    def read(self, recipient: str | None, in_prose: bool) -> Reading[None]:
        tape, body = self._tape, self._call.body
        opener = yield from self._read_opener(recipient)
        if in_prose and (yield from self._reads_as_prose(opener)):
            raise Broken
        if opener.endswith("/>"):
            self.pending.take_arguments("{}")
            self._deliver([self.pending])
            return
        listed = None
        # With no closer, the next bracket is the first place where the call could end.
        self.pending.likely_ends = self._words.damage_ends if self._call.closer else _BRACE
        if not isinstance(body, EnvelopeBody | JsonBody):
            self.pending.quotable = (*self._words.call_openers, *self._words.wrappers.texts)
        if isinstance(body, EnvelopeBody):
            yield from self._read_envelopes(body)
        elif isinstance(body, PythonBody):
            listed = yield from read_python_calls(tape, self.pending, self._run.new_call)
        elif isinstance(body, TagsBody) and (yield from tape.peek()) != "{":
            yield from TagsReader(tape, self._words, self._call, self.pending).read()
        else:
            yield from self._read_object(body)
        yield from self._read_closer()
        if (yield from was_cut_short(tape, self._call, self.pending, self._words.turn_ends)):
            raise Broken
        self._deliver(listed or [self.pending])

    def _deliver(self, calls: list[PendingCall]) -> None:
        for call in calls:
            unwrap_arguments(call)
        self._run.deliver(calls)

    def _read_opener(self, recipient: str | None) -> Reading[str]:
        """Name the call, if its opener does. Returns the spelling that was read."""
        found = yield from read_header(self._tape, (self._call.opener, *self._call.variants))
        if not found:
            found = yield from read_header(self._tape, loose_spellings(self._call.opener))
            if not found or found.holes["name"] not in self.pending.toolbox.shapes:
                raise Broken
            self.pending.repairs.add("garbled_name")
        name = recipient
        if "name" in found.holes:
            name = yield from self._without_first_key(found)
            # With no closer, the same opener again is the next call.
            if not found.spelling.endswith("/>") and (
                yield from skip_doubling(self._tape, found, bool(self._call.closer))
            ):
                self.pending.repairs.add("doubled_tag")
        if name:
            self.pending.take_name(name)
        yield from self._tape.run()
        return found.spelling

    def _without_first_key(self, found: Found) -> Reading[str]:
        """Where only a key's opening tag ends the name, its loss runs the two together."""
        tape, body, written = self._tape, self._call.body, found.holes["name"]
        if not (isinstance(body, TagsBody) and found.spelling.rstrip().endswith("{name}")):
            return written
        after_a_key = marker_set(*header(body.opener).tags[1:2])
        if (yield from tape.next(after_a_key)) and (split := self.pending.toolbox.split_from_key(written)):
            name, key = split
            if tape.behind(len(key)) == key:
                tape.rewind(tape.offset - len(key))
                return name
        return written

    def _reads_as_prose(self, opener: str) -> Reading[bool]:
        """In "calls go between <tool_call> and </tool_call>", nothing calls `and`. Nor does `>>> x` call `x`."""
        body = self._call.body
        if self.pending.listed or not opener.rstrip().endswith("{name}"):
            return False
        if isinstance(body, TagsBody):
            return not (yield from self._tape.next(marker_set(header(body.opener).trigger, "{")))
        return header(opener).trigger in self._words.plain_starts and self.pending.toolbox.known

    def _read_object(self, body: JsonBody | LiteralBody | TagsBody) -> Reading[None]:
        tape, pending = self._tape, self.pending
        if isinstance(body, TagsBody):
            pending.repairs.add("quoting")
        if (yield from tape.peek()) in ("{", '"'):
            notation = raw_quoted(body.quote) if isinstance(body, LiteralBody) else JSON
            yield from read_arguments(tape, notation, pending)
        elif pending.declared and not pending.shape.required and (yield from self._ends_with_no_body()):
            pending.take_arguments("{}")
        else:
            raise Broken

    def _ends_with_no_body(self) -> Reading[bool]:
        if (yield from self._tape.next(self._words.closer_pieces)):
            return True
        needs_no_closer = self._call.closer in self._words.turn_ends.texts or not self.pending.shape.keys
        return needs_no_closer and (yield from self._tape.at_clean_stop())

    def _read_envelopes(self, body: EnvelopeBody) -> Reading[None]:
        """Deliver each envelope that another follows. The last is left pending, for the closer to complete."""
        tape = self._tape
        in_array = bool((yield from tape.accept(marker_set("["))))
        yield from tape.run()
        while True:
            try:
                yield from EnvelopeReader(tape, body, self.pending).read()
            except Broken:
                if not (self.pending.committed and (yield from self._run.resume(self.pending, body))):
                    raise
            else:
                if not (yield from self._another_envelope_follows(in_array)):
                    return
                self._deliver([self.pending])
            self.pending = self._run.new_call()
            # What has been reported cannot be read again as text, so nor can what goes on from it.
            self.pending.committed = self.pending.irrevocable = True

    def _another_envelope_follows(self, in_array: bool) -> Reading[bool]:
        tape, end = self._tape, self._tape.offset
        gap = yield from tape.run(BETWEEN_CALLS)
        if in_array and (yield from tape.accept(marker_set("]"))):
            return False
        if (in_array and "," in gap) or (not self.pending.bare and (yield from tape.peek()) == "{"):
            return True
        if in_array:
            raise Broken
        tape.rewind(end)
        return False

    def _read_closer(self) -> Reading[None]:
        """A complete body needs no closer where the turn stops cleanly, or where other structure follows."""
        tape, closer = self._tape, self._call.closer
        tape.starved = False
        if not closer and (yield from tape.next(_MORE_OF_THE_BODY)):
            raise Broken
        if not closer or (yield from read_header(tape, (closer,))):
            return
        if not (yield from self._skip_part_of_closer()) or tape.cut_off:
            raise Broken
        # Engines leave the stop token out of the text, so its absence is no fault.
        if closer not in self._words.turn_ends.texts:
            self.pending.repairs.add("missing_closer")

    def _skip_part_of_closer(self) -> Reading[bool]:
        """Whether the call is over all the same."""
        tape, last_piece = self._tape, header(self._call.closer).pieces[-1:]
        while True:
            yield from tape.run()
            if (yield from tape.at_end_or(self._words.sequels)):
                return True
            piece = yield from tape.accept(self._words.closer_pieces)
            if not piece or piece in last_piece:
                return bool(piece)
