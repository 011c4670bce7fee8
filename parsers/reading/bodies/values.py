"""Reading JSON, and the notations like it, into JSON text.

Valid JSON that fits its schema comes out character for character. A scalar of the wrong type is mended when it has
one lossless reading. Nothing unbalanced is ever completed.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from parsers.markers import markers
from parsers.reading.bodies import strings
from parsers.reading.draft import Draft, never_live
from parsers.reading.tape import Broken, Reading, Sink, Tape, at_once, discard
from parsers.shape import Shape
from parsers.toolbox import Toolbox

DEEPEST = 128
_NO_TOOLS = Toolbox(None)
_WORD = re.compile(r"[\w.+-]*")
_BARE_TEXT = re.compile(r"[^,{}\[\]<\n]*")
_BARE_KEY = {":": re.compile(r"[^:,{}<\n]*"), "=": re.compile(r"[^=,()\[\]{}'\"\s]*")}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_KINDS_BY_FIRST_CHARACTER = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


@dataclass(frozen=True)
class Notation:
    quotes: tuple[str, ...]
    """The first is the notation's own."""
    python: bool = False
    bare_keys: bool = False


JSON = Notation(('"', "'"))
PYTHON = Notation(('"', "'", '"""', "'''", 'r"', "r'"), python=True)


def raw_quoted(quote: str) -> Notation:
    return Notation((quote, '"', "'"), bare_keys=True)


