"""JSON that a client or a model wrote. No number in it may change, and half of a surrogate pair may fail nothing."""

import json
from typing import Any, NoReturn

import orjson

from proxy.offload import cancellation_point


def loads(raw: bytes) -> Any:
    """The standard parser, unlike orjson, takes a byte-order mark and lone surrogates, and keeps long integers exact.

    The hook changes nothing, but it is Python: after each object, a thread can hand the interpreter back, or stop.
    """
    return json.loads(raw, object_hook=_unchanged)


def _unchanged(fields: object) -> object:
    cancellation_point()
    return fields


def dumps(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return orjson.dumps(_spelled_out(value))


def verbatim(json_text: str) -> orjson.Fragment:
    """JSON text for `dumps` to embed as it is."""
    return orjson.Fragment(json_text.encode(errors="backslashreplace"))


def _spelled_out(value: object) -> object:
    """orjson refuses integers past 64 bits and lone surrogates. The standard encoder writes both."""
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelled_out(item) for item in value]
    return orjson.Fragment(json.dumps(value)) if isinstance(value, str | int) else value


def as_utf8(text: str) -> str:
    """For a library that takes only UTF-8: half of a surrogate pair becomes a question mark."""
    return text.encode(errors="replace").decode()


def loads_utf8(text: str) -> Any:
    """For the same libraries. NaN and the infinities, which are not JSON, are refused."""
    value = json.loads(text, parse_constant=_refuse)
    if "\\ud" in text or "\\uD" in text or not text.isascii():
        return json.loads(as_utf8(json.dumps(value, ensure_ascii=False)))
    return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def same_json(one: str, other: str) -> bool:
    """Integers are kept as text, since Python refuses to read very long ones."""
    return bool(json.loads(one, parse_int=str.encode) == json.loads(other, parse_int=str.encode))
