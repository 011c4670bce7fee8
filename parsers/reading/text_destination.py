"""Where text goes. Whitespace that only frames a marker is dropped; all other text is kept as written."""

from collections.abc import Callable

from parsers.events import Event, EventSink


class TextDestination:
    """Turns text into the events of one kind, content or reasoning. It holds back trailing whitespace."""

    def __init__(self, kind: Callable[[str], Event], emit: EventSink) -> None:
        self.kind, self._emit = kind, emit
        self.started = False
        """Whether any text has gone out."""
        self.is_flowing = False
        """Whether text has gone out since the last marker. More text then needs only the held whitespace before it."""
        self.space: list[str] = []
        """The whitespace that is held until more text shows that it frames no marker."""
        self._before_marker: str | None = None
        """The whitespace before the markers that were just passed, if no text has come since."""
        self._trims = False

    def write(self, text: str) -> None:
        if body := text.rstrip():
            held = "".join(self.space) + body
            self._emit(self.kind(held if self.is_flowing else self._first_text_after_marker(held)))
            self.space, self.is_flowing = [], True
        if len(body) < len(text):
            self.space.append(text[len(body) :])

    def pass_marker(self, trim: bool = True) -> None:
        """Note that a marker was just read. With `trim`, whitespace before the very first text is dropped."""
        if self._before_marker is None:
            self._before_marker = "".join(self.space)
        self.space, self.is_flowing, self._trims = [], False, trim

    def reopen(self, trim: bool = True) -> None:
        """Begin a new span of this kind of text, set apart from the last one by whitespace."""
        self.pass_marker(trim)
        self._before_marker = self._before_marker or "\n"

    def take_space(self) -> str:
        """Hand over the held whitespace, for markup that has turned out to be text."""
        space, self.space = "".join(self.space), []
        return space if self.started else ""

    def flush(self) -> None:
        """Send the held whitespace at the end of the turn, unless it frames a marker."""
        if self.space and self._before_marker is None:
            self._emit(self.kind("".join(self.space)))

    def _first_text_after_marker(self, text: str) -> str:
        if self.started:
            text = (self._before_marker or "") + text
        elif self._trims:
            # The first line keeps its indentation.
            space = text[: -len(text.lstrip())]
            text = text[space.rfind("\n") + 1 :] if "\n" in space else text.lstrip()
        self.started, self._before_marker = True, None
        return text
