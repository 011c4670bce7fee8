"""Reading a turn: text flows to reasoning or content until a marker comes, and each marker is structure or text."""

import re
from functools import cached_property

from parsers.declaration import Format
from parsers.events import Call, Content, Damaged, Event, Note, Reasoning
from parsers.lexicon import lexicon
from parsers.markers import Markers, markers
from parsers.reading.channel import Channel
from parsers.reading.draft import Emit, IsLive, never_live
from parsers.reading.run import CallRun, Doubt
from parsers.reading.surroundings import Surroundings
from parsers.reading.tape import Broken, Reading, Tape
from parsers.toolbox import Toolbox

_BEFORE_THE_FIRST_WORD = re.compile(r"""[\[{\s"']*""")
_ROLE_HEADER = re.compile(r"(?:^|(?:[|｜]>|\])(?:assistant|model|ai)?)\s*$")
_ANY_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_LONGEST_MARKER = 128


class TurnReader:
    def __init__(self, tape: Tape, format: Format, toolbox: Toolbox, emit: Emit, is_live: IsLive) -> None:
        self.tape, self.format, self.toolbox, self.emit, self.is_live = tape, format, toolbox, emit, is_live
        self.words = words = lexicon(format)
        self.content, self.reasoning = Channel(Content, emit), Channel(Reasoning, emit)
        self.channel, self.around = self.content, Surroundings(tape)
        self.reasoning_end: int | None = None
        self.in_call = False
        self.reads_calls = bool(toolbox.shapes) or not toolbox.known
        self.call_starts = words.call_starts.texts if self.reads_calls else frozenset()
        if not toolbox.known:
            self.call_starts -= words.bare_starts
        self.watched = words.other_markup | self.call_starts | (words.call_markup if self.reads_calls else set())
        self._drafts_until = 0
        """Reasoning is known to close here, so no call before it can be real."""

    def read(self, prompt: str) -> Reading[None]:
        """The end of the prompt says where the turn begins."""
        if self._leaves_reasoning_open(prompt):
            self.enter(self.reasoning)
        elif prompt.rstrip().endswith(tuple(self.words.reasoning_closers)):
            self.enter(self.content)
        return self.read_on()

    def read_on(self) -> Reading[None]:
        tape, watched = self.tape, markers(*self.watched)
        while marker := (yield from tape.until(watched, self.channel.write)):
            if self.channel is self.reasoning and tape.spelled(marker):
                self.channel.write(tape.take(marker))
            elif self._is_cut_short(marker, watched):
                yield from tape.until(markers())
                self.channel.pass_marker()
            elif not (yield from self.structure(marker)):
                self.channel.write(tape.take(marker))
        self.content.flush()

    def enter(self, channel: Channel, trim: bool = True) -> None:
        self.content.pass_marker(trim)
        self.channel, self.around = channel, Surroundings(self.tape)
        if channel is self.reasoning or self.format.messages:
            channel.reopen(trim or channel is self.reasoning)

    def structure(self, marker: str) -> Reading[bool]:
        """Consume the structure that `marker` starts. False, with nothing consumed, if it is only text."""
        words, around = self.words, self.around
        if marker in self.call_starts:
            return (yield from self._calls(marker))
        if self.channel is self.reasoning and (marker in words.reasoning_closers or marker == words.answer_opener):
            if (yield from around.is_quoted(marker)):
                return False
            self.reasoning_end = self.tape.offset
            self.tape.take(marker)
            self.enter(self.content)
        elif self.channel is self.content and marker in words.reasoning_openers:
            late = self.content.started and (yield from around.words_follow(marker))
            if late or around.in_sentence() or around.in_code():
                around.mentions_markup = True
                return False
            self.tape.take(marker)
            self.enter(self.reasoning)
        else:
            return (yield from self._stray(marker))
        return True

    def draft(self) -> Reading[bool]:
        """Calls inside reasoning or code count only if nothing else follows them and the turn stops."""
        tape, events = self.tape, list[Event]()
        start = end = tape.offset
        try:
            while (yield from self.tentative_run(events)):
                end = tape.offset
                yield from tape.run()
            yield from tape.accept(self.words.turn_ends)
            yield from tape.run()
            stands = not (yield from tape.peek()) and tape.finish == "stop"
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
            if self.channel is self.reasoning:
                self.reasoning_end = start
                self.emit(Note("unclosed_reasoning"))
            for event in events:
                self.emit(event)
            self.enter(self.content)
            return True
        tape.reread(end)
        if text := tape.since(start):
            self.channel.write(text)
            self.around.mentions_markup = True
        return bool(text)

    def tentative_run(self, events: list[Event]) -> Reading[bool]:
        if not (yield from self.tape.next(markers(*self.call_starts))):
            return False
        return (yield from self.run(Doubt.DRAFT, events.append).read())

    def run(self, doubt: Doubt, emit: Emit | None = None) -> CallRun:
        is_live = never_live if doubt is Doubt.DRAFT else self.is_live
        return CallRun(self.tape, self.format, self.toolbox, emit or self._report, is_live, doubt)

    def _report(self, event: Event) -> None:
        if isinstance(event, Damaged):
            event.text = self.content.take_space() + event.text
        self.emit(event)

    def _leaves_reasoning_open(self, prompt: str) -> bool:
        for opener in self.words.reasoning_openers:
            before, found, thought = prompt.rpartition(opener)
            # Thought that has begun already counts only at the very start of the last turn.
            begun = _ROLE_HEADER.search(before[-32:]) and not _ANY_MARKER.search(thought)
            closed = any(closer in thought for closer in self.words.reasoning_closers)
            if found and (not thought.strip() or (begun and not closed)):
                return True
        return False

    def _is_cut_short(self, marker: str, watched: Markers) -> bool:
        """Whether the limit fell inside a longer marker, of which this whole tag is the beginning."""
        tape = self.tape
        if tape.finish != "length" or marker in self.words.bare_starts or marker in self.call_starts:
            return False
        return tape.text[tape.pos : tape.pos + _LONGEST_MARKER] in watched.beginnings

    def _stray(self, marker: str) -> Reading[bool]:
        """A marker that opens or closes nothing here is dropped, unless it is being talked about."""
        answer = self.format.answer
        frames_the_answer = answer is not None and marker in (answer.opener, answer.closer)
        expected = frames_the_answer or marker in self.format.ends
        if (self.around.mentions_markup and not expected) or (
            not frames_the_answer and (yield from self.around.is_mention(marker))
        ):
            return False
        self.tape.take(marker)
        self.channel.pass_marker()
        self.around.skip_structure()
        if not expected:
            self.emit(Note("stray_marker"))
        return True

    def _calls(self, marker: str) -> Reading[bool]:
        around, bare = self.around, marker in self.words.bare_starts
        if bare and (not (yield from self._could_be_bare_call()) or around.in_data()):
            return False
        self.in_call = True
        if self.channel is self.reasoning or around.in_code():
            found = self.tape.offset >= self._drafts_until and (yield from self.draft())
        else:
            doubt = Doubt.WORDS_FOLLOW if (yield from around.words_follow(marker)) else Doubt.NONE
            if found := (yield from self.run(Doubt.IN_SENTENCE if bare or around.in_sentence() else doubt).read()):
                self.content.pass_marker()
                around.skip_structure()
                around.mentions_markup = False
        self.in_call = False
        around.mentions_markup |= not (found or bare)
        return found

    def _could_be_bare_call(self) -> Reading[bool]:
        """Brackets are common in prose, so the first word inside gets a quick look before a call is tried."""
        start = self.tape.offset
        yield from self.tape.run(_BEFORE_THE_FIRST_WORD, 64)
        word = yield from self.tape.next(self._first_words)
        self.tape.rewind(start)
        return bool(word)

    @cached_property
    def _first_words(self) -> Markers:
        return markers("functions.", *self.words.envelope_keys, *(name[:32] for name in self.toolbox.shapes))
