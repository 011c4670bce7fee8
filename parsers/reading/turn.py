"""Reading a turn: text flows to reasoning or content until a marker comes, and each marker is structure or text."""

import re
from collections.abc import Collection
from contextlib import suppress

from parsers.events import Call, Damaged, Event, Note
from parsers.markers import MarkerSet, marker_set
from parsers.reading import prompt_end
from parsers.reading.context import Context
from parsers.reading.mentions import Place
from parsers.reading.prompt_end import Position
from parsers.reading.run import CallRun, Doubt
from parsers.reading.tape import Broken, Reading, discard
from parsers.reading.text import TextReader
from parsers.reading.whole_answer import read_whole_answer, stops_here

_FIRST_WORD_IN_BRACKETS = re.compile(r"""[\[{\s"']*([\w.:-]*)""")
_LONGEST_MARKER = 128


class TurnReader(TextReader):
    """Reads a whole turn: its text, its calls, and the drafts that may yet turn out to be calls."""

    def __init__(self, context: Context, more_markers: Collection[str] = ()) -> None:
        words, self.toolbox = context.words, context.toolbox
        self.in_call = False
        self.reads_calls = bool(self.toolbox.shapes) or not self.toolbox.known
        self.call_starts = words.call_starts.texts if self.reads_calls else frozenset()
        if not self.toolbox.known:
            self.call_starts -= words.bare_starts
        super().__init__(context, {*self.call_starts, *(words.call_markup if self.reads_calls else ()), *more_markers})
        self.addresses_the_user = False
        """The text is a message whose header says so. A call has no place in it."""
        self._has_called = False
        self._drafts_until = 0
        """Reasoning is known to close here, so no call before it can be real."""

    def begin(self, prompt: str) -> Reading[None]:
        """Take up whatever the end of the prompt has begun."""
        position = prompt_end.position_after(self.context.format, prompt)
        if position is Position.REASONING:
            self.enter(self.reasoning)
            yield from self.tape.accept(marker_set(*prompt_end.rests_of_reasoning_openers(prompt, self.words)))
        elif position is Position.AFTER_REASONING:
            self.enter(self.content)
        elif position is Position.CALL:
            yield from self._go_on_from(prompt_end.begun_call(self.context.format, prompt))
        elif position is Position.START and (yield from self.tape.accept(self.words.untagged_openers)):
            self.enter(self.reasoning)

    def read(self, prompt: str) -> Reading[None]:
        tape, watched = self.tape, self.watched
        yield from self.begin(prompt)
        while True:
            if self.call_starts and self.channel is self.content and not (self.content.started or self._has_called):
                yield from self._whole_answer()
            if not (marker := (yield from tape.until(watched, self.channel.write))):
                break
            is_bracket = marker in self.words.bare_starts and not (yield from self._could_be_bare_call())
            if is_bracket or (self.channel is self.reasoning and tape.spelled(marker)):
                self.channel.write(tape.take(marker))
            elif self._is_cut_short(marker, watched):
                yield from tape.skip_rest()
                self.channel.pass_marker()
            elif not (yield from self.structure(marker)):
                self.channel.write(tape.take(marker))
        self.content.flush()

    def structure(self, marker: str) -> Reading[bool]:
        if marker in self.call_starts:
            return self._calls(marker)
        if marker in self.words.call_openers:
            return self._call_without_its_wrapper(marker)
        if marker in self.words.frames and self.channel is self.content:
            return self._frame(marker)
        return super().structure(marker)

    def draft(self, may_stand: bool = True) -> Reading[bool]:
        """Read calls that count only if nothing else follows them and the turn stops. Otherwise they are text."""
        tape, events = self.tape, list[Event]()
        start = end = tape.offset
        try:
            while (yield from self.tentative_run(events)):
                end = tape.offset
                yield from tape.run()
            stands = may_stand and (yield from stops_here(self.context))
        except Broken:
            stands = False
        text = tape.since(start)
        if self.channel is self.reasoning and (closer := self.words.reasoning_ends.whole.search(text)):
            # An unfinished draft can run on through the end of reasoning, and even be closed by the real call.
            if self.words.call_starts.whole.search(text, closer.end()):
                stands, end = False, start
            if start + closer.start() >= end:
                self._drafts_until = start + closer.start()
        if stands and any(isinstance(event, Call) for event in events):
            self._adopt(events, start)
            return True
        tape.reread(end)
        if text := tape.since(start):
            self.channel.write(text)
            self.mentions.pass_draft()
        return bool(text)

    def place_of_call(self) -> Reading[Place]:
        """The call's own backticks must not close a span, so it is read first where one may be open."""
        tape, start, end = self.tape, self.tape.offset, None
        if self.mentions.may_be_in_a_span:
            with suppress(Broken):
                end = tape.offset if (yield from self.tentative_run([])) else None
            if not tape.reread(start):
                # Markers enough to spend the turn's allowance for reading again are no real call.
                self.channel.write(tape.since(start))
                return Place.QUOTATION
        return (yield from self.mentions.place(end))

    def tentative_run(self, events: list[Event]) -> Reading[bool]:
        if not (yield from self.tape.next(marker_set(*self.call_starts))):
            return False
        return (yield from CallRun(self.context, events.append, Doubt.DRAFT).read())

    def report(self, event: Event) -> None:
        """Emit what a run of calls has read. Damage is text, so it takes the whitespace before it along."""
        if isinstance(event, Damaged):
            event.text = self.content.take_space() + event.text
        self.emit(event)

    def _go_on_from(self, begun: str) -> Reading[None]:
        """Read the marker that the prompt ends in as the turn's own, unless the turn starts afresh."""
        tape = self.tape
        if (yield from tape.next(marker_set(begun.rstrip()))):
            return
        tape.prepend(begun)
        marker = yield from tape.next(self.watched)
        if not (marker and (yield from self.structure(marker))):
            tape.take(begun)

    def _whole_answer(self) -> Reading[None]:
        tape, start = self.tape, self.tape.offset
        events = yield from read_whole_answer(self.context, self.watched)
        if any(isinstance(event, Call) for event in events):
            self._adopt([Note("missing_wrapper"), *events], start)
        else:
            tape.rewind(start)

    def _frame(self, marker: str) -> Reading[bool]:
        """Code or a quotation may be left open, so there too it is real if only more structure and calls follow."""
        tape, start, frames = self.tape, self.tape.offset, marker_set(*sorted(self.words.frames))
        if not (yield from self.mentions.is_quoted(with_spans=False)):
            return (yield from super().structure(marker))
        tape.starved, is_real = False, False
        with suppress(Broken):
            while (yield from tape.accept(frames)) or (yield from self.tentative_run([])):
                yield from tape.run()
            is_real = not (yield from tape.peek())
        is_real |= tape.cut_off
        if not tape.reread(start):
            self.channel.write(tape.since(start))
        elif is_real:
            tape.take(marker)
            self.pass_structure()
        return tape.offset > start

    def _call_without_its_wrapper(self, opener: str) -> Reading[bool]:
        """Where the wrapper is required this is no call, but nor is it a mention. Only its words stay."""
        tape, start, is_sound = self.tape, self.tape.offset, False
        if (
            self.channel is self.content
            and not self.mentions.has_mention
            and (yield from self.mentions.place()) is Place.PROSE
        ):
            with suppress(Broken):
                is_sound = yield from CallRun(self.context, discard, Doubt.DRAFT).read_unwrapped()
        if not is_sound and tape.reread(start):
            return (yield from super().structure(opener))
        self.emit(Note("stray_marker"))
        self.channel.write(marker_set(*self.words.call_markup).whole.sub("", tape.since(start)))
        return True

    def _calls(self, marker: str) -> Reading[bool]:
        words, mentions, is_bare = self.words, self.mentions, marker in self.words.bare_starts
        start, self.in_call = self.tape.offset, True
        place = yield from self.place_of_call()
        if place is Place.CODE and self.channel is self.content and not self.content.started:
            place = yield from self._place_after_leading_space()
        is_in_prose = place is Place.PROSE and self.channel is self.content and not self.addresses_the_user
        if self.tape.offset > start:
            found = True
        elif is_in_prose and (not is_bare or mentions.starts_a_line()):
            if found := (yield from self._run_in_prose(marker)):
                self._has_called = True
                self.pass_structure(was_a_call=True)
        else:
            found = start >= self._drafts_until and (yield from self.draft(may_stand=place is not Place.QUOTATION))
            if not found and marker in words.wrappers.texts and (place is not Place.PROSE or self.addresses_the_user):
                found = yield from self._quote_opening(marker)
            elif not found and is_in_prose and self.tape.cut_off:
                found = yield from self._drop_cut_off_call()
        self.in_call = False
        mentions.has_mention |= not (found or is_bare or marker in words.plain_starts)
        return found

    def _place_after_leading_space(self) -> Reading[Place]:
        """Some templates indent a turn's calls. Only prose after them shows that the indent was a code block's."""
        tape, start, prose_follows = self.tape, self.tape.offset, False
        with suppress(Broken):
            if (yield from self.tentative_run([])):
                yield from tape.run()
                prose_follows = not (yield from tape.at_end_or(self.watched))
        tape.rewind(start)
        return Place.CODE if prose_follows else Place.PROSE

    def _run_in_prose(self, marker: str) -> Reading[bool]:
        """An opener first gets the reading that can only find a call. Only if none is there does doubt matter."""
        if (yield from CallRun(self.context, self.report, Doubt.DOUBTFUL).read()):
            return True
        if marker in self.words.bare_starts or marker in self.words.plain_starts:
            return False
        is_meant = (yield from self.mentions.is_alone(marker)) or (yield from self.mentions.body_has_begun(marker))
        return is_meant and (yield from CallRun(self.context, self.report, Doubt.NONE).read())

    def _drop_cut_off_call(self) -> Reading[bool]:
        """A bare call in mid-line may have been about to end the turn. A whole one stays text: words may follow."""
        start, events = self.tape.offset, list[Event]()
        yield from CallRun(self.context, events.append, Doubt.DOUBTFUL).read()
        if events != [Note("cut_off_call", dropped=True)]:
            self.tape.rewind(start)
            return False
        self.emit(events[0])
        self.pass_structure()
        return True

    def _quote_opening(self, wrapper: str) -> Reading[bool]:
        """The opener that follows a quoted wrapper is quoted with it, though it may start a line."""
        tape = self.tape
        opening = tape.take(wrapper) + (yield from tape.run())
        self.channel.write(opening + (yield from tape.accept(marker_set(*self.words.call_openers))))
        self.mentions.has_mention = True
        return True

    def _could_be_bare_call(self) -> Reading[bool]:
        """Brackets are common in prose, so the first word inside gets a quick look before a call is tried."""
        word = (yield from self.tape.look(_FIRST_WORD_IN_BRACKETS, 256))[1].rstrip(":")
        return word in self.words.envelope_keys or self.toolbox.identify(word) in self.toolbox.shapes

    def _is_cut_short(self, marker: str, watched: MarkerSet) -> bool:
        """Whether the limit fell inside a longer marker, of which this whole tag is the beginning."""
        tape = self.tape
        if tape.finish != "length" or marker in self.call_starts:
            return False
        return tape.text[tape.pos : tape.pos + _LONGEST_MARKER] in watched.beginnings

    def _adopt(self, events: list[Event], start: int) -> None:
        """A draft has turned out to be the turn's real calls."""
        if self.channel is self.reasoning:
            self.reasoning_end = start
            self.emit(Note("unclosed_reasoning"))
        for event in events:
            self.emit(event)
        self._has_called = True
        self.enter(self.content)
