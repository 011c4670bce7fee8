"""JSON to and from a server. orjson does the work; what it refuses, such as a lone surrogate, must not fail a turn."""

import json
from typing import Any

import orjson


def dumps_for_server(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=_plain)
    except orjson.JSONEncodeError:
        # Servers reject a lone surrogate even when it is escaped, so it goes as U+FFFD.
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def loads(data: bytes) -> Any:
    """Raises `ValueError`. An integer past 64 bits comes back as a float; `loads_exactly` keeps it."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads_exactly(data)


def loads_exactly(data: bytes) -> Any:
    try:
        return json.loads(data.decode(errors="replace"))
    except RecursionError as error:
        raise ValueError("JSON is nested too deeply") from error


def _plain(collection: Any) -> Any:
    """The contract takes any mapping or collection."""
    return dict(collection) if hasattr(collection, "keys") else list(collection)
