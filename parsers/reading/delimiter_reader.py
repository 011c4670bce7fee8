"""Reading a delimiter. Whitespace may come before any of its pieces, and a hole may be quoted in any style."""

import re
from typing import NamedTuple

from parsers.delimiter import Delimiter, Hole, delimiter
from parsers.markers import marker_set
from parsers.reading.tape import Mismatch, Reading, Tape

MAX_HOLE_LENGTH = 256
_INSIDE_QUOTES = {'"': re.compile(r'[^"\n]*'), "'": re.compile(r"[^'\n]*")}
_QUOTES = marker_set(*_INSIDE_QUOTES)


class DelimiterMatch(NamedTuple):
    """The spelling that was read, and the text that stood in each of its holes."""

    spelling: str
    holes: dict[str, str]


def read_delimiter(
    tape: Tape, spellings: tuple[str, ...], repairs: set[str] | None = None
) -> Reading[DelimiterMatch | None]:
    """Read the first of `spellings` that comes next. If none does, nothing is consumed.

    With `repairs`, one tag may be missing and any but the last may be doubled. The repair is added to that set.
    """
    start = tape.offset
    for spelling in spellings:
        declared = delimiter(spelling)
        if plain := declared.plain.match(tape.text, tape.pos):
            tape.take(plain[0])
            return DelimiterMatch(
                spelling, {name: plain[at].strip('"') for at, name in enumerate(declared.hole_names, 1)}
            )
        needed = None if repairs is None else set[str]()
        try:
            holes = yield from _read_steps(tape, declared, needed)
        except Mismatch:
            tape.rewind(start)
            continue
        if repairs is not None and needed:
            repairs |= needed
        return DelimiterMatch(spelling, holes)
    return None


def skip_doubling(tape: Tape, found: DelimiterMatch, or_whole: bool = True) -> Reading[bool]:
    """Consume a repeat of the last tag of the delimiter just read or, with `or_whole`, of all of it."""
    last_tag = [tag for tag in delimiter(found.spelling).tags[1:][-1:] if found.spelling.rstrip().endswith(tag)]
    if last_tag and (yield from tape.accept(marker_set(*last_tag))):
        return True
    start = tape.offset
    if or_whole and (yield from read_delimiter(tape, (found.spelling,))) == found:
        return True
    tape.rewind(start)
    return False


def _read_steps(tape: Tape, declared: Delimiter, repairs: set[str] | None) -> Reading[dict[str, str]]:
    # With two tags or fewer, what is left after losing one could not be told from text.
    has_tags_to_spare = len(declared.tags) > 2
    holes = {}
    for step in declared.steps:
        before = tape.offset
        yield from tape.skip_space()
        if isinstance(step, Hole):
            holes[step.name] = yield from _read_hole(tape, step)
        elif piece := (yield from tape.accept(step)):
            may_repeat = piece in declared.tags and step is not declared.steps[-1]
            if repairs is not None and may_repeat and (yield from tape.accept(step)):
                repairs.add("doubled_tag")
        elif repairs is not None and has_tags_to_spare and "missing_tag" not in repairs and not tape.hit_end:
            tape.rewind(before)
            repairs.add("missing_tag")
        else:
            raise Mismatch
    return holes


def _read_hole(tape: Tape, hole: Hole) -> Reading[str]:
    quote = yield from tape.accept(_QUOTES)
    text = yield from tape.take_while(_INSIDE_QUOTES.get(quote, hole.characters), MAX_HOLE_LENGTH)
    if not text.strip() or (quote and not (yield from tape.accept(marker_set(quote)))):
        raise Mismatch
    return text if quote else text.strip()
