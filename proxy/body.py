"""A request body becomes a JSON object that the rest of the proxy can trust.

It is not too deep, its numbers are finite and exact, and its strings encode as UTF-8. The content type is not looked
at: people leave it out, and `curl -d` calls JSON a form.
"""

import asyncio
import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from engine_adapter.contract import Json
from proxy.errors import ApiError

T = TypeVar("T")

_LARGE_BYTES = 128 * 1024
_SURROGATE = re.compile("[\ud800-\udfff]")


def loads(raw: bytes) -> Any:
    """The standard parser, unlike orjson, takes a byte-order mark and lone surrogates, and keeps long integers exact.

    The hook changes nothing, but it is Python: after each object, a thread can hand the interpreter back.
    """
    return json.loads(raw, object_hook=lambda fields: fields)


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


async def without_stalling(size: int, work: Callable[[], T]) -> T:
    """Work on a large body goes to a thread, so that other streams keep moving."""
    return await asyncio.to_thread(work) if size > _LARGE_BYTES else work()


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
