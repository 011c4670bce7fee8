"""An outline is a request's hint at the fixed text in its output. A cursor tracks where the output stands in it.

An outline is only drafted from, and constrains nothing.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from pydantic import ConfigDict, with_config

MAX_FREE_CHARACTERS = 64
"""A cursor remembers this many characters of free text."""
CHARACTERS_PER_LEVEL = 32
"""Each nested outline adds this much to the size, since every move looks through all the parts that may come next."""


@with_config(ConfigDict(extra="ignore"))  # A request's unknown keys would become attributes, and could hide a method.
@dataclass(frozen=True, eq=False)
class Outline:
    """An opener, then free text or any of the parts with the separator between them, then a closer.

    An outline with no closer ends where the outline around it goes on.
    """

    opener: str = ""
    parts: tuple["Outline", ...] = ()
    separator: str = ""
    closer: str = ""
    required: bool = False
    """Whether this part is expected before the outline around it closes."""

    def size(self) -> int:
        """The outline's characters, with a separator for each part and `CHARACTERS_PER_LEVEL` for each level."""
        own = CHARACTERS_PER_LEVEL + len(self.opener) + len(self.separator) * len(self.parts) + len(self.closer)
        return own + sum(part.size() for part in self.parts)


class OutlineFrame(NamedTuple):
    """An outline that is open, and those of its parts that have begun."""

    outline: Outline
    begun: frozenset[Outline] = frozenset()

    @property
    def missing(self) -> list[Outline]:
        return [part for part in self.outline.parts if part.required and part not in self.begun]


class OutlineMove(NamedTuple):
    """A move from the frame at `depth` into one of its parts or, if `part` is None, past its closer."""

    depth: int
    part: Outline | None


@dataclass(frozen=True)
class OutlinePosition:
    """A place in an outline: the frames that are open there, outermost first."""

    frames: tuple[OutlineFrame, ...]

    @property
    def in_value(self) -> bool:
        """Whether the outline expects free text here."""
        return not self.frames[-1].outline.parts

    @property
    def is_open_ended(self) -> bool:
        """Whether the outline says nothing of what comes next: in a value, and after a whole outermost part."""
        return self.in_value or (len(self.frames) == 1 and bool(self.frames[0].begun))

    @cached_property
    def moves(self) -> dict[str, OutlineMove]:
        """Each fixed text that may come next, and the move that it makes."""
        moves: dict[str, OutlineMove] = {}
        for depth, (outline, begun) in reversed(list(enumerate(self.frames))):
            for part in outline.parts:
                moves.setdefault((outline.separator if begun else "") + part.opener, OutlineMove(depth, part))
            if outline.closer:
                moves.setdefault(outline.closer, OutlineMove(depth, None))
                break
        moves.pop("", None)
        return moves

    @cached_property
    def _texts(self) -> list[str]:
        return sorted(self.moves)

    def starting_with(self, start: str) -> list[str]:
        """The fixed texts that may come next and begin with `start`."""
        first = bisect_left(self._texts, start)
        return self._texts[first : bisect_left(self._texts, start + chr(0x10FFFF), first)]

    def likeliest(self, start: str) -> str:
        """The fixed text to expect, of those that begin with `start`. If none stands out, what they have in common."""
        if not (texts := self.starting_with(start)):
            return start
        depth = max(self.moves[text].depth for text in texts)
        frame = self.frames[depth]
        by_part = {self.moves[text].part: text for text in texts if self.moves[text].depth == depth}
        # Prefer a missing required part, and then the closer if any part has begun.
        closing = [None] if frame.begun else []
        for part in (*frame.missing, *closing):
            if part in by_part:
                return by_part[part]
        unused = [text for part, text in by_part.items() if part and part not in frame.begun]
        return commonprefix(unused if depth and unused else texts)  # noqa: RUF071 (not paths)

    def after(self, text: str) -> "OutlinePosition":
        depth, part = self.moves[text]
        outer, (outline, begun) = self.frames[:depth], self.frames[depth]
        if part is None:
            return OutlinePosition(outer or (OutlineFrame(outline),))
        return OutlinePosition((*outer, OutlineFrame(outline, begun | {part}), OutlineFrame(part)))


class OutlineCursor:
    """Follows an output through an outline. Text that the outline does not foresee is free text, never an error."""

    def __init__(self, outline: Outline) -> None:
        root = Outline(parts=(outline,)) if outline.opener else outline  # The outermost frame is open from the start.
        self.position = OutlinePosition((OutlineFrame(root),))
        self.free = ""
        """The last characters of the free text since the last fixed text."""
        self.pending = ""
        """The text after `free`, which may yet turn out to be the start of a fixed text."""
        self._escaped = False

    def read(self, text: str) -> None:
        for character in text:
            # One fixed text may be the start of another. The character after it decides.
            if self.pending in self.position.moves and not self.position.starting_with(self.pending + character):
                self._move()
            self.pending += character
            while self.pending and (self._escaped or not self.position.starting_with(self.pending)):
                self._release()
            if self.pending and self.position.starting_with(self.pending) == [self.pending]:
                self._move()

    def _release(self) -> None:
        """Move the first pending character to the free text. After a backslash, the next character is free too."""
        character, self.pending = self.pending[0], self.pending[1:]
        self.free = (self.free + character)[-MAX_FREE_CHARACTERS:]
        self._escaped = character == "\\" and not self._escaped

    def _move(self) -> None:
        self.position, self.free, self.pending = self.position.after(self.pending), "", ""
