"""Reading JSON, and the notations like it, into JSON text.

Valid JSON that fits its schema comes out character for character. A scalar of the wrong type is mended when it has
one lossless reading. Nothing unbalanced is ever completed.
"""

import re
from collections.abc import Callable

from parsers.markers import marker_set
from parsers.reading.bodies import strings
from parsers.reading.bodies.json_checks import MAX_DEPTH, fitting_prefix
from parsers.reading.bodies.notations import JSON, PYTHON, Notation, kind_of_json, scalar
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, Reading, Sink, Tape, discard, read_finished
from parsers.schema.types import SchemaTypes
from parsers.tool_names import ToolNames

_NO_TOOLS = ToolNames(None)
_WORD = re.compile(r"[\w.+-]*")
_FOREIGN_SPACE = re.compile(r"[^\S \t\n\r]")
_BARE_TEXT = re.compile(r"[^,{}\[\]<\n]*")
_BARE_KEY = {":": re.compile(r"[^:,{}<\n]*"), "=": re.compile(r"[^=,()\[\]{}'\"\s]*")}
_MAX_BARE_KEY_LENGTH = 256


class ValueReader:
    """Reads values in one notation, writes them as JSON text, and notes each repair on the pending call."""

    def __init__(self, tape: Tape, notation: Notation, pending: PendingCall, depth: int = 0) -> None:
        self._tape, self._notation, self._pending, self._depth = tape, notation, pending, depth
        self._quotes = marker_set(*notation.quotes)

    def value(self, types: SchemaTypes, write: Sink) -> Reading[None]:
        tape = self._tape
        first = yield from tape.peek()
        if first == "{":
            tape.take(first)
            yield from self.members(types, write)
        elif first == "[":
            write(tape.take(first))
            yield from self.sequence("]", lambda at: self.value(types.item(at), write), write)
            write("]")
        elif first == "(" and self._notation.python:
            tape.take(first)
            write((yield from self._read_parentheses(types)))
        elif not first.isdigit() and (quote := (yield from self._open_quote())):
            yield from self._string(quote, types, write)
        else:
            write((yield from self._word(types)))

    def members(self, types: SchemaTypes, write: Sink, separator: str = ":", closer: str = "}") -> Reading[None]:
        """Read an object whose opening bracket has been consumed."""

        def member(index: int) -> Reading[None]:
            key, written = yield from self.key(separator)
            write(written)
            yield from self.value(types.member(key), write)

        write("{")
        yield from self.sequence(closer, member, write)
        write("}")

    def sequence(self, closer: str, item: Callable[[int], Reading[None]], write: Sink = discard) -> Reading[int]:
        """Read items between commas, up to and including `closer`. Returns the number of commas."""
        tape, items, commas = self._tape, 0, 0
        self._depth += 1
        space = yield from tape.skip_space()
        while (character := (yield from tape.peek())) != closer:
            if self._depth > MAX_DEPTH or (items and character != ","):
                raise Mismatch
            if items:
                space += tape.take(",") + (yield from tape.skip_space())
                commas += 1
                if self._notation.python and (yield from tape.peek()) == closer:
                    space = ""
                    break
            write(self._as_json(space))
            yield from item(items)
            items += 1
            space = yield from tape.skip_space()
        write(self._as_json(space))
        tape.take(closer)
        self._depth -= 1
        return commas

    def key(self, separator: str = ":") -> Reading[tuple[str, str]]:
        """Read a key and its separator. Returns the key, and the JSON text for both."""
        tape = self._tape
        if quote := (yield from self._open_quote()):
            quoted = yield from self._whole_string(quote)
        else:
            bare = (yield from tape.take_while(_BARE_KEY[separator], _MAX_BARE_KEY_LENGTH)).strip()
            if not bare or not (self._notation.bare_keys or separator == "=" or _WORD.fullmatch(bare)):
                raise Mismatch
            if self._notation is JSON:
                self._pending.repairs.add("quoting")
            quoted = f'"{strings.escape(bare)}"'
        before = yield from tape.skip_space()
        if not (yield from tape.accept(marker_set(separator))):
            raise Mismatch
        return strings.decode(quoted), quoted + self._as_json(f"{before}:{(yield from tape.skip_space())}")

    def text(self) -> Reading[str]:
        """Read a quoted string, and return it decoded."""
        quote = yield from self._open_quote()
        if not quote:
            raise Mismatch
        return strings.decode((yield from self._whole_string(quote)))

    def _as_json(self, gap: str) -> str:
        """The text between two JSON tokens, with a plain space for each Unicode space that JSON does not allow."""
        if not gap.strip(" \t\n\r,:"):
            return gap
        self._pending.repairs.add("quoting")
        return _FOREIGN_SPACE.sub(" ", gap)

    def _read_parentheses(self, types: SchemaTypes) -> Reading[str]:
        """Read a tuple, or one value in parentheses. If only an array fits, that is a tuple that lacks its comma."""
        pieces, takes_array = list[str](), "array" in types.kinds
        commas = yield from self.sequence(
            ")", lambda at: self.value(types.item(at) if takes_array else types, pieces.append), pieces.append
        )
        inside = "".join(pieces).strip()
        is_tuple = commas or not inside or (takes_array and kind_of_json(inside) not in types.kinds)
        return f"[{inside}]" if is_tuple else inside

    def _open_quote(self) -> Reading[str]:
        quote = yield from self._tape.accept(self._quotes)
        if quote:
            self._pending.last_value = self._tape.offset
            if quote != self._notation.quotes[0] and not self._notation.python:
                self._pending.repairs.add("quoting")
        return quote

    def _read_string_text(self, quote: str, write: Sink) -> Reading[None]:
        if self._notation.python:
            return self._read_python_strings(quote, write)
        if quote in JSON.quotes:
            return strings.read_escaped(self._tape, quote, write, quote == "'", self._pending.repairs)
        return strings.read_marked(self._tape, quote, write, self._pending)

    def _read_python_strings(self, opener: str, write: Sink) -> Reading[None]:
        """Read adjacent strings as one. They need a space between them, or the quotes may be unescaped text."""
        tape = self._tape
        while opener:
            if opener[0] in "rR":
                yield from strings.read_python_raw(tape, opener[1:], write)
            else:
                yield from strings.read_escaped(tape, opener.lstrip("uU"), write, True, self._pending.repairs)
            opener = (yield from tape.skip_space()) and (yield from self._open_quote())

    def _whole_string(self, quote: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self._read_string_text(quote, pieces.append)
        return f'"{"".join(pieces)}"'

    def _string(self, quote: str, types: SchemaTypes, write: Sink) -> Reading[None]:
        if types.takes_any_string:
            write('"')
            yield from self._read_string_text(quote, write)
            write('"')
            return
        quoted = yield from self._whole_string(quote)
        text = strings.decode(quoted)
        if not types.takes_string(text) and (mended := convert(text, types, PYTHON, self._depth)):
            self._pending.repairs.add("value_type")
            quoted = mended
        write(quoted)

    def _word(self, types: SchemaTypes) -> Reading[str]:
        """Read a value with no quote before it: a number, a constant, or a string that lacks its quote."""
        notation, repairs = self._notation, self._pending.repairs
        word = (yield from self._tape.take_while(_BARE_TEXT if notation.bare_keys else _WORD)).rstrip()
        if word and notation.bare_keys and (yield from self._tape.accept(marker_set(notation.quotes[0]))):
            repairs.add("missing_tag")
        elif value := scalar(word, notation):
            if value != word and not notation.python:
                repairs.add("quoting")
            # Models write null for any value that they leave out, but `none` is a common choice in an enum.
            is_left_out = value == "null" and word != "none"
            fits = is_left_out or kind_of_json(value) in types.kinds or "integer" in types.kinds
            if fits or not types.takes_string(word):
                return value
            repairs.add("value_type")
        # A colon may belong to the key before it, unless the schema says that this key holds text.
        elif (
            word and notation.bare_keys and "string" in types.kinds and (":" not in word or "object" not in types.kinds)
        ):
            repairs.add("quoting")
        else:
            raise Mismatch
        return f'"{strings.escape(word)}"'


def convert(text: str, types: SchemaTypes, notation: Notation, depth: int = 0) -> str | None:
    """The JSON for a text that spells one whole value of an allowed type other than string, and otherwise None."""
    text = text.strip()
    if text[:1] in "\"'":
        return None
    if fitting_prefix(text, types, depth) == text:
        return text
    tape, pending, pieces = Tape(text, finish="stop"), PendingCall(_NO_TOOLS), list[str]()
    try:
        read_finished(ValueReader(tape, notation, pending, depth).value(types, pieces.append))
    except Mismatch:
        return None
    value = "".join(pieces)
    kind = kind_of_json(value)
    if tape.pos < len(tape.text) or kind == "string" or (notation is JSON and "quoting" in pending.repairs):
        return None
    only_numbers_fit = kind == "number" and "integer" in types.kinds and "string" not in types.kinds
    return value if kind in types.kinds or only_numbers_fit else None
