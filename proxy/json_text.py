"""Text and JSON that a model or a client wrote, made fit for a library that takes only UTF-8."""

import json
from typing import Any, NoReturn


def as_utf8(text: str) -> str:
    """Half of a surrogate pair becomes a question mark."""
    return text.encode(errors="replace").decode()


def loads_utf8(text: str) -> Any:
    """NaN and the infinities, which are not JSON, are refused."""
    value = json.loads(text, parse_constant=_refuse)
    if "\\ud" in text or "\\uD" in text or not text.isascii():
        return json.loads(as_utf8(json.dumps(value, ensure_ascii=False)))
    return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def same_json(one: str, other: str) -> bool:
    """Integers are kept as text, since Python refuses to read very long ones."""
    return bool(json.loads(one, parse_int=str.encode) == json.loads(other, parse_int=str.encode))
