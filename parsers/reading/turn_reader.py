"""Reading a turn: text flows to reasoning or content until a marker comes, and each marker is structure or text."""

import re
from collections.abc import Collection
from contextlib import suppress

from parsers.events import Call, Damaged, Event, Note
from parsers.markers import MarkerSet, marker_set
from parsers.reading import prompt_end
from parsers.reading.mentions import MarkerPlace
from parsers.reading.prompt_end import Position
from parsers.reading.section_reader import Certainty, SectionReader
from parsers.reading.tape import Mismatch, ReaderContext, Reading, discard
from parsers.reading.text_reader import TextReader
from parsers.reading.whole_answer import read_whole_answer, stops_here

_FIRST_WORD_IN_BRACKETS = re.compile(r"""[\[{\s"']*([\w.:-]*)""")
_MAX_FIRST_WORD_LENGTH = 256
_MAX_MARKER_LENGTH = 128


class TurnReader(TextReader):
    """Reads a whole turn: its text, its calls, and the draft calls that may yet turn out to be real."""

    def __init__(self, context: ReaderContext, more_markers: Collection[str] = ()) -> None:
        markers = context.markers
        self.tools = context.tools
        self.in_call = False
        self.reads_calls = bool(self.tools.declared) or not self.tools.known
        """With no tools in the request, call markup is only text."""
        self.call_starts = markers.call_starts.texts if self.reads_calls else frozenset()
        if not self.tools.known:
            # Only a declared tool's name can show that a bracket starts a call.
            self.call_starts -= markers.bare_starts
        call_markup = markers.call_markup if self.reads_calls else ()
        super().__init__(context, {*self.call_starts, *call_markup, *more_markers})
        self.addresses_the_user = False
        """Whether the text is in a message whose header addresses the user. A call there is only a draft."""
        self._has_called = False
        self._drafts_until = 0
        """An offset at which reasoning is known to close, so that no call before it can be real."""

    def begin(self, prompt: str) -> Reading[None]:
        """Take up whatever the end of the prompt has begun."""
        position = prompt_end.position_after(self.context.format, prompt)
        if position is Position.REASONING:
            self.enter(self.reasoning)
            yield from self.tape.accept(marker_set(*prompt_end.rests_of_reasoning_openers(prompt, self.markers)))
        elif position is Position.AFTER_REASONING:
            self.enter(self.content)
        elif position is Position.CALL:
            yield from self._continue_begun_call(prompt_end.begun_call(self.context.format, prompt))
        elif position is Position.START and (yield from self.tape.accept(self.markers.untagged_openers)):
            self.enter(self.reasoning)

    def read(self, prompt: str) -> Reading[None]:
        """Read the whole turn. This is the generator that a session drives."""
        tape, watched = self.tape, self.watched
        yield from self.begin(prompt)
        while True:
            if self.call_starts and self.destination is self.content and not (self.content.started or self._has_called):
                yield from self._read_whole_answer()
            if not (marker := (yield from tape.until(watched, self.destination.write))):
                break
            # Whatever is not structure is written out as text.
            is_bracket = marker in self.markers.bare_starts and not (yield from self._could_be_bare_call())
            if is_bracket or (self.destination is self.reasoning and tape.is_spelled_out(marker)):
                self.destination.write(tape.take(marker))
            elif self._is_cut_short(marker, watched):
                yield from tape.skip_rest()
                self.destination.pass_marker()
            elif not (yield from self.read_structure(marker)):
                self.destination.write(tape.take(marker))
        self.content.flush()

    def read_structure(self, marker: str) -> Reading[bool]:
        if marker in self.call_starts:
            return self._read_calls(marker)
        if marker in self.markers.call_openers:
            return self._call_without_its_wrapper(marker)
        if marker in self.markers.boundaries.texts and self.destination is self.content:
            return self._read_boundary(marker)
        return super().read_structure(marker)

    def read_draft(self, may_stand: bool = True) -> Reading[bool]:
        """Read draft calls. They are real if only the turn's end follows and `may_stand` is true, and otherwise text.

        Returns whether anything was consumed.
        """
        tape, events = self.tape, list[Event]()
        start = end = tape.offset
        try:
            while (yield from self.read_draft_section(events)):
                end = tape.offset
                yield from tape.skip_space()
            stands = may_stand and (yield from stops_here(self.context))
        except Mismatch:
            stands = False
        text = tape.since(start)
        if self.destination is self.reasoning and (closer := self.markers.reasoning_ends.whole.search(text)):
            # An unfinished draft can run on through the end of reasoning, and even be closed by the real call.
            if self.markers.call_starts.whole.search(text, closer.end()):
                stands, end = False, start
            if start + closer.start() >= end:
                self._drafts_until = start + closer.start()
        if stands and any(isinstance(event, Call) for event in events):
            self._accept_draft(events, start)
            return True
        tape.reread(end)
        if text := tape.since(start):
            self.destination.write(text)
            self.mentions.pass_draft()
        return bool(text)

    def place_of_call(self) -> Reading[MarkerPlace]:
        """Where the next call stands. In an open code span the call is read first: its backticks close nothing."""
        tape, start, end = self.tape, self.tape.offset, None
        if self.mentions.may_be_in_a_span:
            with suppress(Mismatch):
                end = tape.offset if (yield from self.read_draft_section([])) else None
            if not tape.reread(start):
                # Text with so many markers that it uses up the allowance for rereading is no real call.
                self.destination.write(tape.since(start))
                return MarkerPlace.QUOTATION
        return (yield from self.mentions.place(end))

    def read_draft_section(self, events: list[Event]) -> Reading[bool]:
        """Read a section of valid calls into `events`, without emitting them. A damaged call raises `Mismatch`."""
        if not (yield from self.tape.next(marker_set(*self.call_starts))):
            return False
        return (yield from SectionReader(self.context, events.append, Certainty.DRAFT).read())

    def report(self, event: Event) -> None:
        """Emit an event of a section. Damage may be shown as text, so it takes the whitespace before it along."""
        if isinstance(event, Damaged):
            event.text = self.content.take_space() + event.text
        self.emit(event)

    def _continue_begun_call(self, begun: str) -> Reading[None]:
        """Read the marker that the prompt ends in as part of the output, unless the model writes it again."""
        tape = self.tape
        if (yield from tape.next(marker_set(begun.rstrip()))):
            return
        tape.prepend(begun)
        marker = yield from tape.next(self.watched)
        if not (marker and (yield from self.read_structure(marker))):
            tape.take(begun)

    def _read_whole_answer(self) -> Reading[None]:
        tape, start = self.tape, self.tape.offset
        events = yield from read_whole_answer(self.context, self.watched)
        if any(isinstance(event, Call) for event in events):
            self._accept_draft([Note("missing_wrapper"), *events], start)
        else:
            tape.rewind(start)

    def _read_boundary(self, marker: str) -> Reading[bool]:
        """Judge a marker that bounds the answer or the turn.

        A model may leave code or a quotation open, so the marker is real even there if only structure and calls follow.
        """
        tape, start = self.tape, self.tape.offset
        if not (yield from self.mentions.is_quoted(with_spans=False)):
            return (yield from super().read_structure(marker))
        tape.hit_end = is_real = False
        with suppress(Mismatch):
            while (yield from tape.accept(self.markers.boundaries)) or (yield from self.read_draft_section([])):
                yield from tape.skip_space()
            is_real = not (yield from tape.peek())
        is_real |= tape.cut_off
        if not tape.reread(start):
            self.destination.write(tape.since(start))
        elif is_real:
            tape.take(marker)
            self.pass_structure()
        return tape.offset > start

    def _call_without_its_wrapper(self, opener: str) -> Reading[bool]:
        """Handle a call that lacks a required wrapper. It is no call, and its text is kept without the markers."""
        tape, start, is_valid = self.tape, self.tape.offset, False
        if (
            self.destination is self.content
            and not self.mentions.has_mention
            and (yield from self.mentions.place()) is MarkerPlace.PROSE
        ):
            with suppress(Mismatch):
                is_valid = yield from SectionReader(self.context, discard, Certainty.DRAFT).read_unwrapped()
        if not is_valid and tape.reread(start):
            return (yield from super().read_structure(opener))
        self.emit(Note("stray_marker"))
        self.destination.write(marker_set(*self.markers.call_markup).whole.sub("", tape.since(start)))
        return True

    def _read_calls(self, marker: str) -> Reading[bool]:
        """Handle a marker that can start calls. In prose they are read as calls, and anywhere else as drafts."""
        markers, mentions, start = self.markers, self.mentions, self.tape.offset
        is_bare = marker in markers.bare_starts
        self.in_call = True
        place = yield from self.place_of_call()
        if place is MarkerPlace.CODE and self.destination is self.content and not self.content.started:
            place = yield from self._place_after_leading_space()
        is_in_prose = place is MarkerPlace.PROSE and self.destination is self.content and not self.addresses_the_user
        # Finding the place may itself have given up on the text, and written it out.
        if self.tape.offset > start:
            found = True
        elif is_in_prose and (not is_bare or mentions.starts_a_line()):
            if found := (yield from self._read_section_in_prose(marker)):
                self._has_called = True
                self.pass_structure(was_a_call=True)
        else:
            may_stand = place is not MarkerPlace.QUOTATION
            found = start >= self._drafts_until and (yield from self.read_draft(may_stand))
            is_quoted = place is not MarkerPlace.PROSE or self.addresses_the_user
            if not found and is_quoted and marker in markers.wrappers.texts:
                found = yield from self._keep_quoted_opening(marker)
            elif not found and is_in_prose and self.tape.cut_off:
                found = yield from self._drop_cut_off_call()
        self.in_call = False
        mentions.has_mention |= not (found or is_bare or marker in markers.wordlike_starts)
        return found

    def _place_after_leading_space(self) -> Reading[MarkerPlace]:
        """Some templates indent a turn's calls. Only prose after them shows that the indent was a code block's."""
        tape, start, prose_follows = self.tape, self.tape.offset, False
        with suppress(Mismatch):
            if (yield from self.read_draft_section([])):
                yield from tape.skip_space()
                prose_follows = not (yield from tape.at_end_or(self.watched))
        tape.rewind(start)
        return MarkerPlace.CODE if prose_follows else MarkerPlace.PROSE

    def _read_section_in_prose(self, marker: str) -> Reading[bool]:
        """First try the reading that needs a real call. If there is none, decide between damage and a mention."""
        if (yield from SectionReader(self.context, self.report, Certainty.AMBIGUOUS).read()):
            return True
        if marker in self.markers.bare_starts or marker in self.markers.wordlike_starts:
            return False
        is_meant = (yield from self.mentions.is_alone(marker)) or (yield from self.mentions.body_has_begun(marker))
        return is_meant and (yield from SectionReader(self.context, self.report, Certainty.CERTAIN).read())

    def _drop_cut_off_call(self) -> Reading[bool]:
        """Drop a bare call in mid-line that the limit cut off. A complete one stays text: words might have followed."""
        start, events = self.tape.offset, list[Event]()
        yield from SectionReader(self.context, events.append, Certainty.AMBIGUOUS).read()
        if events != [Note("cut_off_call", dropped=True)]:
            self.tape.rewind(start)
            return False
        self.emit(events[0])
        self.pass_structure()
        return True

    def _keep_quoted_opening(self, wrapper: str) -> Reading[bool]:
        """Keep a quoted wrapper as text, and with it the call's opener that follows, even if that starts a line."""
        tape = self.tape
        opening = tape.take(wrapper) + (yield from tape.skip_space())
        self.destination.write(opening + (yield from tape.accept(marker_set(*self.markers.call_openers))))
        self.mentions.has_mention = True
        return True

    def _could_be_bare_call(self) -> Reading[bool]:
        """Brackets are common in prose, so the first word inside gets a quick look before a call is tried."""
        word = (yield from self.tape.look(_FIRST_WORD_IN_BRACKETS, _MAX_FIRST_WORD_LENGTH))[1].rstrip(":")
        return word in self.markers.envelope_keys or self.tools.identify(word) in self.tools.declared

    def _is_cut_short(self, marker: str, watched: MarkerSet) -> bool:
        """Whether the limit fell inside a longer marker, of which this whole tag is the beginning."""
        tape = self.tape
        if tape.finish != "length" or marker in self.call_starts:
            return False
        return tape.text[tape.pos : tape.pos + _MAX_MARKER_LENGTH] in watched.beginnings

    def _accept_draft(self, events: list[Event], start: int) -> None:
        """Emit draft calls that have turned out to be the turn's real ones."""
        if self.destination is self.reasoning:
            self.reasoning_end = start
            self.emit(Note("unclosed_reasoning"))
        for event in events:
            self.emit(event)
        self._has_called = True
        self.enter(self.content)
