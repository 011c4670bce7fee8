"""Whether a whole text is JSON that needs no mending. Most is, and the standard parser says so far sooner than ours."""

import json
from typing import NoReturn

from parsers.shape import Shape, kind_of

DEEPEST = 128
"""How far values may nest."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_parse = json.JSONDecoder(parse_constant=_refuse).decode


def is_fitting_json(text: str, shape: Shape, depth: int = 0) -> bool:
    try:
        return _fits(_parse(text), shape, depth)
    except (ValueError, RecursionError):
        return False


def _fits(value: object, shape: Shape, depth: int) -> bool:
    if isinstance(value, str):
        return shape.takes_any_string or shape.takes_string(value)
    if kind_of(value) not in shape.kinds:
        return False
    if isinstance(value, dict):
        return depth < DEEPEST and all(_fits(each, shape.member(key), depth + 1) for key, each in value.items())
    if isinstance(value, list):
        return depth < DEEPEST and all(_fits(each, shape.item(at), depth + 1) for at, each in enumerate(value))
    return True