class ValueReader:
    def __init__(self, tape: Tape, notation: Notation, draft: Draft, depth: int = 0) -> None:
        self._tape, self._notation, self._draft, self._depth = tape, notation, draft, depth
        self._quotes = markers(*notation.quotes)

    def value(self, shape: Shape, write: Sink) -> Reading[None]:
        tape = self._tape
        first = yield from tape.peek()
        if first == "{":
            tape.take(first)
            yield from self.members(shape, write)
        elif first == "[" or (first == "(" and self._notation.python):
            tape.take(first)
            write("[")
            yield from self.sequence("]" if first == "[" else ")", lambda at: self.value(shape.item(at), write), write)
            write("]")
        elif quote := (yield from self._open_quote()):
            yield from self._string(quote, shape, write)
        else:
            write((yield from self._word(shape)))

    def members(self, shape: Shape, write: Sink, separator: str = ":", closer: str = "}") -> Reading[None]:
        """Read an object whose opening bracket has been consumed."""

        def member(index: int) -> Reading[None]:
            key, written = yield from self.key(separator)
            write(written)
            yield from self.value(shape.member(key), write)

        write("{")
        yield from self.sequence(closer, member, write)
        write("}")

    def sequence(self, closer: str, item: Callable[[int], Reading[None]], write: Sink = discard) -> Reading[None]:
        """Read items between commas, up to and including `closer`."""
        tape, count = self._tape, 0
        self._depth += 1
        space = yield from tape.run()
        while (character := (yield from tape.peek())) != closer:
            if self._depth > DEEPEST or (count and character != ","):
                raise Broken
            if count:
                space += tape.take(",") + (yield from tape.run())
                if self._notation.python and (yield from tape.peek()) == closer:
                    space = ""
                    break
            write(space)
            yield from item(count)
            count += 1
            space = yield from tape.run()
        write(space)
        tape.take(closer)
        self._depth -= 1

    def key(self, separator: str = ":") -> Reading[tuple[str, str]]:
        """A key, and the JSON text that stands for it and its separator."""
        tape = self._tape
        if quote := (yield from self._open_quote()):
            quoted = yield from self._whole_string(quote)
        else:
            bare = (yield from tape.run(_BARE_KEY[separator], 256)).strip()
            if not bare or not (self._notation.bare_keys or separator == "=" or _WORD.fullmatch(bare)):
                raise Broken
            if self._notation is JSON:
                self._draft.repairs.add("quoting")
            quoted = f'"{strings.escape(bare)}"'
        before = yield from tape.run()
        if not (yield from tape.accept(markers(separator))):
            raise Broken
        return strings.decode(quoted), f"{quoted}{before}:{(yield from tape.run())}"

    def text(self) -> Reading[str]:
        quote = yield from self._open_quote()
        if not quote:
            raise Broken
        return strings.decode((yield from self._whole_string(quote)))

    def _open_quote(self) -> Reading[str]:
        quote = yield from self._tape.accept(self._quotes)
        if quote:
            self._draft.last_value = self._tape.offset
            if quote != self._notation.quotes[0] and not self._notation.python:
                self._draft.repairs.add("quoting")
        return quote

    def _inside(self, quote: str, write: Sink) -> Reading[None]:
        if quote[0] in JSON.quotes:
            return strings.read_escaped(
                self._tape, quote, write, self._notation.python or quote == "'", self._draft.repairs
            )
        return strings.read_raw(self._tape, quote.removeprefix("r"), write, self._draft.by_id)

    def _whole_string(self, quote: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self._inside(quote, pieces.append)
        return f'"{"".join(pieces)}"'

    def _string(self, quote: str, shape: Shape, write: Sink) -> Reading[None]:
        if shape.takes_any_string:
            write('"')
            yield from self._inside(quote, write)
            write('"')
            return
        quoted = yield from self._whole_string(quote)
        text = strings.decode(quoted)
        if not shape.takes_string(text) and (mended := convert(text, shape, PYTHON, self._depth)):
            self._draft.repairs.add("value_type")
            quoted = mended
        write(quoted)

    def _word(self, shape: Shape) -> Reading[str]:
        notation, repairs = self._notation, self._draft.repairs
        word = (yield from self._tape.run(_BARE_TEXT if notation.bare_keys else _WORD)).rstrip()
        scalar = _scalar(word, notation.python)
        if word and notation.bare_keys and (yield from self._tape.accept(markers(notation.quotes[0]))):
            repairs.add("missing_tag")
            return f'"{strings.escape(word)}"'
        if scalar and scalar != word and not notation.python:
            repairs.add("quoting")
        if scalar and (scalar == "null" or _kind(scalar) in shape.kinds or "string" not in shape.kinds):
            return scalar
        if scalar or (word and notation.bare_keys and "string" in shape.kinds):
            if scalar and ("integer" in shape.kinds or not shape.takes_string(word)):
                return scalar
            repairs.add("value_type" if scalar else "quoting")
            return f'"{strings.escape(word)}"'
        raise Broken


def convert(text: str, shape: Shape, notation: Notation, depth: int = 0) -> str | None:
    """The JSON for a text that spells, whole, a value other than a string of a type that the shape admits."""
    tape, pieces = Tape(text.strip(), finish="stop"), list[str]()
    draft = Draft(_NO_TOOLS, discard, never_live, bare=False, by_id=False)
    if tape.text[:1] in "\"'":
        return None
    try:
        at_once(ValueReader(tape, notation, draft, depth).value(shape, pieces.append))
    except Broken:
        return None
    value = "".join(pieces)
    kind = _kind(value)
    if tape.pos < len(tape.text) or kind == "string" or (notation is JSON and "quoting" in draft.repairs):
        return None
    whole_number = kind == "number" and "integer" in shape.kinds and "string" not in shape.kinds
    return value if kind in shape.kinds or whole_number else None


def _scalar(word: str, python: bool) -> str | None:
    if _JSON_NUMBER.fullmatch(word):
        return word
    if word.lower() in _CONSTANTS or not python:
        return _CONSTANTS.get(word.lower())
    for parse in (lambda text: int(text, 0), float):
        try:
            number = parse(word)
        except ValueError:
            continue
        # Leading zeros mean a code, whose reading as a number would lose them.
        if isinstance(number, int) or (math.isfinite(number) and not word.lstrip("+-").isdigit()):
            return repr(number) if len(word) < 1000 else None
    return None


def _kind(value: str) -> str:
    return _KINDS_BY_FIRST_CHARACTER.get(value[0]) or ("integer" if value.lstrip("-").isdigit() else "number")
