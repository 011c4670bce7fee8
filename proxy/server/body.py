"""A request body becomes a JSON object that the rest of the proxy can trust.

It is not too deep, its numbers are finite and exact, and its strings encode as UTF-8. The content type is not looked
at: people leave it out, and `curl -d` calls JSON a form.
"""

import math
import re
from typing import Any

from aiohttp import web

from engine_adapter.contract import Json
from proxy.errors import ApiError
from proxy.json_text import loads

BYTES = web.RequestKey("body", bytes)
"""The body, with its `Content-Encoding` undone. `request.read()` gives it as it was sent."""

_SURROGATE = re.compile("[\ud800-\udfff]")


def parse(raw: bytes, max_depth: int) -> Json:
    try:
        data = loads(raw)
    except RecursionError:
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
    if kind is list:
        return [_sound(item, depth + 1, max_depth) for item in value]
    return {_sound(key, depth, max_depth): _sound(item, depth + 1, max_depth) for key, item in value.items()}


def _too_deep(max_depth: int) -> ApiError:
    return ApiError(400, f"The request body is nested more than {max_depth} levels deep (--max-depth).")
