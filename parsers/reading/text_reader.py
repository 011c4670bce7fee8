"""Reading the markers that send text to reasoning or to the answer, and those that have no place where they are."""

from collections.abc import Collection

from parsers.events import Content, Note, Reasoning
from parsers.markers import marker_set
from parsers.reading.mentions import Mentions
from parsers.reading.tape import ReaderContext, Reading
from parsers.reading.text_destination import TextDestination


class TextReader:
    """The part of a turn's reader that knows nothing of calls. `TurnReader` adds those."""

    def __init__(self, context: ReaderContext, more_markers: Collection[str]) -> None:
        self.context, self.tape, self.emit, self.markers = context, context.tape, context.emit, context.markers
        self.content, self.reasoning = TextDestination(Content, self.emit), TextDestination(Reasoning, self.emit)
        self.destination = self.content
        """Where text goes now."""
        self.reasoning_end: int | None = None
        self.watched = marker_set(*sorted({*self.markers.other_markup, context.format.label, *more_markers}))
        """The markers that interrupt running text."""
        self.mentions = Mentions(context, self.watched)

    def read_structure(self, marker: str) -> Reading[bool]:
        """Consume the structure that `marker` starts. Returns False, with nothing consumed, if it is only text."""
        markers = self.markers
        if marker == self.context.format.label:
            return self._drop_label(marker)
        if self.destination is self.reasoning and (
            marker in markers.reasoning_closers or marker == markers.answer_opener
        ):
            return self._close_reasoning(marker)
        if self.destination is self.content and marker in markers.reasoning_openers:
            return self._open_reasoning(marker)
        return self._drop_stray_marker(marker)

    def enter(self, destination: TextDestination, trim: bool = True) -> None:
        """Send the text that follows to `destination`."""
        self.content.pass_marker(trim)
        self.destination, self.mentions = destination, Mentions(self.context, self.watched)
        if destination is self.reasoning or self.context.format.messages:
            destination.reopen(trim or destination is self.reasoning)

    def _drop_label(self, marker: str) -> Reading[bool]:
        if self.destination is not self.content or self.content.started:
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

    def _drop_stray_marker(self, marker: str) -> Reading[bool]:
        """Drop a marker that opens or closes nothing here, unless it is only mentioned."""
        is_expected = marker in self.markers.boundaries.texts
        if (yield from self.mentions.is_mentioned(marker, is_expected)):
            self.mentions.has_mention |= marker in self.markers.call_openers
            return False
        self.tape.take(marker)
        self.pass_structure()
        if not is_expected:
            self.emit(Note("stray_marker"))
        return True

    def pass_structure(self, was_a_call: bool = False) -> None:
        """Note that structure was just consumed. The Markdown after it starts afresh."""
        self.destination.pass_marker()
        self.mentions = Mentions(self.context, self.watched, was_a_call)
