"""Giving raw text its type, from the schema. It goes out as it comes, from the moment that it can only be a string."""

import re
from contextlib import suppress
from json.encoder import encode_basestring

from parsers.declaration import TagsBody
from parsers.markers import marker_set
from parsers.reading.bodies.notations import JSON, PYTHON
from parsers.reading.bodies.strings import decode, escape
from parsers.reading.bodies.values import convert
from parsers.reading.tape import Broken, Sink
from parsers.schema.types import JSON_TYPES, SchemaTypes

_LONGEST_CONSTANT = 16
_ENDS_INSIDE_A_STRING = re.compile(
    r"""\s*[\[{](?:[^"']++|"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')*+["']""", re.DOTALL
)


class RawValue:
    def __init__(self, body: TagsBody, shape: SchemaTypes, stated_type: str | None, write: Sink) -> None:
        self._body, self._shape, self._write = body, shape, write
        self._stated_string = stated_type == body.string_type and "string" in shape.kinds
        self._stated_other = stated_type not in (None, body.string_type)
        has_no_long_rival = self._stated_string or shape.kinds <= {"string", "boolean", "null"}
        self._stays_text = has_no_long_rival and shape.takes_any_string
        self._held: list[str] = []
        self._length = 0
        self._flowing = False

    def add(self, text: str) -> None:
        if self._flowing:
            self._write(encode_basestring(text)[1:-1])
            return
        self._held.append(text)
        self._length += len(text)
        if self._stays_text and self._length > _LONGEST_CONSTANT:
            self._flowing = True
            self._write('"' + escape("".join(self._held)))

    def close(self) -> None:
        text = "".join(self._held)
        self._write('"' if self._flowing else self._typed(text) or encode_basestring(text))

    def _typed(self, text: str) -> str | None:
        """The JSON for the text, unless it stays a string as written."""
        shape = self._shape
        if not shape.takes_string(text):
            value = convert(text, shape, PYTHON) or self._unquoted(text.strip())
            # Text of the wrong type is left for the agent to see, unless it seems to have ended at the wrong closer.
            closer = marker_set(self._body.closer.strip()).whole
            if not value and (closer.search(text) or _ENDS_INSIDE_A_STRING.match(text)):
                raise Broken
            return value
        if self._stated_string or shape.kinds == {"string"} or (text != text.strip() and not self._stated_other):
            return None
        if text == self._body.null and "null" in shape.kinds:
            return "null"
        if text.lower() in ("true", "false") and "boolean" in shape.kinds:
            return text.lower()
        untyped = len(shape.kinds) == len(JSON_TYPES)
        return convert(text, shape, PYTHON if text[:1] in ("[", "{") and not untyped else JSON)

    def _unquoted(self, text: str) -> str | None:
        """In JSON's quoting, a model writes `"3"` for 3, `"auto"` for auto, and `[\\"a\\"]` for a list."""
        inside = text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
        with suppress(ValueError):
            inside = decode(f'"{inside}"')
        if inside == text:
            return None
        return encode_basestring(inside) if self._shape.takes_string(inside) else convert(inside, self._shape, PYTHON)
