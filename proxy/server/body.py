"""A request body becomes a JSON object that the rest of the proxy can trust, within the budget for memory.

It is not too deep, its numbers are finite and exact, and its strings encode as UTF-8. The content type is not looked
at: people leave it out, and `curl -d` calls JSON a form.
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


class Weight(NamedTuple):
    """What a body costs in memory, known before it is parsed."""

    size: int
    width: int
    """The bytes that Python spends on each character of a text that holds the body's widest one."""
    values: int

    @property
    def parsed(self) -> int:
        return self.size * self.width + self.values * _BYTES_A_VALUE

    @property
    def while_parsed(self) -> int:
        return self.parsed + 2 * self.size * self.width + self.values * _BYTES_A_VALUE

    @property
    def while_prepared(self) -> int:
        """Parsing, reading, rendering and tokenising each make a copy, and some of those live at the same time."""
        return _COPIES * self.parsed

    def with_stored(self, size: int) -> "Weight":
        """With that many bytes of a stored history, which was not weighed."""
        return Weight(self.size + size, self.width, self.values + size // _BYTES_A_VALUE)


BYTES = web.RequestKey("body", bytes)
"""The body, with its `Content-Encoding` undone. aiohttp's `request.read()` no longer has it."""
WEIGHT = web.RequestKey("weight", Weight)
"""Set by `parsed`."""

_COPIES, _BYTES_A_VALUE = 5, 128
_WINDOW = 2**18
_ENDS_AND_OPENERS = b",[{"
_FOUR_BYTE_LEADS = b"\xf0\xf1\xf2\xf3\xf4"
_SURROGATE = re.compile("[\ud800-\udfff]")


async def parsed(request: web.Request, limits: Limits, is_rendered: bool = True) -> Json:
    """The request's lease grows by all that preparing this body can take. One that is only passed on takes less."""
    raw = request[BYTES]
    weight = request[WEIGHT] = await offloaded(lambda: weigh(raw, limits.max_values), size=len(raw) // 4)
    reserve(weight.while_prepared if is_rendered else weight.while_parsed)
    data = await offloaded(lambda: parse(raw, limits.max_depth), size=len(raw), values=weight.values)
    for name in ("messages", "input"):
        items = data.get(name)
        if isinstance(items, list) and len(items) > limits.max_messages and isinstance(items[0], dict):
            message = f"The request has more than {limits.max_messages} messages (--max-messages)."
            raise ApiError(400, message, code="too_many_messages", param=name)
    return data


def reserve_for_calls(request: Request, limits: Limits) -> None:
    """Arguments are JSON inside a string, which `weigh` takes for one value."""
    if (values := request.values_in_calls) > limits.max_values:
        raise _too_many_values(limits.max_values)
    reserve(Weight(0, 1, values).while_prepared)


def weigh(raw: bytes, max_values: int) -> Weight:
    if not (encoding := json.detect_encoding(raw)).startswith("utf-8"):
        raw = raw.decode(encoding, "replace").encode()
    values, in_string, escaped, width = 1, False, b"", 1
    # In windows, so that the thread lets go of the interpreter, and a flood of values is refused at its start.
    for start in range(0, len(raw), _WINDOW):
        cancellation_point()
        text = (escaped + raw[start : start + _WINDOW]).replace(b"\\\\", b"")
        escaped = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        values += sum(map(b"".join(parts[in_string::2]).count, _ENDS_AND_OPENERS))
        in_string ^= len(parts) % 2 == 0
        if values > max_values:
            raise _too_many_values(max_values)
        width = 4 if width == 4 else max(width, _width(raw[start : start + _WINDOW + 2]))
    return Weight(len(raw), width, values)


def _width(text: bytes) -> int:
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
    body: Json = _sound(data, 1, max_depth)
    return body


def _sound(value: Any, depth: int, max_depth: int) -> Any:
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
        return [_sound(item, depth + 1, max_depth) for item in value]
    return {_sound(key, depth, max_depth): _sound(item, depth + 1, max_depth) for key, item in value.items()}


def _too_many_values(max_values: int) -> ApiError:
    message = f"The request body holds more than {max_values} JSON values (--max-values)."
    return ApiError(413, message, code="request_too_large")


def _too_deep(max_depth: int) -> ApiError:
    return ApiError(400, f"The request body is nested more than {max_depth} levels deep (--max-depth).")
