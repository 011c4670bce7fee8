"""Giving a tagged parameter's raw text its type, from the schema."""

import re
from contextlib import suppress

from parsers.declaration import TagsBody
from parsers.markers import marker_set
from parsers.reading.bodies.notations import JSON, PYTHON
from parsers.reading.bodies.strings import decode, encode, escape
from parsers.reading.bodies.value_reader import convert
from parsers.reading.tape import Mismatch, Sink
from parsers.schema.types import JSON_TYPES, SchemaTypes

_MAX_CONSTANT_LENGTH = 16
_ENDS_INSIDE_A_STRING = re.compile(
    r"""\s*[\[{](?:[^"']++|"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')*+["']""", re.DOTALL
)


class RawValue:
    """Takes a value's raw text and writes its JSON. The text is held until it ends, or can only be a string."""

    def __init__(self, body: TagsBody, types: SchemaTypes, stated_type: str | None, write: Sink) -> None:
        self._body, self._types, self._write = body, types, write
        self._stated_string = stated_type == body.string_type and "string" in types.kinds
        self._stated_other = stated_type not in (None, body.string_type)
        is_string_if_long = self._stated_string or types.kinds <= {"string", "boolean", "null"}
        self._streams_once_long = is_string_if_long and types.takes_any_string
        self._held: list[str] = []
        self._length = 0
        self._flowing = False

    def add(self, text: str) -> None:
        if self._flowing:
            self._write(encode(text)[1:-1])
            return
        self._held.append(text)
        self._length += len(text)
        if self._streams_once_long and self._length > _MAX_CONSTANT_LENGTH:
            self._flowing = True
            self._write('"' + escape("".join(self._held)))

    def close(self) -> None:
        text = "".join(self._held)
        self._write('"' if self._flowing else self._convert(text) or encode(text))

    def _convert(self, text: str) -> str | None:
        """The JSON for the text, or None if it stays a string as written."""
        types = self._types
        if not types.takes_string(text):
            value = convert(text, types, PYTHON) or self._convert_quoted(text.strip())
            # Text of the wrong type is left for the agent to see, unless it seems to have ended at the wrong closer.
            closer = marker_set(self._body.closer.strip()).whole
            if not value and (closer.search(text) or _ENDS_INSIDE_A_STRING.match(text)):
                raise Mismatch
            return value
        if self._stated_string or types.kinds == {"string"} or (text != text.strip() and not self._stated_other):
            return None
        if text == self._body.null and "null" in types.kinds:
            return "null"
        if text.lower() in ("true", "false") and "boolean" in types.kinds:
            return text.lower()
        untyped = len(types.kinds) == len(JSON_TYPES)
        return convert(text, types, PYTHON if text[:1] in ("[", "{") and not untyped else JSON)

    def _convert_quoted(self, text: str) -> str | None:
        """Convert a value with needless quoting: `"3"` for 3, `"auto"` for auto, or a list with its quotes escaped."""
        inside = text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
        with suppress(ValueError):
            inside = decode(f'"{inside}"')
        if inside == text:
            return None
        return encode(inside) if self._types.takes_string(inside) else convert(inside, self._types, PYTHON)
