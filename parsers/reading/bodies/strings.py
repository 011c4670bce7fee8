"""Reading a quoted string of any style into the inside of a JSON string. Valid JSON passes through unchanged."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from json.encoder import encode_basestring

from parsers.markers import marker_set
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, Reading, Sink, Tape

_PLAIN = {
    '"': re.compile(r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'),
    "'": re.compile(r"""(?:[^'"\\\x00-\x1f]++|\\["\\bfnrt]|\\u[0-9a-fA-F]{4})*+"""),
}
"""For each quote, matches text that is the same inside a JSON string."""
_NOT_PLAIN = {quote: re.compile(rf"(?!{plain.pattern}\Z)").match for quote, plain in _PLAIN.items()}
_HEX = re.compile(r"[0-9a-fA-F]*")
_OCTAL = re.compile(r"[0-7]*")
_CHARACTER_NAME = re.compile(r"(?:\{([A-Za-z0-9 -]*)(\}?))?")
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_PYTHON_ESCAPES = {"a": "\a", "v": "\v", "\n": ""}
_AFTER_AN_APOSTROPHE = re.compile(r"'(\s*)(\.?\w*)")
_AFTER_A_STRING = frozenset(",:)]}+%") | {""}

decode: Callable[[str], str] = json.loads
encode: Callable[[str], str] = encode_basestring
"""The undocumented C function behind `json.dumps(text, ensure_ascii=False)`. It runs for each token of a value."""


def escape(text: str) -> str:
    return encode(text)[1:-1]


def read_escaped(tape: Tape, quote: str, write: Sink, python: bool, repairs: set[str]) -> Reading[None]:
    """Read a string with backslash escapes, through its closing quote. `python` allows Python's escapes too."""
    plain, wakes = _PLAIN[quote[0]], _NOT_PLAIN[quote[0]]
    has_apostrophes = False
    while True:
        match = plain.match(tape.text, tape.pos)
        if match and match[0]:
            write(tape.take(match[0]))
        character = tape.text[tape.pos : tape.pos + 1]
        if not character or (character == "\\" and tape.pos + 1 == len(tape.text)):
            if not tape.wait(wakes, write):
                raise Mismatch
            yield
        elif character == "\\":
            write((yield from _read_escape(tape, python, repairs)))
        elif character == quote == "'" and (yield from _is_apostrophe(tape, has_apostrophes)):
            has_apostrophes = True
            write(tape.take(character))
        elif character == quote[0] and (yield from tape.accept(marker_set(quote))):
            return
        else:
            if not python:
                repairs.add("quoting")
            write(escape(tape.take(character)))


def read_python_raw(tape: Tape, quote: str, write: Sink) -> Reading[None]:
    """Read the inside of `r"…"`, where a backslash stays, and still keeps a quote after it from closing."""
    wanted = marker_set(quote, "\\\\", "\\" + quote[0])
    while marker := (yield from tape.until(wanted, lambda text: write(escape(text)))):
        if tape.take(marker) == quote:
            return
        write(escape(marker))
    raise Mismatch


def read_marked(tape: Tape, quote: str, write: Sink, pending: PendingCall) -> Reading[None]:
    """Read a string that has no escapes, up to and including the marker that closes it."""
    wanted = marker_set(quote)
    pending.value_closers.add(quote)
    while (yield from tape.until(wanted, lambda text: write(encode(text)[1:-1]))):
        if not pending.is_data(tape, quote):
            tape.take(quote)
            return
        write(escape(tape.take(quote)))
    raise Mismatch


def _is_apostrophe(tape: Tape, has_apostrophes: bool) -> Reading[bool]:
    """Whether the next `'` is an apostrophe. It closes the string only before what may follow one in Python."""
    ahead = yield from tape.look(_AFTER_AN_APOSTROPHE, 256)
    space, word = ahead.groups()
    after = yield from tape.peek(len(ahead[0]))
    if (not word and after in _AFTER_A_STRING) or (word.startswith(".") and after == "("):
        return False
    is_adjacent_string = after in ("'", '"') and not has_apostrophes and (not word or (space and word in "rRuU"))
    is_next_keyword = space and word and after == "="
    return not (is_adjacent_string or is_next_keyword)


def _read_escape(tape: Tape, python: bool, repairs: set[str]) -> Reading[str]:
    letter = tape.take(tape.text[tape.pos : tape.pos + 2])[1]
    if letter == "'":
        if not python:
            repairs.add("quoting")
        return letter
    if python and letter in "01234567":
        return escape(chr(int(letter + (yield from tape.take_while(_OCTAL, 2)), 8)))
    if python and letter == "N" and (name := (yield from tape.look(_CHARACTER_NAME, 128)))[2]:
        with suppress(KeyError):
            character = unicodedata.lookup(name[1])
            tape.take(name[0])
            return escape(character)
    digits = ""
    if letter in _HEX_DIGITS:
        digits = yield from tape.take_while(_HEX, _HEX_DIGITS[letter])
        if len(digits) == _HEX_DIGITS[letter] and int(digits, 16) <= 0x10FFFF and (python or letter == "u"):
            return f"\\u{digits}" if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
    if not python:
        raise Mismatch
    return escape(_PYTHON_ESCAPES.get(letter, f"\\{letter}{digits}"))
