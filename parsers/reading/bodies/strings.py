"""Reading a quoted string of any style into the inside of a JSON string. Valid JSON passes through unchanged."""

import json
import re
from collections.abc import Callable
from json.encoder import encode_basestring

from parsers.markers import markers
from parsers.reading.tape import Broken, Reading, Sink, Tape

_PLAIN = {
    '"': re.compile(r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'),
    "'": re.compile(r"""(?:[^'"\\\x00-\x1f]++|\\["\\bfnrt]|\\u[0-9a-fA-F]{4})*+"""),
}
_NOT_PLAIN = {quote: re.compile(rf"(?!{plain.pattern}\Z)").match for quote, plain in _PLAIN.items()}
_HEX = re.compile(r"[0-9a-fA-F]*")
_OCTAL = re.compile(r"[0-7]*")
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_PYTHON_ESCAPES = {"a": "\a", "v": "\v", "\n": ""}
_AFTER_A_STRING = frozenset(",:)]}") | {""}

decode: Callable[[str], str] = json.loads


def escape(text: str) -> str:
    return encode_basestring(text)[1:-1]


def read_escaped(tape: Tape, quote: str, write: Sink, python: bool, repairs: set[str]) -> Reading[None]:
    """Read up to and including the closing quote."""
    plain, wakes = _PLAIN[quote[0]], _NOT_PLAIN[quote[0]]
    while True:
        match = plain.match(tape.text, tape.pos)
        if match and match[0]:
            write(tape.take(match[0]))
        character = tape.text[tape.pos : tape.pos + 1]
        if not character or (character == "\\" and tape.pos + 1 == len(tape.text)):
            if not tape.wait(wakes, write):
                raise Broken
            yield
        elif character == "\\":
            write((yield from _read_escape(tape, python, repairs)))
        elif character == quote[0] and (yield from _closes(tape, quote, python)):
            return
        else:
            if not python:
                repairs.add("quoting")
            write(escape(tape.take(character)))


def _closes(tape: Tape, quote: str, python: bool) -> Reading[bool]:
    start = tape.offset
    if not (yield from tape.accept(markers(quote))):
        return False
    if not python or quote != "'":
        return True
    # Some models leave apostrophes unescaped, so one closes the string only where a value can end.
    yield from tape.run()
    closes = (yield from tape.peek()) in _AFTER_A_STRING
    tape.rewind(start + closes)
    return closes


def _read_escape(tape: Tape, python: bool, repairs: set[str]) -> Reading[str]:
    letter = tape.take(tape.text[tape.pos : tape.pos + 2])[1]
    if letter == "'":
        if not python:
            repairs.add("quoting")
        return letter
    if python and letter in "01234567":
        return escape(chr(int(letter + (yield from tape.run(_OCTAL, 2)), 8)))
    digits = ""
    if letter in _HEX_DIGITS:
        digits = yield from tape.run(_HEX, _HEX_DIGITS[letter])
        if len(digits) == _HEX_DIGITS[letter] and int(digits, 16) <= 0x10FFFF and (python or letter == "u"):
            return f"\\u{digits}" if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
    if not python:
        raise Broken
    return escape(_PYTHON_ESCAPES.get(letter, f"\\{letter}{digits}"))


def read_raw(tape: Tape, quote: str, write: Sink, by_id: bool) -> Reading[None]:
    """Read a string that has no escapes, up to and including the closing quote."""
    while (yield from tape.until(markers(quote), lambda text: write(encode_basestring(text)[1:-1]))):
        if not (by_id and tape.spelled(quote)):
            tape.take(quote)
            return
        write(escape(tape.take(quote)))
    raise Broken
