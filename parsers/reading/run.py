"""Reading a run of calls: a wrapper if there is one, then calls until something else comes.

A call is reported only when it is complete. A damaged one is skipped without harm to its neighbours.
"""

from enum import IntEnum

from parsers.declaration import Call, EnvelopeBody, Format, PythonBody
from parsers.events import Damaged, Note
from parsers.lexicon import lexicon, triggers
from parsers.markers import Markers, markers
from parsers.reading.call import BETWEEN_CALLS, CallReader
from parsers.reading.draft import Draft, Emit, IsLive
from parsers.reading.tape import Broken, Reading, Tape
from parsers.toolbox import Toolbox


class Doubt(IntEnum):
    """How far the text around an opener suggests that it is only being mentioned."""

    NONE = 0
    WORDS_FOLLOW = 1
    IN_SENTENCE = 2
    DRAFT = 3
    """In reasoning or code. The first thing that is not a sound call raises `Broken`."""


class CallRun:
    def __init__(self, tape: Tape, format: Format, toolbox: Toolbox, emit: Emit, is_live: IsLive, doubt: Doubt) -> None:
        self._tape, self._sections, self._words = tape, format.calls, lexicon(format)
        self._toolbox, self._emit, self._is_live, self._doubt = toolbox, emit, is_live, doubt
        self._start = self._run_start = self._unreported = tape.offset
        self._wrapper = ""
        self._bare, self._by_id = False, True
        self._recipient: str | None = None
        self._count = 0

    def read(self) -> Reading[bool]:
        """Read from a marker that can start a run. False, with nothing consumed, if it was only mentioned."""
        tape, words = self._tape, self._words
        self._by_id = not tape.spelled((yield from tape.next(words.call_starts)))
        self._wrapper = yield from tape.accept(words.wrappers)
        while True:
            end, tape.starved = tape.offset, False
            yield from tape.run(BETWEEN_CALLS)
            if (self._count or self._doubt < Doubt.IN_SENTENCE) and (yield from tape.accept(words.wrapper_closers)):
                if not self._count:
                    return True
                self._wrapper = ""
                continue
            if self._count and (yield from tape.accept(words.call_closers)):
                self._emit(Note("stray_marker"))
                continue
            if self._count:
                self._unreported = tape.offset
                if not self._wrapper and (yield from self._opens_another_wrapper()):
                    continue
            if (yield from self._call()):
                continue
            if self._cut_off and (self._count or not self._bare):
                yield from self._skip_damage(None)
                return True
            if not self._count and (yield from self._only_mentioned()):
                return not tape.reread(self._start) and self._give_up()
            if not (yield from self._skip_noise()):
                tape.rewind(end if self._count else tape.offset)
                return True

    def read_addressed(self, recipient: str, start: int) -> Reading[None]:
        """Read the body of a message to a tool, whose header began at `start`."""
        self._recipient, self._run_start, self._unreported = recipient, start, start
        if not (yield from self.read()):
            yield from self._skip_damage(None)

    def _call(self) -> Reading[bool]:
        """Read one call, sound or damaged. False, with nothing consumed, if none starts here."""
        tape, start, opener = self._tape, self._tape.offset, ""
        for section in self._sections:
            if (section.required and not self._wrapper) or not (yield from self._announced(section.call)):
                continue
            self._bare = not (self._wrapper or section.call.opener or self._recipient)
            reader = CallReader(tape, section, self._words, self._new_draft, self._deliver, self._resume)
            if section.opener and section.call.opener and not self._wrapper:
                reader.draft.repairs.add("missing_wrapper")
            try:
                yield from reader.read(self._recipient, in_prose=self._doubt > Doubt.NONE and not self._count)
                return True
            except Broken:
                if reader.draft.committed:
                    yield from self._skip_damage(reader.draft)
                    return True
            if not tape.reread(start):
                return self._give_up()
            if section.call.opener and "missing_wrapper" not in reader.draft.repairs:
                opener = yield from tape.next(markers(*triggers(section.call)))
        if not opener or (self._doubt and not self._count) or self._doubt is Doubt.DRAFT:
            return False
        tape.take(opener)
        yield from tape.run()
        if (yield from tape.next(markers(opener))):
            self._emit(Note("doubled_tag"))
        else:
            yield from self._skip_damage(None)
        return True

    def _opens_another_wrapper(self) -> Reading[bool]:
        tape, start = self._tape, self._tape.offset
        wrapper = yield from tape.accept(self._words.wrappers)
        yield from tape.run()
        if wrapper and (yield from tape.next(markers(*self._words.call_openers, *self._words.bare_starts))):
            self._wrapper = wrapper
            return True
        tape.rewind(start)
        return False

    def _announced(self, call: Call) -> Reading[bool]:
        if isinstance(call.body, PythonBody) and self._wrapper:
            return True
        if not triggers(call):
            return bool(self._recipient) and not self._count
        return bool((yield from self._tape.next(markers(*triggers(call)))))

    def _only_mentioned(self) -> Reading[bool]:
        if not self._wrapper or self._doubt is not Doubt.WORDS_FOLLOW:
            return not self._wrapper or self._doubt > Doubt.NONE
        tape, start = self._tape, self._tape.offset
        marker = yield from tape.until(markers("\n", *self._words.sequels.texts))
        return not (tape.reread(start) and marker in self._words.call_openers)

    def _skip_noise(self) -> Reading[bool]:
        """Skip what is not a call inside a wrapper. False if the section does not go on."""
        tape, words, start = self._tape, self._words, self._tape.offset
        if self._doubt is Doubt.DRAFT or (self._count and self._wrapper not in words.closed_wrappers):
            return False
        marker = yield from tape.until(words.sequels)
        noise = tape.since(start)
        if marker in words.wrappers.texts and not (noise or self._count):
            return bool(tape.take(marker))
        more_calls = marker in words.call_openers and bool(noise)
        if "{" in noise or any(text in noise for text in words.call_markup) or not (self._count or more_calls):
            yield from self._close_lone_wrapper()
            self._report_damage(None, ended=bool(marker))
            return True
        if more_calls or (noise and marker in words.wrapper_closers.texts):
            self._emit(Note("noise", dropped=True))
            self._doubt, self._unreported = Doubt.NONE, tape.offset
            return True
        return False

    def _skip_damage(self, draft: Draft | None) -> Reading[None]:
        """Find where a broken call ends, and report it."""
        tape, words = self._tape, self._words
        if self._cut_off:
            yield from tape.until(markers())
        marker = yield from self._end_of_damage(draft, words.damage_ends)
        if marker not in words.sequels.texts:
            tape.take(marker)
        yield from self._close_lone_wrapper()
        self._report_damage(draft.name if draft else None, ended=bool(marker))

    def _resume(self, draft: Draft, body: EnvelopeBody) -> Reading[bool]:
        """Skip a broken envelope if another, to a declared tool, follows it with no marker in between."""
        tape, failure = self._tape, self._tape.offset
        if self._cut_off:
            return False
        envelopes = {body.before.replace("{name}", name[:64]).rstrip() for name in self._toolbox.shapes}
        envelopes |= {envelope.replace(" ", "") for envelope in envelopes}
        if (yield from self._end_of_damage(draft, markers(*envelopes, *self._words.damage_ends.texts))) in envelopes:
            self._report_damage(draft.name, ended=True)
            return True
        tape.reread(min(failure, tape.offset))
        return False

    def _end_of_damage(self, draft: Draft | None, ends: Markers) -> Reading[str]:
        tape, failure = self._tape, self._tape.offset
        if self._doubt is Doubt.DRAFT:
            raise Broken
        if draft and draft.last_value is not None and not self._cut_off:
            tape.reread(draft.last_value)
        while marker := (yield from tape.until(ends)):
            # Inside a string that may be unclosed, a marker counts only where a body could have ended.
            if tape.offset >= failure or tape.behind(8).rstrip("` \n,;")[-1:] in ("}", "]", ")", ">"):
                break
            tape.take(marker)
        return marker

    def _close_lone_wrapper(self) -> Reading[None]:
        """Where damage is all that a wrapper holds, its text is reported with both ends."""
        tape, end = self._tape, self._tape.offset
        if self._wrapper and not self._count:
            yield from tape.run()
            if (yield from tape.accept(self._words.wrapper_closers)):
                self._wrapper = ""
            else:
                tape.rewind(end)

    def _report_damage(self, name: str | None, ended: bool) -> None:
        if self._doubt is Doubt.DRAFT:
            raise Broken
        if text := self._tape.since(self._unreported):
            cut_off = not ended and self._tape.finish == "length"
            self._emit(Note("cut_off_call", dropped=True) if cut_off else Damaged(text, self._run_start, name))
        self._count, self._unreported = self._count + 1, self._tape.offset

    def _give_up(self) -> bool:
        """There is no allowance left for reading this text again, so it is reported as it stands."""
        self._report_damage(None, ended=True)
        return True

    def _deliver(self, drafts: list[Draft]) -> None:
        for event in [event for draft in drafts for event in draft.events(self._run_start)]:
            self._emit(event)
        self._count, self._unreported = self._count + 1, self._tape.offset

    def _new_draft(self) -> Draft:
        return Draft(self._toolbox, self._emit, self._is_live, self._bare, self._by_id)

    @property
    def _cut_off(self) -> bool:
        return self._tape.starved and self._tape.finish == "length"
