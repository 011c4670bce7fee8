"""Reading a turn: text flows to reasoning or content until a marker comes, and each marker is structure or text."""

import re
from functools import cached_property

from parsers.channel import Channel
from parsers.declaration import Format
from parsers.draft import Emit, IsLive, never_live
from parsers.events import Call, Content, Event, Note, Reasoning
from parsers.lexicon import lexicon
from parsers.run import CallRun, Doubt
from parsers.tape import Broken, Markers, Reading, Tape, markers
from parsers.toolbox import Toolbox

_BEFORE_THE_FIRST_WORD = re.compile(r"""[\[{\s"']*""")


class TurnReader:
    def __init__(self, tape: Tape, format: Format, toolbox: Toolbox, emit: Emit, is_live: IsLive) -> None:
        self.tape, self.format, self.toolbox, self.emit, self.is_live = tape, format, toolbox, emit, is_live
        self.words = words = lexicon(format)
        self.content, self.reasoning = Channel(Content, emit, tape), Channel(Reasoning, emit, tape)
        self.channel = self.content
        self.reasoning_end: int | None = None
        self.in_call = False
        self.reads_calls = bool(toolbox.shapes) or not toolbox.known
        self.call_starts = words.call_starts.texts if self.reads_calls else frozenset()
        if not toolbox.known:
            self.call_starts -= words.bare_starts
        self.watched = words.other_markup | self.call_starts | (words.call_markup if self.reads_calls else set())

    def read(self, prompt: str) -> Reading[None]:
        yield from self.start(prompt)
        in_content, in_reasoning = markers(*self.watched), markers(*self.watched - self.words.bare_starts)
        while marker := (
            yield from self.tape.until(in_content if self.channel is self.content else in_reasoning, self.channel.write)
        ):
            spelled_in_reasoning = self.channel is self.reasoning and self.tape.spelled(marker)
            if spelled_in_reasoning or not (yield from self.structure(marker)):
                self.channel.write(self.tape.take(marker))
        self.content.flush()

    def start(self, prompt: str) -> Reading[None]:
        """The end of the prompt says where the turn begins."""
        ending = prompt.rstrip()
        if ending.endswith(tuple(self.words.reasoning_openers)):
            self.enter(self.reasoning)
        elif ending.endswith(tuple(self.words.reasoning_closers)):
            self.enter(self.content)
        yield from ()

    def enter(self, channel: Channel, trim: bool = True) -> None:
        self.content.pass_marker(trim)
        self.channel = channel
        if channel is self.reasoning or self.format.messages:
            channel.reopen(trim or channel is self.reasoning)

    def structure(self, marker: str) -> Reading[bool]:
        """Consume the structure that `marker` starts. False, with nothing consumed, if it is only text."""
        words, channel = self.words, self.channel
        if marker in self.call_starts:
            return (yield from self.calls(marker))
        if channel is self.reasoning and (marker in words.reasoning_closers or marker == words.answer_opener):
            if (yield from channel.in_quotes(marker)):
                return False
            self.reasoning_end = self.tape.offset
            self.tape.take(marker)
            self.enter(self.content)
        elif channel is self.content and marker in words.reasoning_openers:
            if (
                channel.in_sentence()
                or channel.in_code()
                or (channel.started and (yield from channel.sentence_goes_on(marker)))
            ):
                channel.mentions_markup = True
                return False
            self.tape.take(marker)
            self.enter(self.reasoning)
        else:
            return (yield from self.stray(marker))
        return True

    def stray(self, marker: str) -> Reading[bool]:
        """A marker that opens or closes nothing here is dropped, unless it is being talked about."""
        channel, answer = self.channel, self.format.answer
        expected = marker in self.format.ends or (answer and marker in (answer.opener, answer.closer))
        if channel.in_sentence() and (yield from channel.sentence_goes_on(marker)):
            return False
        goes_on = channel.in_code() and (yield from channel.is_followed(marker))
        if (goes_on and marker in self.format.ends) or (not expected and (goes_on or channel.mentions_markup)):
            return False
        self.tape.take(marker)
        channel.pass_marker()
        if not expected:
            self.emit(Note("stray_marker"))
        return True

    def calls(self, marker: str) -> Reading[bool]:
        channel, bare = self.channel, marker in self.words.bare_starts
        if bare and not (yield from self.could_be_bare_call()):
            return False
        tentative = channel.in_code() or channel is self.reasoning
        if bare and tentative:
            return False
        self.in_call = True
        if tentative:
            found = yield from self.draft(marker)
        else:
            doubt = Doubt.WORDS_FOLLOW if (yield from channel.sentence_goes_on(marker)) else Doubt.NONE
            found = yield from self.run(Doubt.IN_SENTENCE if bare or channel.in_sentence() else doubt).read()
            if found:
                channel.pass_marker()
                channel.mentions_markup = False
        self.in_call = False
        channel.mentions_markup |= not (found or bare)
        return found

    def could_be_bare_call(self) -> Reading[bool]:
        """Brackets are common in prose, so the first word inside gets a quick look before a call is tried."""
        start = self.tape.offset
        yield from self.tape.run(_BEFORE_THE_FIRST_WORD, 64)
        word = yield from self.tape.next(self.first_words)
        self.tape.rewind(start)
        return bool(word)

    @cached_property
    def first_words(self) -> Markers:
        return markers(*self.words.envelope_keys, *(name[:32] for name in self.toolbox.shapes))

    def draft(self, marker: str) -> Reading[bool]:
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
        if self.swallowed_the_closer(tape.since(start)):
            stands, end = False, start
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
            self.channel.mentions_markup = True
        return bool(text)

    def tentative_run(self, events: list[Event]) -> Reading[bool]:
        if not (yield from self.tape.next(markers(*self.call_starts - self.words.bare_starts))):
            return False
        return (yield from self.run(Doubt.DRAFT, events.append).read())

    def run(self, doubt: Doubt, emit: Emit | None = None) -> CallRun:
        is_live = never_live if doubt is Doubt.DRAFT else self.is_live
        return CallRun(self.tape, self.format, self.toolbox, emit or self.emit, is_live, doubt)

    def swallowed_the_closer(self, text: str) -> bool:
        """Whether an unfinished draft ran on through the end of reasoning and into the real call."""
        closers = self.words.reasoning_closers | ({self.format.messages.end} if self.format.messages else set())
        return any(self.words.call_starts.whole.search(text.partition(closer)[2]) for closer in closers)
