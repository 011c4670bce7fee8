"""Reading a declared string with holes.

Whitespace may come before any piece, a hole may be quoted in any style, and a whole tag may be doubled.
"""

import re
from dataclasses import dataclass
from functools import cache

from parsers.markers import Markers, markers
from parsers.reading.tape import Broken, Reading, Tape

HOLE = re.compile(r"\{(name|key|type|id|index)\}")
TAG = re.compile(r"(<[^<>\n{}]+>|\[/?[A-Z_]+\])")
LONGEST_HOLE = 256
_QUOTED_HOLE = re.compile(rf"(\"?){HOLE.pattern}\1")
_INSIDE_QUOTES = {'"': re.compile(r'[^"\n]*'), "'": re.compile(r"[^'\n]*")}


@dataclass(frozen=True)
class _Hole:
    name: str
    characters: re.Pattern[str]


class Header:
    def __init__(self, declared: str) -> None:
        literals, holes = _QUOTED_HOLE.split(declared)[::3], HOLE.findall(declared)
        self.trigger = literals[0].strip().partition("\n")[0]
        """What announces this header in running text."""
        self.tags = tuple(tag for literal in literals for tag in TAG.findall(literal))
        self.has_holes = bool(holes)
        self.pieces = _pieces(literals[0])
        self._steps: list[Markers | _Hole] = list(map(markers, self.pieces))
        for hole, literal in zip(holes, literals[1:], strict=True):
            pieces = _pieces(literal)
            self._steps += [_Hole(hole, _bare_characters(pieces[0][0] if pieces else "")), *map(markers, pieces)]

    def read(self, tape: Tape, repairs: set[str], may_lack_a_tag: bool = False) -> Reading[dict[str, str]]:
        holes = {}
        for step in self._steps:
            before = tape.offset
            yield from tape.run()
            if isinstance(step, _Hole):
                holes[step.name] = yield from _read_hole(tape, step)
            elif piece := (yield from tape.accept(step)):
                could_be_the_value = step is self._steps[-1] and len(self.tags) < 3
                if may_lack_a_tag and piece in self.tags and not could_be_the_value and (yield from tape.accept(step)):
                    repairs.add("doubled_tag")
            elif may_lack_a_tag and len(self.tags) > 2 and not tape.starved:
                tape.rewind(before)
                repairs.add("missing_tag")
                may_lack_a_tag = False
            else:
                raise Broken
        return holes


header = cache(Header)


def read_any(
    tape: Tape, spellings: tuple[str, ...], repairs: set[str], may_lack_a_tag: bool = False
) -> Reading[tuple[str, dict[str, str]] | None]:
    """The first of `spellings` that comes next, with its holes. If none does, nothing is consumed."""
    start = tape.offset
    for declared in spellings:
        needed: set[str] = set()
        try:
            holes = yield from header(declared).read(tape, needed, may_lack_a_tag)
        except Broken:
            tape.rewind(start)
        else:
            repairs |= needed
            return declared, holes
    return None


def _pieces(literal: str) -> list[str]:
    return [piece.strip() for line in literal.split("\n") for piece in TAG.split(line) if piece.strip()]


def _bare_characters(follower: str) -> re.Pattern[str]:
    """An unquoted hole ends at what follows it: the next piece, or else the start of a body."""
    stops = "{([" if not follower else " " if follower.isalnum() else follower
    return re.compile(rf"[^\n<>{re.escape(stops)}]*")


def _read_hole(tape: Tape, hole: _Hole) -> Reading[str]:
    quote = yield from tape.accept(markers(*_INSIDE_QUOTES))
    text = yield from tape.run(_INSIDE_QUOTES.get(quote, hole.characters), LONGEST_HOLE)
    if not text.strip() or (quote and not (yield from tape.accept(markers(quote)))):
        raise Broken
    return text if quote else text.strip()
