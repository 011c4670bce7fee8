"""The tape, which shows readers the text of a turn as one string, and the context that those readers share.

A reader is a generator that yields when it needs text that has not come. No method here answers before the text settles
the answer, which is why a result never depends on where chunks were cut.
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
"""A reader that returns a `T`. Call it with `yield from`."""
Sink = Callable[[str], object]
"""Takes text, piece by piece."""

SPACE = re.compile(r"\s*")
REREAD_ALLOWANCE = 4096
"""How many characters a turn may read again, on top of twice its length."""
_NO_LIMIT = 1 << 40


class Mismatch(Exception):
    """The text is not what the reader set out to read. Whoever catches this rewinds, or reports damage."""


def discard(unwanted: object) -> None:
    pass


class Tape:
    """The output so far, and a reading position in it. An offset counts characters from the start of the output."""

    def __init__(self, text: str = "", finish: str | None = None) -> None:
        self.past: list[str] = []
        """The pieces that come before `text`. They are kept for rewinding."""
        self.base = 0
        """The length of `past`, and so the offset of `text`."""
        self.text, self.pos = text, 0
        """The text that is being read, and the position in it."""
        self.finish = finish
        """`stop` or `length` once the turn has ended. No more text comes after that."""
        self.hit_end = False
        """Whether a reader wanted more text than the turn holds."""
        self.wakes: Callable[[str], object] = len
        self.sink: Sink = discard
        """While a reader waits, `wakes` says whether a chunk needs it. Any other chunk goes straight to `sink`."""
        self.marker_tokens: Collection[str] = ()
        """The markers, and parts of markers, that the vocabulary has as single tokens."""
        self.marker_token_offsets: set[int] = set()
        """Where such a token really came, as opposed to the same text in ordinary tokens."""
        self._reread = 0
        """How many characters have been read again."""
        self._furthest = 0
        self._gathered = 0
        """The offset at which the latest `gather` ended."""

    @property
    def offset(self) -> int:
        return self.base + self.pos

    @property
    def cut_off(self) -> bool:
        """Whether a reader wanted more text, and the token limit is why there is none."""
        return self.hit_end and self.finish == "length"

    def prepend(self, text: str) -> None:
        """Put the end of the prompt before the output, so that it is read first. Its offsets are negative."""
        assert self.offset == 0
        self.text, self.base = text + self.text, -len(text)

    def since(self, offset: int) -> str:
        """The text from `offset` up to the reading position."""
        if offset >= self.base:
            return self.text[offset - self.base : self.pos]
        if offset < self.base // 2:
            # When most of the past is wanted, one join costs less than a loop over its pieces.
            return "".join(self.past)[offset - self.base :] + self.text[: self.pos]
        pieces, start = [self.text[: self.pos]], self.base
        for piece in reversed(self.past):
            if start <= offset:
                break
            start -= len(piece)
            pieces.append(piece if start >= offset else piece[offset - start :])
        return "".join(reversed(pieces))

    def behind(self, count: int) -> str:
        """The last `count` characters before the reading position."""
        return self.since(max(self.offset - count, 0))

    def rewind(self, offset: int) -> None:
        """Go back to `offset`. The distance must be bounded; for any other, use `reread`."""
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
        """Go back any distance and return True, unless that would make the turn's work more than linear."""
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
        """Get ready for the next chunk, for which the caller must then yield. Returns False if the turn has ended."""
        if self.finish:
            self.hit_end = True
            return False
        if self.pos:
            self.past.append(self.text[: self.pos])
            self.base += self.pos
            self.text, self.pos = self.text[self.pos :], 0
        # While text is left unread, such as the start of a marker, any chunk wakes the reader.
        self.wakes = len if self.text else wakes
        self.sink = sink
        return True

    def peek(self, ahead: int = 0) -> Reading[str]:
        """The next character, or the one `ahead` places later. Past the end of the turn, it is the empty string."""
        while self.pos + ahead >= len(self.text) and self.wait():
            yield
        return self.text[self.pos + ahead : self.pos + ahead + 1]

    def look(self, pattern: re.Pattern[str], limit: int) -> Reading[re.Match[str]]:
        """Match a pattern against up to `limit` characters, without consuming them. It must also match no text."""
        while True:
            match = pattern.match(self.text, self.pos, self.pos + limit)
            assert match, "a run may be empty"
            if match.end() < len(self.text) or match.end() == self.pos + limit or not self.wait():
                return match
            yield

    def at_clean_stop(self) -> Reading[bool]:
        """Whether the model itself ended the turn here."""
        return not (yield from self.peek()) and self.finish == "stop"

    def at_end_or(self, wanted: MarkerSet) -> Reading[bool]:
        return bool((yield from self.next(wanted))) or not (yield from self.peek())

    def take_while(self, characters: re.Pattern[str] = SPACE, limit: int = _NO_LIMIT) -> Reading[str]:
        """Consume and return up to `limit` characters of one class, such as `[a-z]*`."""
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
        """The marker that comes next, or the empty string if none of `wanted` does."""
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
        """Like `next`, but the marker is consumed."""
        return self.next(wanted, True)

    def until(self, wanted: MarkerSet, sink: Sink = discard) -> Reading[str]:
        """Send text to `sink` up to the next marker, which is returned and not consumed, or else to the end."""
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
        """Wait for the next marker, and return the text through it without consuming any.

        Reading that text in one go costs less than reading it chunk by chunk.
        """
        start, hit_end = self.offset, self.hit_end
        if start < self._gathered:
            # Several calls can share one marker, and gathering again for each would not be linear.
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
    """Run a reader over a tape that is already finished, and return its result."""
    try:
        next(reading)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("the tape is not finished")


@dataclass(frozen=True)
class ReaderContext:
    """What every reader of one turn shares."""

    tape: Tape
    format: Format
    markers: FormatMarkers
    tools: ToolNames
    emit: EventSink
    is_live: IsLive
    reads_bare_json: bool = True
    """Whether an answer that is only a call's JSON counts as that call. It does not if the client asked for JSON."""
