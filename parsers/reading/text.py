"""Reading the markers that send text to reasoning or to the answer, and those that have no place where they are."""

from collections.abc import Collection

from parsers.events import Content, Note, Reasoning
from parsers.markers import marker_set
from parsers.reading.channel import Channel
from parsers.reading.context import Context
from parsers.reading.mentions import Mentions
from parsers.reading.tape import Reading


class TextReader:
    """The part of a turn's reader that knows nothing of calls."""

    def __init__(self, context: Context, more_markers: Collection[str]) -> None:
        self.context, self.tape, self.emit, self.words = context, context.tape, context.emit, context.words
        self.content, self.reasoning = Channel(Content, self.emit), Channel(Reasoning, self.emit)
        self.channel = self.content
        self.reasoning_end: int | None = None
        self.watched = marker_set(*sorted({*self.words.other_markup, context.format.label, *more_markers}))
        self.mentions = Mentions(context, self.watched)

    def structure(self, marker: str) -> Reading[bool]:
        """Consume the structure that `marker` starts. False, with nothing consumed, if it is only text."""
        words = self.words
        if marker == self.context.format.label:
            return self._label(marker)
        if self.channel is self.reasoning and (marker in words.reasoning_closers or marker == words.answer_opener):
            return self._close_reasoning(marker)
        if self.channel is self.content and marker in words.reasoning_openers:
            return self._open_reasoning(marker)
        return self._stray(marker)

    def enter(self, channel: Channel, trim: bool = True) -> None:
        self.content.pass_marker(trim)
        self.channel, self.mentions = channel, Mentions(self.context, self.watched)
        if channel is self.reasoning or self.context.format.messages:
            channel.reopen(trim or channel is self.reasoning)

    def _label(self, marker: str) -> Reading[bool]:
        if self.channel is not self.content or self.content.started:
            return False
        yield from self.tape.accept(marker_set(marker))
        self.pass_structure()
        return True

    def _open_reasoning(self, marker: str) -> Reading[bool]:
        if (yield from self.mentions.opener_is_mentioned(marker, self.content.started)):
            self.mentions.has_mention = True
            return False
        self.tape.take(marker)
        self.enter(self.reasoning)
        return True

    def _close_reasoning(self, marker: str) -> Reading[bool]:
        if (yield from self.mentions.closer_is_mentioned(marker)):
            return False
        self.reasoning_end = self.tape.offset
        self.tape.take(marker)
        self.enter(self.content)
        return True

    def _stray(self, marker: str) -> Reading[bool]:
        """A marker that opens or closes nothing here is dropped, unless it is being talked about."""
        is_expected = marker in self.words.frames
        if (yield from self.mentions.is_mentioned(marker, is_expected)):
            self.mentions.has_mention |= marker in self.words.call_openers
            return False
        self.tape.take(marker)
        self.pass_structure()
        if not is_expected:
            self.emit(Note("stray_marker"))
        return True

    def pass_structure(self, was_a_call: bool = False) -> None:
        self.channel.pass_marker()
        self.mentions = Mentions(self.context, self.watched, was_a_call)
