"""Regular expressions as trees, which can be rewritten and then written out as any grammar's rules.

A tree may share its branches, so nodes are compared by identity and every walk remembers where it has been.
"""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Chars:
    """One character out of a set."""

    ranges: Ranges
    """The set's code points as sorted ranges, with both ends included."""
    nullable = False
    """Whether the node matches the empty text. Every kind of node has this."""

    def __contains__(self, character: str) -> bool:
        return any(low <= ord(character) <= high for low, high in self.ranges)

    def __invert__(self) -> "Chars":
        edges = [-1, *(edge for pair in self.ranges for edge in pair), sys.maxunicode + 1]
        return chars((before + 1, after - 1) for before, after in zip(edges[::2], edges[1::2], strict=True))

    def __sub__(self, other: "Chars") -> "Chars":
        return ~chars((*(~self).ranges, *other.ranges))


@dataclass(frozen=True, eq=False)
class Series:
    """Its parts, one after another. Build one with `series`."""

    parts: tuple["Regex", ...]
    nullable: bool


@dataclass(frozen=True, eq=False)
class Alternation:
    """Any one of its parts. Build one with `alternation`."""

    parts: tuple["Regex", ...]
    nullable: bool


@dataclass(frozen=True, eq=False)
class Repeat:
    """Its part, from `least` to `most` times, where None is no limit. Build one with `repeat`."""

    part: "Regex"
    least: int
    most: int | None
    nullable: bool


Regex = Chars | Series | Alternation | Repeat
EMPTY, NOTHING = Series((), True), Alternation((), False)
"""`EMPTY` matches only the empty text, and `NOTHING` matches no text at all."""


def chars(ranges: Iterable[tuple[int, int]]) -> Chars:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(pair for pair in ranges if pair[0] <= pair[1]):
        if merged and low <= merged[-1][1] + 1:
            low, high = merged[-1][0], max(high, merged.pop()[1])
        merged.append((low, high))
    return Chars(tuple(merged))


def one_of(characters: Iterable[str]) -> Chars:
    return chars((code, code) for code in map(ord, characters))


def literal(text: str) -> Regex:
    return series(*map(one_of, text))


def series(*parts: Regex) -> Regex:
    if any(map(_is_impossible, parts)):
        return NOTHING
    parts = tuple(part for part in parts if part is not EMPTY)
    if len(parts) > 1:
        return Series(parts, all(part.nullable for part in parts))
    return parts[0] if parts else EMPTY


def alternation(*parts: Regex) -> Regex:
    parts = tuple(part for part in dict.fromkeys(parts) if not _is_impossible(part))
    if len(parts) > 1:
        return Alternation(parts, any(part.nullable for part in parts))
    return parts[0] if parts else NOTHING


def repeat(part: Regex, least: int = 0, most: int | None = None) -> Regex:
    if part.nullable and most is None:
        # llama.cpp refuses a loop that can go round without reading anything.
        part, least = _loop_body(part), 0
    if _is_impossible(part) or part is EMPTY or most == 0:
        return EMPTY if least == 0 or part is EMPTY else NOTHING
    return part if least == most == 1 else Repeat(part, least, most, least == 0 or part.nullable)


def _is_impossible(node: Regex) -> bool:
    return node is NOTHING or (isinstance(node, Chars) and not node.ranges)


def _loop_body(root: Regex) -> Regex:
    """A regex that never matches the empty text, and that gives the same texts as `root` when both are repeated."""

    @cache
    def body(node: Regex) -> Regex:
        if isinstance(node, Chars) or not node.nullable:
            return node
        return body(node.part) if isinstance(node, Repeat) else alternation(*map(body, node.parts))

    return body(root)


ANY_CHARACTER = ~one_of("")
ANY_TEXT = repeat(ANY_CHARACTER)
SURROGATES = chars([(0xD800, 0xDFFF)])
_CONTROLS, _BEYOND_ASCII = chars([(0, 0x1F)]), chars([(0x80, sys.maxunicode)])
_MAX_WORD_TAIL = 63
_HEX = one_of("0123456789abcdefABCDEF")
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", "\\": "\\"}


