"""Reading and writing JSON, for the proxy and the adapters alike.

orjson does the work. It cannot handle an integer past 64 bits or a lone surrogate, and clients and models write both.
Neither may fail a request, so the standard library takes over for them.
"""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import orjson

Json = dict[str, Any]


def dumps(value: object) -> bytes:
    """Write compact JSON. Any mapping or collection is taken, and a lone surrogate is written as an escape."""
    return _dumps(value, json.dumps)


def dumps_for_server(value: object) -> bytes:
    """As `dumps`, but a lone surrogate becomes U+FFFD, because servers reject even an escaped one."""
    return _dumps(value, _without_lone_surrogates)


def verbatim_json(json_text: str) -> orjson.Fragment:
    """Wrap text that is already JSON, so that `dumps` embeds it as it is."""
    return orjson.Fragment(json_text.encode(errors="backslashreplace"))


def loads(data: bytes) -> Any:
    """Parse what a server sent. An integer past 64 bits may become a float. Raises only `ValueError`."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads_exactly(data.decode(errors="replace"))


class NestedTooDeeply(ValueError):
    """The JSON has more levels than Python's parser can follow."""


def loads_exactly(data: bytes | str, object_hook: Callable[[Json], Json] | None = None) -> Any:
    """Slower than `loads`, but it keeps integers exact and takes a byte-order mark. Raises only `ValueError`."""
    try:
        return json.loads(data, object_hook=object_hook)
    except RecursionError as error:
        raise NestedTooDeeply("JSON is nested too deeply") from error


def loads_utf8(text: str) -> Any:
    """Parse for a library that takes only UTF-8 and standard JSON: apply `as_utf8`, and refuse NaN and infinity."""
    value = json.loads(text, parse_constant=_refuse)
    if "\\ud" in text or "\\uD" in text or not text.isascii():
        return json.loads(as_utf8(json.dumps(value, ensure_ascii=False)))
    return value


def as_utf8(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot hold, with a question mark."""
    return text.encode(errors="replace").decode()


def same_json(one: str, other: str) -> bool:
    """Whether two texts hold the same value. Integers are compared as text, since Python refuses very long ones."""
    return bool(json.loads(one, parse_int=str.encode) == json.loads(other, parse_int=str.encode))


def _dumps(value: object, write_string: Callable[[str], str]) -> bytes:
    try:
        return orjson.dumps(value, default=_as_builtin)
    except orjson.JSONEncodeError:
        return _write_piecewise(value, write_string)


def _as_builtin(collection: Any) -> Any:
    return dict(collection) if isinstance(collection, Mapping) else list(collection)


def _write_piecewise(value: object, write_string: Callable[[str], str]) -> bytes:
    """Write what orjson refused. `json.dumps` alone could not embed a `verbatim_json`.

    The loops are not comprehensions, which before Python 3.12 would halve the depth that the stack allows.
    """
    if type(value) is int:  # First, since a prompt may have a million of them.
        return b"%d" % value
    if isinstance(value, str):
        return write_string(value).encode()
    members = []
    if isinstance(value, Mapping):
        for key, item in value.items():
            members.append(write_string(str(key)).encode() + b":" + _write_piecewise(item, write_string))
        return b"{%b}" % b",".join(members)
    if isinstance(value, Collection):
        for item in value:
            members.append(_write_piecewise(item, write_string))
        return b"[%b]" % b",".join(members)
    return orjson.dumps(value)


def _without_lone_surrogates(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
