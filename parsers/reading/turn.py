"""Reading a turn: text flows to reasoning or content until a marker comes, and each marker is structure or text."""

import re

from parsers.events import Call, Content, Damaged, Event, Note, Reasoning
from parsers.markers import Markers, markers
from parsers.reading import prompt_end
from parsers.reading.channel import Channel
from parsers.reading.context import Context
from parsers.reading.prompt_end import Position
from parsers.reading.run import CallRun, Doubt
from parsers.reading.surroundings import Surroundings
from parsers.reading.tape import Broken, Reading

_FIRST_WORD_IN_BRACKETS = re.compile(r"""[\[{\s"']*([\w.:-]*)""")
_LONGEST_MARKER = 128


class TurnReader:
    def __init__(self, context: Context) -> None:
        self.context, self.tape, self.emit = context, context.tape, context.emit
        self.words, self.toolbox = words, toolbox = context.words, context.toolbox
        self.content, self.reasoning = Channel(Content, self.emit), Channel(Reasoning, self.emit)
        self.channel, self.around = self.content, self._new_span()
        self.reasoning_end: int | None = None
        self.in_call = False
        self.reads_calls = bool(toolbox.shapes) or not toolbox.known
        self.call_starts = words.call_starts.texts if self.reads_calls else frozenset()
        if not toolbox.known:
            self.call_starts -= words.bare_starts
        self.watched = words.other_markup | self.call_starts | (words.call_markup if self.reads_calls else set())
        self.watched |= {context.format.label} - {""}
        self._drafts_until = 0
        """Reasoning is known to close here, so no call before it can be real."""

    def begin(self, prompt: str) -> Reading[None]:
        """Take up whatever the end of the prompt has begun."""
        position = prompt_end.position_after(self.context.format, prompt)
        if position is Position.REASONING:
            self.enter(self.reasoning)
            yield from self.tape.accept(markers(*prompt_end.rests_of_reasoning_openers(prompt, self.words)))
        elif position is Position.AFTER_REASONING:
            self.enter(self.content)
        elif position is Position.CALL:
            yield from self._go_on_from(prompt_end.begun_call(prompt, self.words))

    def read(self, prompt: str) -> Reading[None]:
        tape, watched = self.tape, markers(*self.watched)
        yield from self.begin(prompt)
        while marker := (yield from tape.until(watched, self.channel.write)):
            is_bracket = marker in self.words.bare_starts and not (yield from self._could_be_bare_call())
            if is_bracket or (self.channel is self.reasoning and tape.spelled(marker)):
                self.channel.write(tape.take(marker))
            elif self._is_cut_short(marker, watched):
                yield from tape.skip_rest()
                self.channel.pass_marker()
            elif not (yield from self.structure(marker)):
                self.channel.write(tape.take(marker))
        self.content.flush()

    def enter(self, channel: Channel, trim: bool = True) -> None:
        self.content.pass_marker(trim)
        self.channel, self.around = channel, self._new_span()
        if channel is self.reasoning or self.context.format.messages:
            channel.reopen(trim or channel is self.reasoning)

    def structure(self, marker: str) -> Reading[bool]:
        """Consume the structure that `marker` starts. False, with nothing consumed, if it is only text."""
        words = self.words
        if marker in self.call_starts:
            return self._calls(marker)
        if marker == self.context.format.label:
            return self._label(marker)
        if self.channel is self.reasoning and (marker in words.reasoning_closers or marker == words.answer_opener):
            return self._close_reasoning(marker)
        if self.channel is self.content and marker in words.reasoning_openers:
            return self._open_reasoning(marker)
        return self._stray(marker)

    def draft(self) -> Reading[bool]:
        """Calls inside reasoning, code or a quotation count only if nothing else follows them and the turn stops.

        A backtick that is never matched opens no code.
        """
        tape, events = self.tape, list[Event]()
        start = end = tape.offset
        may_be_plain_text = self.channel is self.content and self.around.deep_in_a_span()
        try:
            while (yield from self.tentative_run(events)):
                end = tape.offset
                yield from tape.run()
            stands = yield from self._stops_here()
            if may_be_plain_text and events and not stands:
                tape.rewind(end)
                stands = yield from self.around.span_stays_open()
        except Broken:
            stands = False
        text = tape.since(start)
        if closer := markers(*self.words.reasoning_closers).whole.search(text):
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
            self.around.mentions_markup = True
        return bool(text)

    def tentative_run(self, events: list[Event]) -> Reading[bool]:
        if not (yield from self.tape.next(markers(*self.call_starts))):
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
        if (yield from tape.next(markers(begun.rstrip()))):
            return
        tape.prepend(begun)
        marker = yield from tape.next(markers(*self.watched))
        if not (marker and (yield from self.structure(marker))):
            tape.take(begun)

    def _label(self, marker: str) -> Reading[bool]:
        if self.channel is not self.content or self.content.started:
            return False
        yield from self.tape.accept(markers(marker))
        self._pass_structure()
        return True

    def _open_reasoning(self, marker: str) -> Reading[bool]:
        around = self.around
        late = self.content.started and (yield from around.words_follow(marker))
        if late or around.in_sentence() or around.after_an_ideograph() or around.in_code():
            around.mentions_markup = True
            return False
        self.tape.take(marker)
        self.enter(self.reasoning)
        return True

    def _close_reasoning(self, marker: str) -> Reading[bool]:
        openers, closers = markers(*self.words.reasoning_openers), markers(*self.words.reasoning_closers)
        if (yield from self.around.is_quoted(marker, openers, closers)):
            return False
        self.reasoning_end = self.tape.offset
        self.tape.take(marker)
        self.enter(self.content)
        return True

    def _stray(self, marker: str) -> Reading[bool]:
        """A marker that opens or closes nothing here is dropped, unless it is being talked about."""
        frames_the_answer = marker in self.words.answer_frames
        expected = frames_the_answer or marker in self.words.turn_ends.texts
        if self.around.mentions_markup and not expected:
            return False
        if (yield from self.around.is_mention(marker, frames_the_answer)):
            return False
        if marker in self.words.reasoning_openers and self.around.in_sentence():
            return False
        self.tape.take(marker)
        self._pass_structure()
        if frames_the_answer:
            self.around = self._new_span()
        if not expected:
            self.emit(Note("stray_marker"))
        return True

    def _calls(self, marker: str) -> Reading[bool]:
        around, bare = self.around, marker in self.words.bare_starts
        if bare and around.in_data():
            return False
        self.in_call = True
        if self.channel is self.reasoning or around.in_code() or around.closing_quote():
            found = self.tape.offset >= self._drafts_until and (yield from self.draft())
        elif found := (yield from CallRun(self.context, self.report, (yield from self._doubt(marker))).read()):
            self._pass_structure()
            around.mentions_markup = False
        self.in_call = False
        around.mentions_markup |= not (found or bare or marker in self.words.plain_starts)
        return found

    def _doubt(self, marker: str) -> Reading[Doubt]:
        if marker in self.words.bare_starts or self.around.in_sentence():
            return Doubt.IN_SENTENCE
        if marker in self.words.plain_starts or (yield from self.around.words_follow(marker)):
            return Doubt.WORDS_FOLLOW
        return Doubt.NONE

    def _could_be_bare_call(self) -> Reading[bool]:
        """Brackets are common in prose, so the first word inside gets a quick look before a call is tried."""
        word = (yield from self.tape.look(_FIRST_WORD_IN_BRACKETS, 256))[1].rstrip(":")
        return word in self.words.envelope_keys or self.toolbox.identify(word) in self.toolbox.shapes

    def _is_cut_short(self, marker: str, watched: Markers) -> bool:
        """Whether the limit fell inside a longer marker, of which this whole tag is the beginning."""
        tape = self.tape
        if tape.finish != "length" or marker in self.call_starts:
            return False
        return tape.text[tape.pos : tape.pos + _LONGEST_MARKER] in watched.beginnings

    def _stops_here(self) -> Reading[bool]:
        while (yield from self.tape.accept(self.words.turn_ends)):
            yield from self.tape.run()
        return (yield from self.tape.at_clean_stop())

    def _adopt(self, events: list[Event], start: int) -> None:
        """A draft has turned out to be the turn's real calls."""
        if self.channel is self.reasoning:
            self.reasoning_end = start
            self.emit(Note("unclosed_reasoning"))
        for event in events:
            self.emit(event)
        self.enter(self.content)

    def _new_span(self) -> Surroundings:
        return Surroundings(self.tape, has_bare_calls=bool(self.words.bare_starts))

    def _pass_structure(self) -> None:
        self.channel.pass_marker()
        self.around.skip_structure()
