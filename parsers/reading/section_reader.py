"""Reading a section: a wrapper if there is one, and then calls until something else comes.

A call is reported only when it is complete. A damaged one is skipped without harm to its neighbours.
"""

import re
from enum import Enum, auto

from parsers import events
from parsers.declaration import CallSyntax, EnvelopeBody, PythonBody, TagsBody
from parsers.events import Damaged, EventSink, Note, never_live
from parsers.format_markers import triggers
from parsers.markers import MarkerSet, marker_set
from parsers.reading import damage
from parsers.reading.call_reader import BETWEEN_CALLS, CallReader
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, ReaderContext, Reading

_TAG_NAME = re.compile(r"[\w -]*")
_MAX_TAG_NAME_LENGTH = 32
_QUOTED_NAME = r"""["'][\w.:-]*(?:["'](?: \w*(?:=["']?[\w.:-]*["']?)?)*)?"""
"""Any start of a name in quotes, and of the attributes after it."""
_START_OF_A_CALL = re.compile(rf"\s*(?:[\w.:-]*|{_QUOTED_NAME})\s*(?:>\s*)?(?:[{{\[<(].*)?", re.ASCII | re.DOTALL)
"""What may follow an opener in a call that was cut off: a name, the end of its tag, and the start of a body."""


class Certainty(Enum):
    """How sure it is that an opener is used, and not only mentioned."""

    CERTAIN = auto()
    """Whatever follows the opener is a call, valid or damaged."""
    AMBIGUOUS = auto()
    """Only a valid call counts, or a damaged one to a declared tool."""
    DRAFT = auto()
    """The opener is in reasoning, code or a quotation. Anything but a valid call raises `Mismatch`."""


