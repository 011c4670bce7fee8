"""Reading one spelling of a call: its opener, its body and its closer. Anything amiss raises `Broken`."""

import re
from collections.abc import Callable

from parsers.declaration import EnvelopeBody, JsonBody, LiteralBody, PythonBody, Section, TagsBody
from parsers.header import header, read_any
from parsers.lexicon import Lexicon
from parsers.markers import markers
from parsers.reading.bodies.envelopes import read_arguments, read_envelope, read_python_list
from parsers.reading.bodies.tags import TagsReader
from parsers.reading.bodies.values import JSON, ValueReader, raw_quoted
from parsers.reading.draft import Draft
from parsers.reading.tape import Broken, Reading, Tape

BETWEEN_CALLS = re.compile(r"[\s,;]*")
_MORE_OF_THE_BODY = markers("}", ',"', ', "')
"""After a call with no closer, these show that a bracket closed too early."""


class CallReader:
    def __init__(
        self,
        tape: Tape,
        section: Section,
        words: Lexicon,
        new_draft: Callable[[], Draft],
        deliver: Callable[[list[Draft]], None],
        resume: Callable[[Draft, EnvelopeBody], Reading[bool]],
    ) -> None:
        self._tape, self._call, self._words = tape, section.call, words
        self._new_draft, self._deliver, self._resume = new_draft, deliver, resume
        self.draft = new_draft()
        """The call being read. One opener can be followed by several."""

    def read(self, recipient: str | None, in_prose: bool) -> Reading[None]:
        tape, call, draft, body = self._tape, self._call, self.draft, self._call.body
        found = yield from read_any(tape, (call.opener, *call.variants), draft.repairs)
        if not found:
            raise Broken
        opener, holes = found
        if "name" in holes and (yield from self._is_repeated(found)):
            draft.repairs.add("doubled_tag")
        if name := holes.get("name", recipient):
            draft.take_name(name)
        yield from tape.run()
        if opener.endswith("/>"):
            draft.begin_arguments()("{}")
            self._deliver([draft])
            return
        drafts = None
        if isinstance(body, EnvelopeBody):
            yield from self._read_envelopes(body)
        elif isinstance(body, PythonBody):
            drafts = yield from read_python_list(tape, draft, self._new_draft)
        elif isinstance(body, TagsBody) and (yield from tape.peek()) != "{":
            yield from self._read_tags(body, in_prose and opener.rstrip().endswith("{name}"))
        else:
            yield from self._read_object(body)
        yield from self._read_closer()
        self._deliver(drafts or [self.draft])

    def _is_repeated(self, found: tuple[str, dict[str, str]]) -> Reading[bool]:
        start = self._tape.offset
        repeated = bool(self._call.closer) and (yield from read_any(self._tape, found[:1], set())) == found
        if not repeated or found[0].endswith("/>"):
            self._tape.rewind(start)
        return self._tape.offset > start

    def _read_tags(self, body: TagsBody, in_prose: bool) -> Reading[None]:
        # "Calls go between <tool_call> and </tool_call>" is a sentence, not a call to `and`.
        if (
            in_prose
            and not self.draft.listed
            and not (yield from self._tape.next(markers(header(body.opener).trigger)))
        ):
            raise Broken
        yield from TagsReader(self._tape, body, self.draft, self._call.closer, self._words.sequels).read()

    def _read_object(self, body: JsonBody | LiteralBody | TagsBody) -> Reading[None]:
        tape, draft = self._tape, self.draft
        if isinstance(body, TagsBody):
            draft.repairs.add("quoting")
        needs_no_closer = self._call.closer in self._words.turn_ends.texts or not draft.shape.keys
        stopped = needs_no_closer and not (yield from tape.peek()) and tape.finish == "stop"
        if (
            draft.declared
            and not draft.shape.required
            and (stopped or (yield from tape.next(self._words.closer_pieces)))
        ):
            draft.begin_arguments()("{}")
        elif (yield from tape.peek()) in ("{", '"'):
            notation = raw_quoted(body.quote) if isinstance(body, LiteralBody) else JSON
            yield from read_arguments(tape, ValueReader(tape, notation, draft), draft)
        else:
            raise Broken

    def _read_envelopes(self, body: EnvelopeBody) -> Reading[None]:
        """Deliver each envelope that another follows. The last is left as the draft, for the closer to complete."""
        tape = self._tape
        in_array = yield from tape.accept(markers("["))
        yield from tape.run()
        while True:
            try:
                yield from read_envelope(tape, body, self.draft)
            except Broken:
                if not (self.draft.committed and (yield from self._resume(self.draft, body))):
                    raise
                self._begin_another()
                continue
            end = tape.offset
            gap = yield from tape.run(BETWEEN_CALLS)
            if in_array and (yield from tape.accept(markers("]"))):
                return
            if not (in_array and "," in gap) and (self.draft.bare or (yield from tape.peek()) != "{"):
                if in_array:
                    raise Broken
                tape.rewind(end)
                return
            self._deliver([self.draft])
            self._begin_another()

    def _begin_another(self) -> None:
        self.draft = self._new_draft()
        self.draft.committed = True

    def _read_closer(self) -> Reading[None]:
        """A complete body needs no closer where the turn stops cleanly, or where other structure follows."""
        tape, closer = self._tape, self._call.closer
        tape.starved = False
        if not closer and (yield from tape.next(_MORE_OF_THE_BODY)):
            raise Broken
        if not closer or (yield from read_any(tape, (closer,), self.draft.repairs)):
            return
        last_piece, piece = header(closer).pieces[-1], "none yet"
        while piece and piece != last_piece:
            yield from tape.run()
            piece = (
                ""
                if (yield from tape.next(self._words.sequels))
                else (yield from tape.accept(self._words.closer_pieces))
            )
        closed = piece or (yield from tape.next(self._words.sequels)) or not (yield from tape.peek())
        if not closed or (tape.starved and tape.finish == "length"):
            raise Broken
        # Engines leave the stop token out of the text, so its absence is no fault.
        if closer not in self._words.turn_ends.texts:
            self.draft.repairs.add("missing_closer")
