"""Reading a run of calls: a wrapper if there is one, then calls until something else comes.

A call is reported only when it is complete. A damaged one is skipped without harm to its neighbours.
"""

import re
from enum import Enum, auto

from parsers import events
from parsers.declaration import Call, EnvelopeBody, PythonBody, TagsBody
from parsers.events import Damaged, EventSink, Note, never_live
from parsers.format_markers import triggers
from parsers.markers import MarkerSet, marker_set
from parsers.reading import damage
from parsers.reading.call import BETWEEN_CALLS, CallReader
from parsers.reading.context import Context
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Broken, Reading

_TAG_NAME = re.compile(r"[\w -]*")
_LONGEST_TAG_NAME = 32
_START_OF_A_CALL = re.compile(r"\s*[\w.:-]*\s*(?:[{\[<(].*)?", re.ASCII | re.DOTALL)


class Doubt(Enum):
    """How sure it is that an opener is used, and not only mentioned."""

    NONE = auto()
    DOUBTFUL = auto()
    """Only a sound call counts, or a broken one to a declared tool."""
    DRAFT = auto()
    """In reasoning, code or a quotation. The first thing that is not a sound call raises `Broken`."""


class CallRun:
    def __init__(self, context: Context, emit: EventSink, doubt: Doubt) -> None:
        self._context, self._tape, self._words = context, context.tape, context.words
        self._emit, self._doubt = emit, doubt
        self._is_live = never_live if doubt is Doubt.DRAFT else context.is_live
        self._start = self._unreported = self._tape.offset
        self._wrapper = ""
        self._bare, self._by_id = False, True
        self._recipient: str | None = None
        self._count = 0
        """Of the calls so far, sound or damaged."""
        self._wrapped: set[tuple[str, str]] = set()
        """The names and arguments of those that a wrapper held."""

    def read(self) -> Reading[bool]:
        """Read from a marker that can start a run. False, with nothing consumed, if it was only mentioned."""
        tape, words, start = self._tape, self._words, self._tape.offset
        opener = yield from tape.next(words.call_starts)
        self._by_id = not tape.spelled(opener)
        self._wrapper = yield from (
            self._misspelt_wrapper() if opener in words.wrapper_stems.texts else tape.accept(words.wrappers)
        )
        while True:
            end, tape.starved = tape.offset, False
            yield from tape.run(BETWEEN_CALLS)
            if self._count:
                if (yield from tape.at_clean_stop()):
                    return True
                if (yield from self._pass_joint()):
                    continue
            elif self._doubt is Doubt.NONE and (yield from tape.accept(words.wrapper_closers)):
                return True
            if (yield from self._call()):
                continue
            if tape.cut_off and (self._count or self._could_be_cut_off(start + len(opener))):
                yield from self._skip_damage(None)
                return True
            if not self._count and (self._doubt is not Doubt.NONE or not self._wrapper):
                return self._give_up_unless_back_at(start)
            if self._count and (yield from tape.at_end_or(words.turn_ends)):
                return True
            if not (yield from self._skip_noise()):
                tape.rewind(end if self._count else tape.offset)
                return True

    def read_unwrapped(self) -> Reading[bool]:
        """Read one call as if the wrapper that it requires had come before it."""
        self._wrapper = min(self._words.wrappers.texts)
        return self._call()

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
            if isinstance(event, events.Call) and self._is_an_echo(event.name, event.arguments, calls[0]):
                event = Note("noise", dropped=True)
            self._emit(event)
        self._count, self._unreported = self._count + 1, self._tape.offset

    def resume(self, broken: PendingCall, body: EnvelopeBody) -> Reading[bool]:
        """Skip a broken envelope if another, to a declared tool, follows it with no marker in between."""
        if self._tape.cut_off or self._doubt is Doubt.DRAFT:
            return False
        if resumes := (yield from damage.skip_to_envelope(self._tape, broken, body, self._words.damage_ends)):
            self._report_damage(broken.name, ended=True)
        return resumes

    def _is_an_echo(self, name: str, arguments: str, call: PendingCall) -> bool:
        """Some models write a call once more after its wrapper. No tool may run twice for that."""
        if self._wrapper:
            self._wrapped.add((name, arguments))
        return call.bare and not call.irrevocable and (name, arguments) in self._wrapped

    def _misspelt_wrapper(self) -> Reading[str]:
        """Consume a tag in the format's namespace that a call's opener follows, and return a right spelling."""
        tape, words, start = self._tape, self._words, self._tape.offset
        yield from self._skip_tag(words.wrapper_stems)
        yield from tape.run()
        if not (yield from tape.next(marker_set(*words.call_openers))):
            tape.rewind(start)
            return ""
        return min(words.wrappers.texts)

    def _skip_tag(self, stems: MarkerSet) -> Reading[bool]:
        if found := bool((yield from self._tape.accept(stems))):
            yield from self._tape.run(_TAG_NAME, _LONGEST_TAG_NAME)
            yield from self._tape.accept(marker_set(">"))
        return found

    def _could_be_cut_off(self, after_opener: int) -> bool:
        """Words that the limit cuts short after a doubtful opener are no call."""
        tape = self._tape
        rest = tape.text[max(after_opener - tape.base, 0) :]
        return not self._bare and (self._doubt is Doubt.NONE or bool(_START_OF_A_CALL.fullmatch(rest)))

    def _pass_joint(self) -> Reading[bool]:
        """Consume a marker that stands between two calls, if one comes next."""
        tape, words = self._tape, self._words
        if (yield from tape.accept(words.wrapper_closers)):
            self._wrapper = ""
            return True
        if (yield from tape.accept(words.call_closers)):
            self._emit(Note("stray_marker"))
            return True
        if self._wrapper and (yield from self._skip_tag(words.closer_stems)):
            self._wrapper = ""
            return True
        self._unreported = start = tape.offset
        if self._wrapper or not (wrapper := (yield from tape.accept(words.wrappers))):
            return False
        yield from tape.run()
        if (yield from tape.next(marker_set(*words.call_openers, *words.bare_starts))):
            self._wrapper = wrapper
        else:
            tape.rewind(start)
        return bool(self._wrapper)

    def _call(self) -> Reading[bool]:
        """Read one call, sound or damaged. False, with nothing consumed, if none starts here."""
        tape, start, opener = self._tape, self._tape.offset, ""
        in_prose = self._doubt is not Doubt.NONE and not self._count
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
                pending = reader.pending
                is_meant = not in_prose or self._doubt is Doubt.DRAFT or (pending.name and pending.declared)
                if pending.committed and (is_meant or pending.irrevocable):
                    yield from self._skip_damage(pending)
                    return True
            if self._give_up_unless_back_at(start):
                return True
            if section.call.opener and not lacks_wrapper:
                opener = yield from tape.next(marker_set(*triggers(section.call)))
        if not opener or in_prose or opener in self._words.plain_starts or self._doubt is Doubt.DRAFT:
            return False
        yield from self._skip_lone_opener(opener)
        return True

    def _announced(self, call: Call) -> Reading[bool]:
        if isinstance(call.body, PythonBody | TagsBody) and self._wrapper:
            return True
        if not (starts := triggers(call)):
            return bool(self._recipient) and not self._count
        return bool((yield from self._tape.next(marker_set(*starts))))

    def _skip_lone_opener(self, opener: str) -> Reading[None]:
        """An opener that no call follows is doubled, or stands for the last call's closer, or begins damage."""
        tape = self._tape
        tape.take(opener)
        yield from tape.run()
        if (yield from tape.next(marker_set(opener))):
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
