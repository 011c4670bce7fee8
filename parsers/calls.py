"""Reading a run of calls: a wrapper if there is one, then calls until something else comes.

A call is reported only when it is complete. A damaged one is skipped without harm to its neighbours.
"""

import re
from collections.abc import Iterable

from parsers.declaration import Call, EnvelopeBody, Format, JsonBody, LiteralBody, PythonBody, Section, TagsBody
from parsers.draft import Draft, Emit, IsLive
from parsers.events import Damaged, Note
from parsers.header import header, read_any
from parsers.lexicon import lexicon, triggers
from parsers.lists import read_arguments, read_envelope, read_python_list
from parsers.tags import TagsReader
from parsers.tape import Broken, Reading, Tape, markers
from parsers.toolbox import Toolbox
from parsers.values import JSON, ValueReader, raw_quoted

_BETWEEN_CALLS = re.compile(r"[\s,;]*")


class CallRun:
    def __init__(
        self, tape: Tape, format: Format, toolbox: Toolbox, emit: Emit, is_live: IsLive, tentative: bool = False
    ) -> None:
        """A `tentative` run raises `Broken` at the first thing that is not a sound call."""
        self._tape, self._format, self._lexicon = tape, format, lexicon(format)
        self._toolbox, self._emit, self._is_live, self._tentative = toolbox, emit, is_live, tentative
        self._start = self._call_start = tape.offset
        self._wrapped = self._bare = self._may_be_prose = False
        self._by_id = True
        self._recipient: str | None = None
        self._count = 0
        self._draft = self._new_draft()

    def read(self, may_be_prose: bool) -> Reading[bool]:
        """Read from a marker that can start a run. False, with nothing consumed, if it was only mentioned."""
        tape, words = self._tape, self._lexicon
        self._may_be_prose = may_be_prose
        self._by_id = not tape.spelled((yield from tape.next(words.call_starts)))
        wrapper = yield from tape.accept(words.wrappers)
        self._wrapped = bool(wrapper)
        closable = any(section.closer for section in self._format.calls if section.opener.strip() == wrapper)
        while True:
            end = tape.offset
            yield from tape.run(_BETWEEN_CALLS)
            if (self._count or not may_be_prose) and (yield from tape.accept(words.wrapper_closers)):
                return True
            if (yield from self._call()):
                continue
            if self._count and tape.finish == "length" and tape.starved:
                yield from tape.until(markers())
                return True
            if not self._count and (not wrapper or may_be_prose or self._tentative) and not self._cut_off():
                return not tape.reread(self._start) and self._give_up()
            if self._tentative or not (wrapper and (closable or not self._count) and (yield from self._noise())):
                tape.rewind(end if self._count else tape.offset)
                return True

    def read_addressed(self, recipient: str, start: int) -> Reading[None]:
        """Read the body of a message to a tool, whose header began at `start`."""
        self._recipient, self._start = recipient, start
        if not (yield from self.read(may_be_prose=False)) or not self._count:
            yield from self._skip_damage(self._tape.offset)

    def _call(self) -> Reading[bool]:
        """Read one call, sound or damaged. False, with nothing consumed, if none starts here."""
        tape = self._tape
        start, tape.starved = tape.offset, False
        self._call_start, self._draft = start, self._new_draft()
        announced = None
        for section in self._format.calls:
            if (section.required and not self._wrapped) or not (yield from self._announced(section.call)):
                continue
            self._bare = not (self._wrapped or section.call.opener or self._recipient)
            self._draft = self._new_draft()
            try:
                yield from self._read_call(section)
                return True
            except Broken:
                if self._draft.committed or self._call_start > start:
                    break
                if not tape.reread(start):
                    return self._give_up()
                if section.call.opener and (self._wrapped or not section.opener):
                    announced = section
        else:
            if not (announced and (self._cut_off() or not self._may_be_prose or self._count)) or self._tentative:
                return False
            yield from tape.accept(markers(*triggers(announced.call)))
        yield from self._skip_damage(tape.offset)
        return True

    def _announced(self, call: Call) -> Reading[bool]:
        if triggers(call):
            return bool((yield from self._tape.next(markers(*triggers(call))))) or (
                isinstance(call.body, PythonBody) and self._wrapped and not self._count
            )
        return self._recipient is not None and not self._count

    def _read_call(self, section: Section) -> Reading[None]:
        tape, call, draft = self._tape, section.call, self._draft
        found = yield from read_any(tape, (call.opener, *call.variants), draft.repairs)
        if not found:
            raise Broken
        opener, holes = found
        if name := holes.get("name", self._recipient):
            draft.take_name(name)
        if section.opener and call.opener and not self._wrapped:
            draft.repairs.add("missing_wrapper")
        yield from tape.run()
        drafts, body = [draft], call.body
        if opener.endswith("/>"):
            draft.begin_arguments()("{}")
            return self._deliver(drafts)
        if isinstance(body, EnvelopeBody):
            yield from self._read_envelopes(body)
            drafts = [self._draft]
        elif isinstance(body, PythonBody):
            drafts = yield from read_python_list(tape, draft, self._new_draft)
        elif isinstance(body, TagsBody) and (yield from tape.peek()) != "{":
            yield from self._read_tags(body, call)
        else:
            yield from self._read_object(body, call)
        yield from self._read_closer(call.closer)
        return self._deliver(drafts)

    def _read_tags(self, body: TagsBody, call: Call) -> Reading[None]:
        draft = self._draft
        # "Calls go between <tool_call> and </tool_call>" is a sentence, not a call to `and`.
        if self._may_be_prose and not self._count and draft.name not in self._toolbox.shapes:
            spaced = self._tape.since(self._call_start).startswith(f"{header(call.opener).trigger} ")
            if spaced or not (yield from self._tape.next(markers(header(body.opener).trigger))):
                raise Broken
        yield from TagsReader(self._tape, body, draft, call.closer, self._lexicon.sequels).read()

    def _read_object(self, body: JsonBody | LiteralBody | TagsBody, call: Call) -> Reading[None]:
        tape, draft = self._tape, self._draft
        if isinstance(body, TagsBody):
            draft.repairs.add("quoting")
        closers = markers(*header(call.closer).tags, header(call.closer).trigger)
        if not draft.shape.required and draft.declared and (yield from tape.next(closers)):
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
        while True:
            yield from tape.run()
            yield from read_envelope(tape, body, self._draft)
            end = tape.offset
            gap = yield from tape.run(_BETWEEN_CALLS)
            if in_array and (yield from tape.accept(markers("]"))):
                return
            if not (in_array and "," in gap) and (self._bare or (yield from tape.peek()) != "{"):
                if in_array:
                    raise Broken
                tape.rewind(end)
                return
            self._deliver([self._draft])
            self._call_start, self._draft = tape.offset, self._new_draft()

    def _read_closer(self, closer: str) -> Reading[None]:
        tape = self._tape
        tape.starved = False
        if not closer or (yield from read_any(tape, (closer,), self._draft.repairs)):
            return
        if self._cut_off():
            raise Broken
        yield from tape.run()
        # What is left of a closer in several pieces still shows that the body is over.
        if (yield from tape.accept(markers(*header(closer).tags, header(closer).trigger, *closer.split()[:1], "```"))):
            yield from tape.run()
        elif not (yield from tape.next(self._lexicon.sequels)) and (yield from tape.peek()):
            raise Broken
        if self._cut_off():
            raise Broken
        # Engines leave the stop token out of the text.
        if closer not in self._format.ends:
            self._draft.repairs.add("missing_closer")

    def _deliver(self, drafts: Iterable[Draft]) -> None:
        for event in [event for draft in drafts for event in draft.events()]:
            self._emit(event)
        self._count += 1

    def _skip_damage(self, failure: int) -> Reading[None]:
        """Find where the call that broke at `failure` ends, and report it."""
        tape, words, draft = self._tape, self._lexicon, self._draft
        if self._tentative:
            raise Broken
        if not self._cut_off() and draft.last_value is not None:
            tape.reread(draft.last_value)
        closers = {tag for text in words.call_closers.texts for tag in header(text).tags[-1:] if text != "```"}
        ends = markers(*(closers & words.call_closers.texts or closers), *words.sequels.texts)
        while marker := (yield from tape.until(ends)):
            # Inside the suspect string, a marker counts only where a body could have ended.
            if tape.offset >= failure or tape.behind(8).rstrip("` \n")[-1:] in ("}", "]", ")", ">"):
                break
            tape.take(marker)
        if marker not in words.sequels.texts:
            tape.take(marker)
        self._report(marker, draft.name)

    def _noise(self) -> Reading[bool]:
        """Skip what is not a call inside a wrapper. False, with nothing consumed, if the section never goes on."""
        tape, start = self._tape, self._tape.offset
        marker = yield from tape.until(self._lexicon.sequels)
        noise = tape.since(start)
        goes_on = marker and marker not in self._lexicon.turn_ends.texts
        if not noise and marker in self._lexicon.wrappers.texts:
            tape.take(marker)
            return True
        wreck = "{" in noise or any(text in noise for text in self._lexicon.call_markup)
        if wreck or not (self._count or (goes_on and marker not in self._lexicon.wrapper_closers.texts)):
            self._report(marker, None)
        elif goes_on and noise:
            self._emit(Note("noise", dropped=True))
        else:
            return False
        return bool(goes_on and noise)

    def _report(self, end_marker: str, name: str | None) -> None:
        if not end_marker and self._tape.finish == "length":
            self._emit(Note("cut_off_call", dropped=True))
        else:
            start = self._call_start if self._count else self._start
            self._emit(Damaged(self._tape.since(start), self._start, name))
        self._count += 1
        self._call_start = self._tape.offset

    def _give_up(self) -> bool:
        """There is no allowance left for reading this text again, so it is reported as it stands."""
        if self._tentative:
            raise Broken
        self._report("gave up", None)
        return True

    def _cut_off(self) -> bool:
        return self._tape.starved and self._tape.finish == "length" and not self._bare_guess()

    def _bare_guess(self) -> bool:
        return self._bare and not self._draft.committed and self._draft.name is None

    def _new_draft(self) -> Draft:
        draft = Draft(self._toolbox, self._emit, self._is_live, self._bare, self._start)
        draft.by_id = self._by_id
        return draft
