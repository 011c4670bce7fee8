"""A delimiter is a declared opener or closer, such as `<function={name}>`: literal pieces with holes between them."""

import re
from dataclasses import dataclass
from functools import lru_cache

from parsers.markers import TAG, MarkerSet, marker_set

HOLE = re.compile(r"\{(name|key|type|id|index)\}")
_QUOTED_HOLE = re.compile(rf"(\"?){HOLE.pattern}\1")
_TAG_WITH_A_NAME = re.compile(r'(<[^<>\s=]+)(?: \w+)?="?\{name\}"?>\s*')
_BREAK_BEFORE_A_TAG = re.compile(r"\s*\n\s*(?=<|\[[/A-Z])")


@dataclass(frozen=True)
class Hole:
    """A place in a delimiter where the model writes a name, a key or the like."""

    name: str
    characters: re.Pattern[str]
    """Matches what the hole may hold when it is not quoted."""


class Delimiter:
    """A declared string, taken apart into the steps by which it is read. Get one with `delimiter`."""

    def __init__(self, declared: str) -> None:
        literals, holes = _QUOTED_HOLE.split(declared)[::3], HOLE.findall(declared)
        self.trigger = _BREAK_BEFORE_A_TAG.split(literals[0].strip())[0]
        """The text that announces this delimiter in running text."""
        self.tags = tuple(tag for literal in literals for tag in TAG.findall(literal))
        self.has_holes = bool(holes)
        self.pieces = _pieces(literals[0])
        """The tags and words before the first hole."""
        self.steps: list[MarkerSet | Hole] = list(map(marker_set, self.pieces))
        """Each piece and each hole, in order. Whitespace may come between any two."""
        for hole, before, after in zip(holes, literals[:-1], literals[1:], strict=True):
            self.steps += [Hole(hole, _characters(hole, before, after)), *map(marker_set, _pieces(after))]
        self.hole_names, self.plain = holes, _plain_pattern(self.steps)
        """Matches the delimiter in one go if all of it has come and each hole holds one word, as is usual."""


delimiter = lru_cache(maxsize=2048)(Delimiter)


def loose_spellings(opener: str) -> tuple[str, ...]:
    """The other ways in which a tag can carry a name, such as `<function name>`. Models confuse them."""
    tag = _TAG_WITH_A_NAME.fullmatch(opener)
    return tuple(f"{tag[1]}{separator}{{name}}>" for separator in (" name=", "=", " ")) if tag else ()


def _plain_pattern(steps: list[MarkerSet | Hole]) -> re.Pattern[str]:
    if not steps or isinstance(steps[-1], Hole):
        # A delimiter that ends in a hole is over only when more text shows it, so this pattern never matches.
        return marker_set().whole
    word = r"\w{1,64}+"
    parts = [
        f'("{word}"|{word}(?!{step.characters.pattern[:-1]}))' if isinstance(step, Hole) else re.escape(*step.texts)
        for step in steps
    ]
    return re.compile("".join(rf"\s*+{part}" for part in parts))


def _pieces(literal: str) -> list[str]:
    return [piece.strip() for line in literal.split("\n") for piece in TAG.split(line) if piece.strip()]


def _characters(hole: str, before: str, after: str) -> re.Pattern[str]:
    """An unquoted hole ends at whatever follows it: the next piece, or else the start of a body."""
    follower = after.strip()[:1]
    stops = " " if follower.isalnum() else follower or "{([" + after
    # Where a tag is named for its key, a key that began with a slash would make the tag a closer.
    stops += "/" if before.endswith("<") else ""
    stops += '"' if hole == "key" else ""
    return re.compile(rf"[^\n<>{re.escape(stops)}]*")
