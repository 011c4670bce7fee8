"""Checks on a complete JSON text. Python's own parser makes them much faster than our readers could."""

import json
from typing import Any, NoReturn

from parsers.schema.types import SchemaTypes, kind_of

MAX_DEPTH = 128
"""How far values may nest."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _dict_without_loss(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs) and any(members[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return members


_parse_prefix = json.JSONDecoder(parse_constant=_refuse).raw_decode
# Numbers stay as written, since Python refuses very long ones and takes 1 for true.
_parse_strictly = json.JSONDecoder(
    parse_constant=_refuse, parse_int=str.encode, parse_float=str.encode, object_pairs_hook=_dict_without_loss
).decode


def members_of(text: str) -> dict[str, Any] | None:
    """The members of a JSON object. None if the text is not one, or if a key has two different values."""
    try:
        members = _parse_strictly(text)
    except (ValueError, RecursionError):
        return None
    return members if isinstance(members, dict) else None


def fitting_prefix(text: str, types: SchemaTypes, depth: int = 0) -> str:
    """The JSON value that the text begins with if it needs no repair, as is usual, and otherwise the empty string."""
    try:
        value, end = _parse_prefix(text)
        return text[:end] if _fits(value, types, depth) else ""
    except (ValueError, RecursionError):
        return ""


def _fits(value: object, types: SchemaTypes, depth: int) -> bool:
    if isinstance(value, str):
        return types.takes_any_string or types.takes_string(value)
    if kind_of(value) not in types.kinds:
        return False
    if isinstance(value, dict):
        return depth < MAX_DEPTH and all(_fits(each, types.member(key), depth + 1) for key, each in value.items())
    if isinstance(value, list):
        return depth < MAX_DEPTH and all(_fits(each, types.item(at), depth + 1) for at, each in enumerate(value))
    return True
