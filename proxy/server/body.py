"""A request body becomes a JSON object that the rest of the proxy can trust, within the budget for memory.

The object is not too deep, its numbers are finite and exact, and its strings encode as UTF-8. The content type is
ignored: people leave it out, and `curl -d` calls JSON a form.
"""

import json
import math
import re
from typing import Any, NamedTuple

from aiohttp import web

from engine_adapter import Json, NestedTooDeeply
from proxy.budget import reserve
from proxy.errors import ApiError
from proxy.offload import cancellation_point, loads_cancellably, offloaded
from proxy.request import Request
from proxy.settings import Limits


class BodyCost(NamedTuple):
    """What a body costs in memory, known before it is parsed."""

    size: int
    width: int
    """Bytes per character: 1, 2 or 4. Python stores every character of a string as wide as its widest one."""
    values: int
    """How many JSON values the body holds."""

    @property
    def once_parsed(self) -> int:
        return self.size * self.width + self.values * _BYTES_PER_VALUE

    @property
    def while_parsing(self) -> int:
        return self.once_parsed + 2 * self.size * self.width + self.values * _BYTES_PER_VALUE

    @property
    def while_preparing(self) -> int:
        """Parsing, reading, rendering and tokenising each make a copy, and some of those live at the same time."""
        return _COPIES * self.once_parsed

    def with_stored(self, size: int) -> "BodyCost":
        """The cost with `size` bytes of stored history added. Its values were not counted, so they are guessed."""
        return BodyCost(self.size + size, self.width, self.values + size // _BYTES_PER_VALUE)


BYTES = web.RequestKey("body", bytes)
"""The body, with its `Content-Encoding` undone. aiohttp's `request.read()` no longer has it."""
COST = web.RequestKey("cost", BodyCost)
"""Set by `read_json`."""

_COPIES = 5
_BYTES_PER_VALUE = 128
_WINDOW_BYTES = 2**18
_VALUE_STARTERS = b",[{"
"""Outside strings, each of these bytes announces one more value."""
_FOUR_BYTE_LEADS = b"\xf0\xf1\xf2\xf3\xf4"
_SURROGATE = re.compile("[\ud800-\udfff]")


async def read_json(request: web.Request, limits: Limits, is_rendered: bool = True) -> Json:
    """Parse the body, after reserving the memory that it will take. A body that is only passed on takes less."""
    raw = request[BYTES]
    cost = request[COST] = await offloaded(lambda: estimate_cost(raw, limits.max_values), size=len(raw) // 4)
    reserve(cost.while_preparing if is_rendered else cost.while_parsing)
    data = await offloaded(lambda: parse(raw, limits.max_depth), size=len(raw), values=cost.values)
    for name in ("messages", "input"):
        items = data.get(name)
        if isinstance(items, list) and len(items) > limits.max_messages and isinstance(items[0], dict):
            message = f"The request has more than {limits.max_messages} messages (--max-messages)."
            raise ApiError(400, message, code="too_many_messages", param=name)
    return data


def reserve_for_calls(request: Request, limits: Limits) -> None:
    """Reserve memory for past calls' arguments. They are JSON in a string, which `estimate_cost` sees as one value."""
    if (values := request.values_in_calls) > limits.max_values:
        raise _too_many_values(limits.max_values)
    reserve(BodyCost(size=0, width=1, values=values).while_preparing)


def estimate_cost(raw: bytes, max_values: int) -> BodyCost:
    """Count the body's values and find its widest character, without parsing it."""
    if not (encoding := json.detect_encoding(raw)).startswith("utf-8"):
        raw = raw.decode(encoding, "replace").encode()
    values, width = 1, 1
    in_string = False
    escaped = b""  # The backslash that the last window ended with, if any.
    # Going window by window lets other threads run, and refuses a flood of values as soon as it begins.
    for start in range(0, len(raw), _WINDOW_BYTES):
        cancellation_point()
        text = (escaped + raw[start : start + _WINDOW_BYTES]).replace(b"\\\\", b"")
        escaped = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(parts[1::2] if in_string else parts[::2])
        values += sum(map(outside_strings.count, _VALUE_STARTERS))
        if len(parts) % 2 == 0:  # The window has an odd number of quotes.
            in_string = not in_string
        if values > max_values:
            raise _too_many_values(max_values)
        if width < 4:
            # The two extra bytes complete a `\ud` that the window cuts.
            width = max(width, _char_width(raw[start : start + _WINDOW_BYTES + 2]))
    return BodyCost(len(raw), width, values)


def _char_width(text: bytes) -> int:
    """An upper bound on the bytes per character of this JSON's strings, once Python holds them."""
    is_ascii, has_escapes = text.isascii(), b"\\u" in text
    if has_escapes and (b"\\ud" in text or b"\\uD" in text):
        return 4
    if not is_ascii and any(lead in text for lead in _FOUR_BYTE_LEADS):
        return 4
    return 2 if has_escapes or not is_ascii else 1


def parse(raw: bytes, max_depth: int) -> Json:
    try:
        data = loads_cancellably(raw)
    except NestedTooDeeply:
        raise _too_deep(max_depth) from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The request body must be a JSON object.", code="invalid_json")
    body: Json = _sanitize(data, 1, max_depth)
    return body


def _sanitize(value: Any, depth: int, max_depth: int) -> Any:
    """A copy of the value without lone surrogates. Refuses a value that is too deep, or a number that is not finite."""
    kind = type(value)
    if kind is str:
        # Agents cut tool output in the middle of an emoji. No tokenizer takes the half that is left.
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if kind is float and not math.isfinite(value):
        raise ApiError(400, "The request body holds a number that is not finite.", code="invalid_json")
    if kind is not dict and kind is not list:
        return value
    if depth > max_depth:
        raise _too_deep(max_depth)
    cancellation_point()
    if kind is list:
        return [_sanitize(item, depth + 1, max_depth) for item in value]
    return {_sanitize(key, depth, max_depth): _sanitize(item, depth + 1, max_depth) for key, item in value.items()}


def _too_many_values(max_values: int) -> ApiError:
    message = f"The request body holds more than {max_values} JSON values (--max-values)."
    return ApiError(413, message, code="request_too_large")


def _too_deep(max_depth: int) -> ApiError:
    return ApiError(400, f"The request body is nested more than {max_depth} levels deep (--max-depth).")
