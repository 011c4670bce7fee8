"""Reading JSON, and the notations like it, into JSON text.

Valid JSON that fits its schema comes out character for character. A scalar of the wrong type is mended when it has
one lossless reading. Nothing unbalanced is ever completed.
"""

import re
from collections.abc import Callable

from parsers.markers import marker_set
from parsers.reading.bodies import strings
from parsers.reading.bodies.fit import DEEPEST, fitting_prefix
from parsers.reading.bodies.notations import JSON, PYTHON, Notation, kind_of_json, scalar
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Broken, Reading, Sink, Tape, at_once, discard
from parsers.schema.types import SchemaTypes
from parsers.tool_names import ToolNames

_NO_TOOLS = ToolNames(None)
_WORD = re.compile(r"[\w.+-]*")
_FOREIGN_SPACE = re.compile(r"[^\S \t\n\r]")
_BARE_TEXT = re.compile(r"[^,{}\[\]<\n]*")
_BARE_KEY = {":": re.compile(r"[^:,{}<\n]*"), "=": re.compile(r"[^=,()\[\]{}'\"\s]*")}


class ValueReader:
    def __init__(self, tape: Tape, notation: Notation, pending: PendingCall, depth: int = 0) -> None:
        self._tape, self._notation, self._pending, self._depth = tape, notation, pending, depth
        self._quotes = marker_set(*notation.quotes)

    def value(self, shape: SchemaTypes, write: Sink) -> Reading[None]:
        tape = self._tape
        first = yield from tape.peek()
        if first == "{":
            tape.take(first)
            yield from self.members(shape, write)
        elif first == "[":
            write(tape.take(first))
            yield from self.sequence("]", lambda at: self.value(shape.item(at), write), write)
            write("]")
        elif first == "(" and self._notation.python:
            tape.take(first)
            write((yield from self._parenthesised(shape)))
        elif not first.isdigit() and (quote := (yield from self._open_quote())):
            yield from self._string(quote, shape, write)
        else:
            write((yield from self._word(shape)))

    def members(self, shape: SchemaTypes, write: Sink, separator: str = ":", closer: str = "}") -> Reading[None]:
        """Read an object whose opening bracket has been consumed."""

        def member(index: int) -> Reading[None]:
            key, written = yield from self.key(separator)
            write(written)
            yield from self.value(shape.member(key), write)

        write("{")
        yield from self.sequence(closer, member, write)
        write("}")

    def sequence(self, closer: str, item: Callable[[int], Reading[None]], write: Sink = discard) -> Reading[int]:
        """Read items between commas, up to and including `closer`. Returns the number of commas."""
        tape, items, commas = self._tape, 0, 0
        self._depth += 1
        space = yield from tape.run()
        while (character := (yield from tape.peek())) != closer:
            if self._depth > DEEPEST or (items and character != ","):
                raise Broken
            if items:
                space, commas = space + tape.take(",") + (yield from tape.run()), commas + 1
                if self._notation.python and (yield from tape.peek()) == closer:
                    space = ""
                    break
            write(self._as_json(space))
            yield from item(items)
            items += 1
            space = yield from tape.run()
        write(self._as_json(space))
        tape.take(closer)
        self._depth -= 1
        return commas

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
                self._pending.repairs.add("quoting")
            quoted = f'"{strings.escape(bare)}"'
        before = yield from tape.run()
        if not (yield from tape.accept(marker_set(separator))):
            raise Broken
        return strings.decode(quoted), quoted + self._as_json(f"{before}:{(yield from tape.run())}")

    def text(self) -> Reading[str]:
        quote = yield from self._open_quote()
        if not quote:
            raise Broken
        return strings.decode((yield from self._whole_string(quote)))

    def _as_json(self, gap: str) -> str:
        """What stands between two tokens, without the spaces that Unicode has and JSON has not."""
        if not gap.strip(" \t\n\r,:"):
            return gap
        self._pending.repairs.add("quoting")
        return _FOREIGN_SPACE.sub(" ", gap)

    def _parenthesised(self, shape: SchemaTypes) -> Reading[str]:
        """A tuple, or one value in parentheses. Where only an array will do, that one is a tuple's forgotten comma."""
        pieces, takes_array = list[str](), "array" in shape.kinds
        commas = yield from self.sequence(
            ")", lambda at: self.value(shape.item(at) if takes_array else shape, pieces.append), pieces.append
        )
        inside = "".join(pieces).strip()
        is_tuple = commas or not inside or (takes_array and kind_of_json(inside) not in shape.kinds)
        return f"[{inside}]" if is_tuple else inside

    def _open_quote(self) -> Reading[str]:
        quote = yield from self._tape.accept(self._quotes)
        if quote:
            self._pending.last_value = self._tape.offset
            if quote != self._notation.quotes[0] and not self._notation.python:
                self._pending.repairs.add("quoting")
        return quote

    def _inside(self, quote: str, write: Sink) -> Reading[None]:
        if self._notation.python:
            return self._inside_python_strings(quote, write)
        if quote in JSON.quotes:
            return strings.read_escaped(self._tape, quote, write, quote == "'", self._pending.repairs)
        return strings.read_marked(self._tape, quote, write, self._pending)

    def _inside_python_strings(self, opener: str, write: Sink) -> Reading[None]:
        """Strings with space between them are one. With none, the quotes may be unescaped text."""
        tape = self._tape
        while opener:
            if opener[0] in "rR":
                yield from strings.read_python_raw(tape, opener[1:], write)
            else:
                yield from strings.read_escaped(tape, opener.lstrip("uU"), write, True, self._pending.repairs)
            opener = (yield from tape.run()) and (yield from self._open_quote())

    def _whole_string(self, quote: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self._inside(quote, pieces.append)
        return f'"{"".join(pieces)}"'

    def _string(self, quote: str, shape: SchemaTypes, write: Sink) -> Reading[None]:
        if shape.takes_any_string:
            write('"')
            yield from self._inside(quote, write)
            write('"')
            return
        quoted = yield from self._whole_string(quote)
        text = strings.decode(quoted)
        if not shape.takes_string(text) and (mended := convert(text, shape, PYTHON, self._depth)):
            self._pending.repairs.add("value_type")
            quoted = mended
        write(quoted)

    def _word(self, shape: SchemaTypes) -> Reading[str]:
        """A value with no quote before it: a number, a constant, or a string that should have had one."""
        notation, repairs = self._notation, self._pending.repairs
        word = (yield from self._tape.run(_BARE_TEXT if notation.bare_keys else _WORD)).rstrip()
        if word and notation.bare_keys and (yield from self._tape.accept(marker_set(notation.quotes[0]))):
            repairs.add("missing_tag")
        elif value := scalar(word, notation):
            if value != word and not notation.python:
                repairs.add("quoting")
            # Models write null for any value that they leave out, but `none` is a common choice in an enum.
            is_left_out = value == "null" and word != "none"
            fits = is_left_out or kind_of_json(value) in shape.kinds or "integer" in shape.kinds
            if fits or not shape.takes_string(word):
                return value
            repairs.add("value_type")
        # A colon may belong to the key before it, unless the schema says that this key holds text.
        elif (
            word and notation.bare_keys and "string" in shape.kinds and (":" not in word or "object" not in shape.kinds)
        ):
            repairs.add("quoting")
        else:
            raise Broken
        return f'"{strings.escape(word)}"'


def convert(text: str, shape: SchemaTypes, notation: Notation, depth: int = 0) -> str | None:
    """The JSON for a text that spells, whole, a value other than a string of a type that the shape admits."""
    text = text.strip()
    if text[:1] in "\"'":
        return None
    if fitting_prefix(text, shape, depth) == text:
        return text
    tape, pending, pieces = Tape(text, finish="stop"), PendingCall(_NO_TOOLS), list[str]()
    try:
        at_once(ValueReader(tape, notation, pending, depth).value(shape, pieces.append))
    except Broken:
        return None
    value = "".join(pieces)
    kind = kind_of_json(value)
    if tape.pos < len(tape.text) or kind == "string" or (notation is JSON and "quoting" in pending.repairs):
        return None
    only_numbers_fit = kind == "number" and "integer" in shape.kinds and "string" not in shape.kinds
    return value if kind in shape.kinds or only_numbers_fit else None
