"""Reading one call in one spelling: its opener, its body and its closer. Anything amiss raises `Mismatch`."""

import re
from typing import Protocol

from parsers.declaration import CallSyntax, EnvelopeBody, JsonBody, LiteralBody, PythonBody, TagsBody
from parsers.delimiter import delimiter, loose_spellings
from parsers.markers import marker_set
from parsers.reading.bodies.arguments import read_arguments, unwrap_arguments
from parsers.reading.bodies.envelope import EnvelopeReader
from parsers.reading.bodies.notations import JSON, raw_quoted
from parsers.reading.bodies.python_calls import read_python_calls
from parsers.reading.bodies.tags import TagsReader
from parsers.reading.damage import was_cut_short
from parsers.reading.delimiter_reader import DelimiterMatch, read_delimiter, skip_doubling
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, ReaderContext, Reading

BETWEEN_CALLS = re.compile(r"[\s,;]*")
_BRACE = marker_set("}")
_MORE_OF_THE_BODY = marker_set("}", ',"', ', "')
"""After a call with no closer, any of these shows that a bracket closed too early."""


class EnclosingSection(Protocol):
    """What a call's reader needs of the `SectionReader` that made it."""

    def new_call(self) -> PendingCall: ...

    def deliver(self, calls: list[PendingCall]) -> None: ...

    def resume(self, damaged: PendingCall, body: EnvelopeBody) -> Reading[bool]: ...


