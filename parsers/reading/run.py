"""Reading a run of calls: a wrapper if there is one, then calls until something else comes.

A call is reported only when it is complete. A damaged one is skipped without harm to its neighbours.
"""

from enum import IntEnum

from parsers.declaration import Call, EnvelopeBody, PythonBody, TagsBody
from parsers.events import Damaged, Emit, Note, never_live
from parsers.lexicon import triggers
from parsers.markers import markers
from parsers.reading import damage
from parsers.reading.call import BETWEEN_CALLS, CallReader
from parsers.reading.context import Context
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Broken, Reading


class Doubt(IntEnum):
    """How far the text around an opener suggests that it is only being mentioned."""

    NONE = 0
    WORDS_FOLLOW = 1
    IN_SENTENCE = 2
    DRAFT = 3
    """In reasoning, code or a quotation. The first thing that is not a sound call raises `Broken`."""


class CallRun:
    def __init__(self, context: Context, emit: Emit, doubt: Doubt) -> None:
        self._context, self._tape, self._words = context, context.tape, context.words
        self._emit, self._doubt = emit, doubt
        self._is_live = never_live if doubt is Doubt.DRAFT else context.is_live
        self._start = self._unreported = self._tape.offset
        self._wrapper = ""
        self._bare, self._by_id = False, True
        self._recipient: str | None = None
        self._count = 0
        """Of the calls so far, sound or damaged."""

    def read(self) -> Reading[bool]:
        """Read from a marker that can start a run. False, with nothing consumed, if it was only mentioned."""
        tape, words, start = self._tape, self._words, self._tape.offset
        self._by_id = not tape.spelled((yield from tape.next(words.call_starts)))
        self._wrapper = yield from tape.accept(words.wrappers)
        while True:
            end, tape.starved = tape.offset, False
            yield from tape.run(BETWEEN_CALLS)
            if self._count:
                if (yield from self._pass_joint()):
                    continue
            elif self._doubt < Doubt.IN_SENTENCE and (yield from tape.accept(words.wrapper_closers)):
                return True
            if (yield from self._call()):
                continue
            if tape.cut_off and (self._count or not self._bare):
                yield from self._skip_damage(None)
                return True
            if not self._count and (yield from self._only_mentioned()):
                return self._give_up_unless_back_at(start)
            if not (yield from self._skip_noise()):
                tape.rewind(end if self._count else tape.offset)
                return True

    def read_addressed(self, recipient: str, start: int) -> Reading[None]:
        """Read the body of a message to a tool, whose header began at `start`."""
        self._recipient, self._start, self._unreported = recipient, start, start
        if not (yield from self.read()):
            yield from self._skip_damage(None)

    def new_call(self) -> PendingCall:
        is_draft = self._doubt is Doubt.DRAFT
        return PendingCall(self._context.toolbox, self._emit, self._is_live, self._bare, self._by_id, is_draft)

    def deliver(self, calls: list[PendingCall]) -> None:
        for event in [event for call in calls for event in call.events(self._start)]:
            self._emit(event)
        self._count, self._unreported = self._count + 1, self._tape.offset

    def resume(self, broken: PendingCall, body: EnvelopeBody) -> Reading[bool]:
        """Skip a broken envelope if another, to a declared tool, follows it with no marker in between."""
        if self._tape.cut_off or self._doubt is Doubt.DRAFT:
            return False
        if resumes := (yield from damage.skip_to_envelope(self._tape, broken, body, self._words.damage_ends)):
            self._report_damage(broken.name, ended=True)
        return resumes

    def _pass_joint(self) -> Reading[bool]:
        """Consume a marker that stands between two calls, if one comes next."""
        tape, words = self._tape, self._words
        if (yield from tape.accept(words.wrapper_closers)):
            self._wrapper = ""
            return True
        if (yield from tape.accept(words.call_closers)):
            self._emit(Note("stray_marker"))
            return True
        self._unreported = start = tape.offset
        if self._wrapper or not (wrapper := (yield from tape.accept(words.wrappers))):
            return False
        yield from tape.run()
        if (yield from tape.next(markers(*words.call_openers, *words.bare_starts))):
            self._wrapper = wrapper
        else:
            tape.rewind(start)
        return bool(self._wrapper)

    def _call(self) -> Reading[bool]:
        """Read one call, sound or damaged. False, with nothing consumed, if none starts here."""
        tape, start, opener = self._tape, self._tape.offset, ""
        in_prose = self._doubt > Doubt.NONE and not self._count
        for section in self._context.format.calls:
            if (section.required and not self._wrapper) or not (yield from self._announced(section.call)):
                continue
            self._bare = not (self._wrapper or section.call.opener or self._recipient)
            reader = CallReader(self._context, section.call, self)
            lacks_wrapper = section.opener and section.call.opener and not self._wrapper
            if lacks_wrapper:
                reader.pending.repairs.add("missing_wrapper")
            try:
                yield from reader.read(self._recipient, in_prose)
                return True
            except Broken:
                if reader.pending.committed:
                    yield from self._skip_damage(reader.pending)
                    return True
            if self._give_up_unless_back_at(start):
                return True
            if section.call.opener and not lacks_wrapper:
                opener = yield from tape.next(markers(*triggers(section.call)))
        if not opener or in_prose or opener in self._words.plain_starts or self._doubt is Doubt.DRAFT:
            return False
        yield from self._skip_lone_opener(opener)
        return True

    def _announced(self, call: Call) -> Reading[bool]:
        if isinstance(call.body, PythonBody | TagsBody) and self._wrapper:
            return True
        if not (starts := triggers(call)):
            return bool(self._recipient) and not self._count
        return bool((yield from self._tape.next(markers(*starts))))

    def _only_mentioned(self) -> Reading[bool]:
        """With no call read, whether the marker that started the run is text."""
        if not self._wrapper or self._doubt is not Doubt.WORDS_FOLLOW:
            return not self._wrapper or self._doubt > Doubt.NONE
        tape, start = self._tape, self._tape.offset
        marker = yield from tape.until(markers("\n", *self._words.sequels.texts))
        return not (tape.reread(start) and marker in self._words.call_openers)

    def _skip_lone_opener(self, opener: str) -> Reading[None]:
        """An opener that no call follows is doubled, or stands for the last call's closer, or begins damage."""
        tape = self._tape
        tape.take(opener)
        yield from tape.run()
        if (yield from tape.next(markers(opener))):
            self._emit(Note("doubled_tag"))
        elif self._count and (yield from tape.at_clean_stop()):
            self._emit(Note("stray_marker"))
        else:
            yield from self._skip_damage(None)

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
        looks_like_a_call = "{" in noise or any(text in noise for text in words.call_markup)
        if looks_like_a_call or not (self._count or more_calls):
            yield from self._close_lone_wrapper()
            self._report_damage(None, ended=bool(marker))
            return True
        if more_calls or (noise and marker in words.wrapper_closers.texts):
            self._emit(Note("noise", dropped=True))
            self._doubt, self._unreported = Doubt.NONE, tape.offset
            return True
        return False

    def _skip_damage(self, broken: PendingCall | None) -> Reading[None]:
        tape, words = self._tape, self._words
        if tape.cut_off:
            yield from tape.skip_rest()
        if self._doubt is Doubt.DRAFT:
            raise Broken
        marker = yield from damage.skip_to_end(tape, broken, words.damage_ends)
        if marker not in words.sequels.texts:
            tape.take(marker)
        yield from self._close_lone_wrapper()
        self._report_damage(broken.name if broken else None, ended=bool(marker))

    def _close_lone_wrapper(self) -> Reading[None]:
        """Where damage is all that a wrapper holds, its text is reported with both ends."""
        tape, end = self._tape, self._tape.offset
        if self._wrapper and not self._count:
            yield from tape.run()
            if (yield from tape.accept(self._words.wrapper_closers)):
                self._wrapper = ""
            else:
                tape.rewind(end)

    def _give_up_unless_back_at(self, offset: int) -> bool:
        """With no allowance left for reading the text again, it is reported as it stands."""
        if self._tape.reread(offset):
            return False
        self._report_damage(None, ended=True)
        return True

    def _report_damage(self, name: str | None, ended: bool) -> None:
        if self._doubt is Doubt.DRAFT:
            raise Broken
        if text := self._tape.since(self._unreported):
            cut_off = not ended and self._tape.finish == "length"
            self._emit(Note("cut_off_call", dropped=True) if cut_off else Damaged(text, self._start, name))
        self._count, self._unreported = self._count + 1, self._tape.offset
