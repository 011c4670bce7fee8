"""A declared string with holes, taken apart into the steps by which it is read."""

import re
from dataclasses import dataclass
from functools import lru_cache

from parsers.markers import TAG, Markers, markers

HOLE = re.compile(r"\{(name|key|type|id|index)\}")
_QUOTED_HOLE = re.compile(rf"(\"?){HOLE.pattern}\1")
_BREAK_BEFORE_A_TAG = re.compile(r"\s*\n\s*(?=<|\[[/A-Z])")


@dataclass(frozen=True)
class Hole:
    name: str
    characters: re.Pattern[str]
    """What it may hold when it is not quoted."""


class Header:
    def __init__(self, declared: str) -> None:
        literals, holes = _QUOTED_HOLE.split(declared)[::3], HOLE.findall(declared)
        self.trigger = _BREAK_BEFORE_A_TAG.split(literals[0].strip())[0]
        """What announces this header in running text."""
        self.tags = tuple(tag for literal in literals for tag in TAG.findall(literal))
        self.has_holes = bool(holes)
        self.pieces = _pieces(literals[0])
        """The tags and words before the first hole."""
        self.steps: list[Markers | Hole] = list(map(markers, self.pieces))
        for hole, literal in zip(holes, literals[1:], strict=True):
            self.steps += [Hole(hole, _characters_before(literal)), *map(markers, _pieces(literal))]


header = lru_cache(maxsize=2048)(Header)


def _pieces(literal: str) -> list[str]:
    return [piece.strip() for line in literal.split("\n") for piece in TAG.split(line) if piece.strip()]


def _characters_before(literal: str) -> re.Pattern[str]:
    """An unquoted hole ends at what follows it: the next piece, or else the start of a body."""
    follower = literal.strip()[:1]
    stops = " " if follower.isalnum() else follower or "{([" + literal
    return re.compile(rf"[^\n<>{re.escape(stops)}]*")