class CallReader:
    """Tries to read the text as a call in one syntax, and delivers the call to its section."""

    def __init__(self, context: ReaderContext, call: CallSyntax, section: EnclosingSection) -> None:
        self._tape, self._markers, self._call, self._section = context.tape, context.markers, call, section
        self.pending = section.new_call()
        """The call that is being read. Several calls may follow one opener, so this can change."""

    def read(self, recipient: str | None, in_prose: bool) -> Reading[None]:
        """`recipient` is the tool that a message's header named. `in_prose` says that the opener may be a mention."""
        tape, body = self._tape, self._call.body
        opener = yield from self._read_opener(recipient)
        if in_prose and (yield from self._reads_as_prose(opener)):
            raise Mismatch
        # A tag that closes itself is a whole call with no arguments.
        if opener.endswith("/>"):
            self.pending.take_arguments("{}")
            self._deliver([self.pending])
            return
        python_calls = None
        # With no closer, the next bracket is the first place where the call could end.
        self.pending.likely_ends = self._markers.damage_ends if self._call.closer else _BRACE
        if not isinstance(body, EnvelopeBody | JsonBody):
            self.pending.quotable_openers = (*self._markers.call_openers, *self._markers.wrappers.texts)
        if isinstance(body, EnvelopeBody):
            yield from self._read_envelopes(body)
        elif isinstance(body, PythonBody):
            python_calls = yield from read_python_calls(tape, self.pending, self._section.new_call)
        elif isinstance(body, TagsBody) and (yield from tape.peek()) != "{":
            yield from TagsReader(tape, self._markers, self._call, self.pending).read()
        else:
            yield from self._read_object(body)
        yield from self._read_closer()
        if (yield from was_cut_short(tape, self._call, self.pending, self._markers.turn_ends)):
            raise Mismatch
        self._deliver(python_calls or [self.pending])

    def _deliver(self, calls: list[PendingCall]) -> None:
        for call in calls:
            unwrap_arguments(call)
        self._section.deliver(calls)

    def _read_opener(self, recipient: str | None) -> Reading[str]:
        """Read the opener, take the tool's name if it has one, and return the spelling that was read."""
        found = yield from read_delimiter(self._tape, (self._call.opener, *self._call.variants))
        if not found:
            found = yield from read_delimiter(self._tape, loose_spellings(self._call.opener))
            if not found or found.holes["name"] not in self.pending.tools.declared:
                raise Mismatch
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
        yield from self._tape.skip_space()
        return found.spelling

    def _without_first_key(self, found: DelimiterMatch) -> Reading[str]:
        """The tool's name. If the first key lacks its opening tag, it has run into the name, and is split off."""
        tape, body, written = self._tape, self._call.body, found.holes["name"]
        if not (isinstance(body, TagsBody) and found.spelling.rstrip().endswith("{name}")):
            return written
        after_a_key = marker_set(*delimiter(body.opener).tags[1:2])
        if (yield from tape.next(after_a_key)) and (split := self.pending.tools.split_from_key(written)):
            name, key = split
            if tape.behind(len(key)) == key:
                tape.rewind(tape.offset - len(key))
                return name
        return written

    def _reads_as_prose(self, opener: str) -> Reading[bool]:
        """Whether the name after an opener is only a word, like `and` in "between <tool_call> and </tool_call>"."""
        body = self._call.body
        if self.pending.is_declared or not opener.rstrip().endswith("{name}"):
            return False
        if isinstance(body, TagsBody):
            return not (yield from self._tape.next(marker_set(delimiter(body.opener).trigger, "{")))
        return delimiter(opener).trigger in self._markers.wordlike_starts and self.pending.tools.known

    def _read_object(self, body: JsonBody | LiteralBody | TagsBody) -> Reading[None]:
        tape, pending = self._tape, self.pending
        if isinstance(body, TagsBody):
            pending.repairs.add("quoting")
        if (yield from tape.peek()) in ("{", '"'):
            notation = raw_quoted(body.quote) if isinstance(body, LiteralBody) else JSON
            yield from read_arguments(tape, notation, pending)
        elif pending.may_be_declared and not pending.types.required and (yield from self._ends_with_no_body()):
            pending.take_arguments("{}")
        else:
            raise Mismatch

    def _ends_with_no_body(self) -> Reading[bool]:
        """Whether a call ends right after its opener, and so has no arguments."""
        if (yield from self._tape.next(self._markers.closer_pieces)):
            return True
        needs_no_closer = self._call.closer in self._markers.turn_ends.texts or not self.pending.types.keys
        return needs_no_closer and (yield from self._tape.at_clean_stop())

    def _read_envelopes(self, body: EnvelopeBody) -> Reading[None]:
        """Deliver each envelope that another follows. The last is left pending, for the closer to complete."""
        tape = self._tape
        in_array = bool((yield from tape.accept(marker_set("["))))
        yield from tape.skip_space()
        while True:
            try:
                yield from EnvelopeReader(tape, body, self.pending).read()
            except Mismatch:
                if not (self.pending.is_committed and (yield from self._section.resume(self.pending, body))):
                    raise
            else:
                if not (yield from self._another_envelope_follows(in_array)):
                    return
                self._deliver([self.pending])
            self.pending = self._section.new_call()
            # The earlier envelope has been reported and cannot become text again, so neither can this one.
            self.pending.is_committed = self.pending.is_reported = True

    def _another_envelope_follows(self, in_array: bool) -> Reading[bool]:
        tape, end = self._tape, self._tape.offset
        gap = yield from tape.take_while(BETWEEN_CALLS)
        if in_array and (yield from tape.accept(marker_set("]"))):
            return False
        if (in_array and "," in gap) or (not self.pending.bare and (yield from tape.peek()) == "{"):
            return True
        if in_array:
            raise Mismatch
        tape.rewind(end)
        return False

    def _read_closer(self) -> Reading[None]:
        """A complete body needs no closer where the turn stops cleanly, or where other structure follows."""
        tape, closer = self._tape, self._call.closer
        tape.hit_end = False
        if not closer and (yield from tape.next(_MORE_OF_THE_BODY)):
            raise Mismatch
        if not closer or (yield from read_delimiter(tape, (closer,))):
            return
        if not (yield from self._skip_part_of_closer()) or tape.cut_off:
            raise Mismatch
        # Engines leave the stop token out of the text, so a closer that is one needs no repair.
        if closer not in self._markers.turn_ends.texts:
            self.pending.repairs.add("missing_closer")

    def _skip_part_of_closer(self) -> Reading[bool]:
        """Consume whatever pieces of the closer are there, and return whether the call is over all the same."""
        tape, last_piece = self._tape, delimiter(self._call.closer).pieces[-1:]
        while True:
            yield from tape.skip_space()
            if (yield from tape.at_end_or(self._markers.after_call)):
                return True
            piece = yield from tape.accept(self._markers.closer_pieces)
            if not piece or piece in last_piece:
                return bool(piece)