class SectionReader:
    """Reads one section, trying each of the format's spellings for each call."""

    def __init__(self, context: ReaderContext, emit: EventSink, certainty: Certainty) -> None:
        self._context, self._tape, self._markers = context, context.tape, context.markers
        self._emit, self._certainty = emit, certainty
        self._is_live = never_live if certainty is Certainty.DRAFT else context.is_live
        self._start = self._unreported = self._tape.offset
        """`_unreported` is where the text begins that no event has covered yet."""
        self._wrapper = ""
        """The wrapper that is open, if any."""
        self._bare = False
        """Whether the current call has no marker before it. Each `PendingCall` is told."""
        self._opener_is_a_token = True
        self._recipient: str | None = None
        self._count = 0
        """How many calls have been read, valid or damaged."""
        self._wrapped: set[tuple[str, str]] = set()
        """The name and arguments of each call that stood inside a wrapper."""

    def read(self) -> Reading[bool]:
        """Read from a marker that can start a section. Returns False, with nothing consumed, for a mere mention."""
        tape, markers, start = self._tape, self._markers, self._tape.offset
        opener = yield from tape.next(markers.call_starts)
        self._opener_is_a_token = not tape.is_spelled_out(opener)
        self._wrapper = yield from (
            self._misspelt_wrapper() if opener in markers.wrapper_prefixes.texts else tape.accept(markers.wrappers)
        )
        while True:
            end = tape.offset
            tape.hit_end = False
            yield from tape.take_while(BETWEEN_CALLS)
            if self._count:
                if (yield from tape.at_clean_stop()):
                    return True
                if (yield from self._skip_marker_between_calls()):
                    continue
            elif self._certainty is Certainty.CERTAIN and (yield from tape.accept(markers.wrapper_closers)):
                return True
            if (yield from self._read_call()):
                continue
            # No call starts here. What is left to decide is whether the section ends, and with what.
            if tape.cut_off and (self._count or self._could_be_cut_off(start + len(opener))):
                yield from self._skip_damage(None)
                return True
            if not self._count and (self._certainty is not Certainty.CERTAIN or not self._wrapper):
                return self._rewind_or_report_damage(start)
            if self._count and (yield from tape.at_end_or(markers.turn_ends)):
                return True
            if not (yield from self._skip_noise()):
                if self._count:
                    tape.rewind(end)
                return True

    def read_unwrapped(self) -> Reading[bool]:
        """Read one call as if the wrapper that it requires had come before it."""
        self._wrapper = min(self._markers.wrappers.texts)
        return self._read_call()

    def read_addressed(self, recipient: str, start: int) -> Reading[None]:
        """Read the body of a message to a tool, whose header began at `start`."""
        self._recipient, self._start, self._unreported = recipient, start, start
        if not (yield from self.read()):
            yield from self._skip_damage(None)

    def new_call(self) -> PendingCall:
        is_draft = self._certainty is Certainty.DRAFT
        return PendingCall(
            self._context.tools, self._emit, self._is_live, self._bare, self._opener_is_a_token, is_draft
        )

    def deliver(self, calls: list[PendingCall]) -> None:
        """Emit finished calls. All are checked first, so a Python list is emitted whole or not at all."""
        for event in [event for call in calls for event in call.events(self._start)]:
            if isinstance(event, events.Call) and self._is_an_echo(event.name, event.arguments, calls[0]):
                event = Note("noise", dropped=True)
            self._emit(event)
        self._count += 1
        self._unreported = self._tape.offset

    def resume(self, damaged: PendingCall, body: EnvelopeBody) -> Reading[bool]:
        """Skip a damaged envelope if another, to a declared tool, follows it with no marker in between."""
        if self._tape.cut_off or self._certainty is Certainty.DRAFT:
            return False
        if resumes := (yield from damage.skip_to_envelope(self._tape, damaged, body, self._markers.damage_ends)):
            self._report_damage(damaged.name, ended=True)
        return resumes

    def _is_an_echo(self, name: str, arguments: str, call: PendingCall) -> bool:
        """Whether this bare call repeats one from the wrapper. Some models do that, and no tool may run twice."""
        if self._wrapper:
            self._wrapped.add((name, arguments))
        return call.bare and not call.is_reported and (name, arguments) in self._wrapped

    def _misspelt_wrapper(self) -> Reading[str]:
        """Consume a tag in the format's namespace that a call's opener follows, and return a right spelling."""
        tape, markers, start = self._tape, self._markers, self._tape.offset
        yield from self._skip_tag(markers.wrapper_prefixes)
        yield from tape.skip_space()
        if not (yield from tape.next(marker_set(*markers.call_openers))):
            tape.rewind(start)
            return ""
        return min(markers.wrappers.texts)

    def _skip_tag(self, prefixes: MarkerSet) -> Reading[bool]:
        if found := bool((yield from self._tape.accept(prefixes))):
            yield from self._tape.take_while(_TAG_NAME, _MAX_TAG_NAME_LENGTH)
            yield from self._tape.accept(marker_set(">"))
        return found

    def _could_be_cut_off(self, after_opener: int) -> bool:
        """Whether the text that the limit cut short may be a call. Plain words after an ambiguous opener are not."""
        tape = self._tape
        rest = tape.text[max(after_opener - tape.base, 0) :]
        return not self._bare and (self._certainty is Certainty.CERTAIN or bool(_START_OF_A_CALL.fullmatch(rest)))

    def _skip_marker_between_calls(self) -> Reading[bool]:
        """Consume a marker that stands between two calls, if one comes next."""
        tape, markers = self._tape, self._markers
        if (yield from tape.accept(markers.wrapper_closers)):
            self._wrapper = ""
            return True
        if (yield from tape.accept(markers.call_closers)):
            self._emit(Note("stray_marker"))
            return True
        if self._wrapper and (yield from self._skip_tag(markers.closer_prefixes)):
            self._wrapper = ""
            return True
        self._unreported = start = tape.offset
        if self._wrapper or not (wrapper := (yield from tape.accept(markers.wrappers))):
            return False
        yield from tape.skip_space()
        if (yield from tape.next(marker_set(*markers.call_openers, *markers.bare_starts))):
            self._wrapper = wrapper
        else:
            tape.rewind(start)
        return bool(self._wrapper)

    def _read_call(self) -> Reading[bool]:
        """Read one call, valid or damaged. Returns False, with nothing consumed, if none starts here."""
        tape, start, opener = self._tape, self._tape.offset, ""
        in_prose = self._certainty is not Certainty.CERTAIN and not self._count
        for section in self._context.format.calls:
            if (section.required and not self._wrapper) or not (yield from self._comes_next(section.call)):
                continue
            self._bare = not (self._wrapper or section.call.opener or self._recipient)
            reader = CallReader(self._context, section.call, self)
            lacks_wrapper = section.opener and section.call.opener and not self._wrapper
            if lacks_wrapper:
                reader.pending.repairs.add("missing_wrapper")
            try:
                yield from reader.read(self._recipient, in_prose)
                return True
            except Mismatch:
                pending = reader.pending
                names_a_tool = pending.name and pending.may_be_declared
                is_meant = not in_prose or self._certainty is Certainty.DRAFT or names_a_tool
                if pending.is_committed and (is_meant or pending.is_reported):
                    yield from self._skip_damage(pending)
                    return True
            # This spelling did not match, so go back and try the next.
            if self._rewind_or_report_damage(start):
                return True
            if section.call.opener and not lacks_wrapper:
                opener = yield from tape.next(marker_set(*triggers(section.call)))
        if not opener or in_prose or opener in self._markers.wordlike_starts or self._certainty is Certainty.DRAFT:
            return False
        yield from self._skip_lone_opener(opener)
        return True

    def _comes_next(self, call: CallSyntax) -> Reading[bool]:
        """Whether a call in this syntax could start here."""
        if isinstance(call.body, PythonBody | TagsBody) and self._wrapper:
            return True
        if not (starts := triggers(call)):
            return bool(self._recipient) and not self._count
        return bool((yield from self._tape.next(marker_set(*starts))))

    def _skip_lone_opener(self, opener: str) -> Reading[None]:
        """Skip an opener that no call follows. It is doubled, replaces the last call's closer, or begins damage."""
        tape = self._tape
        tape.take(opener)
        yield from tape.skip_space()
        if (yield from tape.next(marker_set(opener))):
            self._emit(Note("doubled_tag"))
        elif self._count and (yield from tape.at_clean_stop()):
            self._emit(Note("stray_marker"))
        else:
            yield from self._skip_damage(None)

    def _skip_noise(self) -> Reading[bool]:
        """Skip text inside a wrapper that is not a call. Returns False if the section does not go on."""
        tape, markers, start = self._tape, self._markers, self._tape.offset
        if self._certainty is Certainty.DRAFT or (self._count and self._wrapper not in markers.closed_wrappers):
            return False
        marker = yield from tape.until(markers.after_call)
        noise = tape.since(start)
        if marker in markers.wrappers.texts and not (noise or self._count):
            return bool(tape.take(marker))
        more_calls = marker in markers.call_openers and bool(noise)
        looks_like_a_call = "{" in noise or any(text in noise for text in markers.call_markup)
        if looks_like_a_call or not (self._count or more_calls):
            yield from self._close_lone_wrapper()
            self._report_damage(None, ended=bool(marker))
            return True
        if more_calls or (noise and marker in markers.wrapper_closers.texts):
            self._emit(Note("noise", dropped=True))
            self._certainty = Certainty.CERTAIN
            self._unreported = tape.offset
            return True
        return False

    def _skip_damage(self, damaged: PendingCall | None) -> Reading[None]:
        tape, markers = self._tape, self._markers
        if tape.cut_off:
            yield from tape.skip_rest()
        if self._certainty is Certainty.DRAFT:
            raise Mismatch
        marker = yield from damage.skip_to_end(tape, damaged, markers.damage_ends)
        if marker not in markers.after_call.texts:
            tape.take(marker)
        yield from self._close_lone_wrapper()
        self._report_damage(damaged.name if damaged else None, ended=bool(marker))

    def _close_lone_wrapper(self) -> Reading[None]:
        """Consume the closer of a wrapper that holds only damage, so that the damage is reported with both ends."""
        tape, end = self._tape, self._tape.offset
        if self._wrapper and not self._count:
            yield from tape.skip_space()
            if (yield from tape.accept(self._markers.wrapper_closers)):
                self._wrapper = ""
            else:
                tape.rewind(end)

    def _rewind_or_report_damage(self, offset: int) -> bool:
        """Go back to `offset`. If the tape allows no more rereading, report the text as damage and return True."""
        if self._tape.reread(offset):
            return False
        self._report_damage(None, ended=True)
        return True

    def _report_damage(self, name: str | None, ended: bool) -> None:
        """Report the text since the last call. If the limit came before its end, it is a cut-off call."""
        if self._certainty is Certainty.DRAFT:
            raise Mismatch
        if text := self._tape.since(self._unreported):
            cut_off = not ended and self._tape.finish == "length"
            self._emit(Note("cut_off_call", dropped=True) if cut_off else Damaged(text, self._start, name))
        self._count += 1
        self._unreported = self._tape.offset
