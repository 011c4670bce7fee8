"""The text of a turn, as readers see it: one endless string.

A reader is a generator that yields when it needs text that has not come. No method here answers before the text
settles the answer, which is why a result never depends on where chunks were cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import TypeVar

from parsers.declaration import Format
from parsers.events import EventSink, IsLive
from parsers.format_markers import FormatMarkers
from parsers.markers import MarkerSet, marker_set
from parsers.tool_names import ToolNames

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
REREAD_ALLOWANCE = 4096
_NO_LIMIT = 1 << 40


class Mismatch(Exception):
    """The text is not what the reader set out to read."""


def discard(unwanted: object) -> None:
    pass


class Tape:
    def __init__(self, text: str = "", finish: str | None = None) -> None:
        self.past: list[str] = []
        self.base = 0
        """The length of `past`, and so the offset of `text`."""
        self.text, self.pos = text, 0
        self.finish = finish
        self.hit_end = False
        """A reader wanted more than the turn holds."""
        self.wakes: Callable[[str], object] = len
        self.sink: Sink = discard
        """A chunk for which `wakes` is false goes straight here, and the reader sleeps on."""
        self.marker_tokens: Collection[str] = ()
        """The parts of markers that the vocabulary has as single tokens."""
        self.marker_token_offsets: set[int] = set()
        self._reread = self._furthest = self._gathered = 0

    @property
    def offset(self) -> int:
        return self.base + self.pos

    @property
    def cut_off(self) -> bool:
        """A reader wanted more, and the token limit is why there is none."""
        return self.hit_end and self.finish == "length"

    def prepend(self, text: str) -> None:
        """Read the end of the prompt first. Its offsets are negative."""
        assert self.offset == 0
        self.text, self.base = text + self.text, -len(text)

    def since(self, offset: int) -> str:
        if offset >= self.base:
            return self.text[offset - self.base : self.pos]
        if offset < self.base // 2:
            # For most of the past, one join costs less than a step for each piece.
            return "".join(self.past)[offset - self.base :] + self.text[: self.pos]
        pieces, start = [self.text[: self.pos]], self.base
        for piece in reversed(self.past):
            if start <= offset:
                break
            start -= len(piece)
            pieces.append(piece if start >= offset else piece[offset - start :])
        return "".join(reversed(pieces))

    def behind(self, count: int) -> str:
        return self.since(max(self.offset - count, 0))

    def rewind(self, offset: int) -> None:
        """Go back over something of bounded length."""
        if offset < self.base:
            past, base, first = self.past, self.base, len(self.past)
            while offset < base:
                first -= 1
                base -= len(past[first])
            # Taking back no more than is needed keeps many short rewinds from building one long piece.
            kept, past[first] = past[first][: offset - base], past[first][offset - base :]
            self.text, self.base = "".join([*past[first:], self.text]), offset
            past[first:] = [kept] if kept else []
        self.pos = offset - self.base

    def reread(self, offset: int) -> bool:
        """Go back any distance, unless that would make the turn's work more than linear."""
        self._furthest = max(self._furthest, self.offset)
        cost = self._reread + self.offset - offset
        if cost > 2 * self._furthest + REREAD_ALLOWANCE:
            return False
        self._reread = cost
        self.rewind(offset)
        return True

    def is_spelled_out(self, marker: str) -> bool:
        """Whether the marker that comes next arrived in ordinary tokens, though it has a token of its own."""
        offsets = (self.offset + marker.index(token) for token in self.marker_tokens if token in marker)
        # A negative offset is in the prompt, whose markers the template wrote.
        return any(offset >= 0 and offset not in self.marker_token_offsets for offset in offsets)

    def wait(self, wakes: Callable[[str], object] = len, sink: Sink = discard) -> bool:
        """Get ready for the next chunk, which the caller then yields for. False if there is none."""
        if self.finish:
            self.hit_end = True
            return False
        if self.pos:
            self.past.append(self.text[: self.pos])
            self.base += self.pos
            self.text, self.pos = self.text[self.pos :], 0
        self.wakes, self.sink = len if self.text else wakes, sink
        return True

    def peek(self, ahead: int = 0) -> Reading[str]:
        """The next character or the one `ahead` of it, or nothing past the end of the turn."""
        while self.pos + ahead >= len(self.text) and self.wait():
            yield
        return self.text[self.pos + ahead : self.pos + ahead + 1]

    def look(self, pattern: re.Pattern[str], limit: int) -> Reading[re.Match[str]]:
        """Match runs of characters, each of which may be empty, without consuming them."""
        while True:
            match = pattern.match(self.text, self.pos, self.pos + limit)
            assert match, "a run may be empty"
            if match.end() < len(self.text) or match.end() == self.pos + limit or not self.wait():
                return match
            yield

    def at_clean_stop(self) -> Reading[bool]:
        return not (yield from self.peek()) and self.finish == "stop"

    def at_end_or(self, wanted: MarkerSet) -> Reading[bool]:
        return bool((yield from self.next(wanted))) or not (yield from self.peek())

    def take_while(self, characters: re.Pattern[str] = SPACE, limit: int = _NO_LIMIT) -> Reading[str]:
        """Consume a run of one class of characters."""
        start = self.base + self.pos
        while True:
            match = characters.match(self.text, self.pos, start + limit - self.base)
            assert match, "a run may be empty"
            self.pos = end = match.end()
            if end < len(self.text) or self.base + end == start + limit or not self.wait():
                return match[0] if start == self.base + match.start() else self.since(start)
            yield

    skip_space = take_while
    """Called with no arguments. It is an alias, so that it costs no further call."""

    def next(self, wanted: MarkerSet, consume: bool = False) -> Reading[str]:
        """The marker that comes next, if one does."""
        while True:
            match = wanted.whole_or_begun.match(self.text, self.pos)
            marker = match[0] if match else ""
            if self.pos + len(marker) < len(self.text) or (marker and marker not in wanted.beginnings):
                break
            if not self.wait():
                match = wanted.whole.match(self.text, self.pos)
                marker = match[0] if match else ""
                break
            yield
        if consume:
            self.pos += len(marker)
        return marker

    def accept(self, wanted: MarkerSet) -> Reading[str]:
        return self.next(wanted, True)

    def until(self, wanted: MarkerSet, sink: Sink = discard) -> Reading[str]:
        """Pour text into `sink` up to the next marker, which is returned and not consumed, or to the end."""
        while True:
            match = (wanted.whole if self.finish else wanted.whole_or_begun).search(self.text, self.pos)
            end = match.start() if match else len(self.text)
            if end > self.pos:
                sink(self.text[self.pos : end])
                self.pos = end
            if match and (self.finish or match.end() < len(self.text) or match[0] not in wanted.beginnings):
                return match[0]
            if not self.wait(wanted.whole_or_begun.search, sink):
                return ""
            yield

    def gather(self, wanted: MarkerSet) -> Reading[str]:
        """The text up to and including the next marker, not consumed. Reading it at once costs less than by pieces."""
        start, hit_end = self.offset, self.hit_end
        if start < self._gathered:
            # Several calls can share one marker, and to gather for each would not be linear.
            return ""
        self.take((yield from self.until(wanted)))
        self._gathered, self.hit_end = self.offset, hit_end
        self.rewind(start)
        return self.text[self.pos : self._gathered - self.base]

    def skip_rest(self) -> Reading[str]:
        return self.until(marker_set())

    def take(self, marker: str) -> str:
        """Consume the marker that `next` or `until` just returned."""
        self.pos += len(marker)
        return marker


def read_finished(reading: Reading[T]) -> T:
    """Run a reader over a tape that is already finished."""
    try:
        next(reading)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("the tape is not finished")


@dataclass(frozen=True)
class ReaderContext:
    tape: Tape
    format: Format
    markers: FormatMarkers
    tools: ToolNames
    emit: EventSink
    is_live: IsLive
    reads_bare_json: bool = True
    """An answer that is only a call's JSON is that call. Not so if the client asked for JSON."""