def rewrite(
    root: Regex,
    change: Callable[[Regex], Regex | None] = lambda _: None,
    repeated: Callable[[Regex, int, int | None], Regex] = repeat,
) -> Regex:
    """Copy a tree. `change` gives a node's replacement, or None to go into it. `repeated` builds each repeat."""

    @cache
    def visit(node: Regex) -> Regex:
        if (changed := change(node)) or isinstance(node, Chars):
            return changed or node
        if isinstance(node, Repeat):
            return repeated(visit(node.part), node.least, node.most)
        return (series if isinstance(node, Series) else alternation)(*map(visit, node.parts))

    return visit(root)


def shortest_length(root: Regex) -> int:
    """The length of the shortest text that matches."""

    @cache
    def length(node: Regex) -> int:
        if isinstance(node, Chars):
            return 1
        if isinstance(node, Repeat):
            return node.least * length(node.part)
        return sum(map(length, node.parts)) if isinstance(node, Series) else min(map(length, node.parts), default=0)

    return length(root)


def in_quotes(text: Regex, quote: str) -> Regex:
    """The same texts as string literals, with the escapes that JSON and Python share."""

    def spellings(node: Regex) -> Regex | None:
        if not isinstance(node, Chars):
            return None
        letters = one_of(letter for character, letter in {**_ESCAPES, quote: quote}.items() if character in node)
        code = NOTHING if (_BEYOND_ASCII - node).ranges else series(literal("u"), *[_HEX] * 4)
        return alternation(node - _CONTROLS - one_of(quote + "\\"), series(literal("\\"), alternation(letters, code)))

    return series(literal(quote), rewrite(text, spellings), literal(quote))


def without_marker(text: Regex, marker: str) -> Regex:
    """The same texts, except that no repeated character class may spell `marker`. Counts become approximate."""
    if not marker:
        return text
    # Only the marker's start is forbidden, up to where its first character recurs. That part cannot overlap itself.
    marker = marker[0] + marker[1:].partition(marker[0])[0]

    def run(node: Regex) -> Regex | None:
        if not (isinstance(node, Repeat) and isinstance(allowed := node.part, Chars)):
            return None
        if not all(character in allowed for character in marker):
            return node
        others = allowed - one_of(marker[0])
        if len(marker) == 1:
            return repeat(others, node.least, node.most)
        starts, strays = _partial_markers(marker, others)
        unit = alternation(others, series(repeat(starts), strays))
        return series(repeat(unit, node.least, node.most), repeat(starts))

    return rewrite(text, run)


def _partial_markers(marker: str, others: Chars) -> tuple[Regex, Regex]:
    """Two regexes: the marker's unfinished beginnings, and those beginnings with a character that breaks them off."""
    starts: Regex = NOTHING
    strays: Regex = NOTHING
    for character, following in reversed(list(pairwise(marker))):
        starts = series(literal(character), repeat(starts, 0, 1))
        strays = series(literal(character), alternation(others - one_of(following), strays))
    return starts, strays


def other_than(words: Collection[str], first: Chars, later: Chars) -> Regex:
    """Any word but `words`. Its first character is one of `first`, and the others are of `later`."""
    tail = repeat(later, 0, _MAX_WORD_TAIL)

    def rest(endings: Collection[str], allowed: Chars) -> Regex:
        branches: dict[str, list[str]] = {}
        for ending in endings:
            if ending and ending[0] in allowed:
                branches.setdefault(ending[0], []).append(ending[1:])
        options = [
            series(literal(character), alternation(rest(shorter, later), NOTHING if "" in shorter else EMPTY))
            for character, shorter in branches.items()
        ]
        return alternation(series(allowed - one_of(branches), tail), *options)

    return rest(words, first)
