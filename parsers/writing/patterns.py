"""Reading a regular expression's text into a tree. What no tree can say, such as a look-around, is loosened.

Python has no public parser for its patterns, so this module alone uses the private `re._parser`. If that goes,
importing `parsers` fails.
"""

import re
import string
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from parsers.writing.regex_tree import (
    ANY_CHARACTER,
    ANY_TEXT,
    EMPTY,
    Chars,
    Regex,
    alternation,
    chars,
    one_of,
    repeat,
    series,
)

_MAX_PATTERN_LENGTH = 8192
_CLASSES = {
    "DIGIT": one_of(string.digits),
    "WORD": one_of(string.ascii_letters + string.digits + "_"),
    "SPACE": one_of(string.whitespace),
}
# Python would misread these classes, which other engines have.
_FOREIGN_CLASS = re.compile(r"\[:\^?[a-z]+:\]|&&\[")


def read_pattern(pattern: str, search: bool = False) -> Regex:
    """Raises ValueError if the pattern is unreadable. With `search`, it may match anywhere, as in JSON Schema."""
    if len(pattern) > _MAX_PATTERN_LENGTH or _FOREIGN_CLASS.search(pattern):
        raise ValueError("the pattern cannot be read")
    try:
        parsed = _parser.parse(pattern)
        return _series(parsed, parsed.state.flags, search, search)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(error) from None


def _series(items: Any, flags: int, open_start: bool, open_end: bool) -> Regex:
    """Any text may stand at an open end, unless an anchor closes it."""
    if not items:
        return ANY_TEXT if open_start or open_end else EMPTY
    last = len(items) - 1
    return series(
        *(_item(item, flags, open_start and at == 0, open_end and at == last) for at, item in enumerate(items))
    )


def _item(item: Any, flags: int, open_start: bool, open_end: bool) -> Regex:
    kind, value = item[0].name, item[1]
    if kind == "SUBPATTERN":
        return _series(value[3], (flags | value[1]) & ~value[2], open_start, open_end)
    if kind == "BRANCH":
        return alternation(*(_series(branch, flags, open_start, open_end) for branch in value[1]))
    if kind == "AT":
        open_start, open_end = open_start and "BEGINNING" not in value.name, open_end and "END" not in value.name
    node: Regex = ANY_TEXT
    if kind in ("AT", "ASSERT", "ASSERT_NOT"):
        node = EMPTY
    elif kind.endswith("REPEAT"):
        least, most, body = value
        node = repeat(_series(body, flags, False, False), least, None if most == _parser.MAXREPEAT else most)
    elif kind == "ANY":
        node = ANY_CHARACTER if flags & re.DOTALL else ~one_of("\n")
    elif kind in ("IN", "LITERAL", "NOT_LITERAL"):
        node = _class(value if kind == "IN" else [item], flags)
    return series(ANY_TEXT if open_start else EMPTY, node, ANY_TEXT if open_end else EMPTY)


def _class(items: Any, flags: int) -> Chars:
    ranges: list[tuple[int, int]] = []
    for kind, value in items:
        if kind.name == "CATEGORY":
            named = _CLASSES[value.name.rpartition("_")[2]]
            ranges += (~named if "NOT" in value.name else named).ranges
        elif kind.name != "NEGATE":
            ranges.append(value if kind.name == "RANGE" else (value, value))
    found = chars(ranges)
    if flags & re.IGNORECASE:
        found = chars((*ranges, *one_of(each.swapcase() for each in string.ascii_letters if each in found).ranges))
    return ~found if items[0][0].name in ("NEGATE", "NOT_LITERAL") else found
