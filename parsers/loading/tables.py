"""Building a declaration from the tables of TOML or JSON. Every key must be known, and every value well typed."""

from collections.abc import Iterable
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from parsers.declaration import Format

_TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    float: "a fraction",
    list: "an array",
    dict: "a table",
    NoneType: "null",
}


class FormatError(ValueError):
    """What is wrong with a declaration, and at which key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)


def format_from(table: object) -> Format:
    format: Format = _build_value(Format, table, "")
    return format


def key_in(table: str, name: str) -> str:
    return f"{table}.{name}" if table else name


def advice(written: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or else lists them all."""
    choices = list(choices)
    meant = get_close_matches(written.lower(), choices, 1, 0.7)
    return f"Did you mean {meant[0]}?" if meant else f"Choose from {', '.join(choices)}."


def _build_value(declared: Any, value: Any, key: str) -> Any:
    """Convert `value` to the annotation `declared`. `key` is its place in the file, for error messages."""
    options = get_args(declared) if isinstance(declared, UnionType) else (declared,)
    # TOML has no null, so false stands for it.
    if NoneType in options and (value is None or value is False):
        return None
    first, *others = (option for option in options if option is not NoneType)
    if is_dataclass(first):
        return _build_dataclass(_body_class([first, *others], value, key) if others else first, value, key)
    if get_origin(first) is tuple:
        items = enumerate(_require_type(list, value, key))
        return tuple(_build_value(get_args(first)[0], item, f"{key}[{at}]") for at, item in items)
    if get_origin(first) is Literal:
        return _require_one_of(get_args(first), value, key)
    return _require_type(first, value, key)


def _build_dataclass(declared: Any, table: Any, key: str) -> Any:
    known = {field.name: field for field in fields(declared)}
    for name in _require_type(dict, table, key):
        if name not in known:
            raise FormatError(key_in(key, name), f"unknown key. {_advice_for_key(name, known)}")
    for name, field in known.items():
        if field.default is MISSING and name not in table:
            raise FormatError(key_in(key, name), "this key is missing")
    return declared(**{name: _build_value(known[name].type, value, key_in(key, name)) for name, value in table.items()})


def _advice_for_key(name: str, known: Iterable[str]) -> str:
    if name in {field.name for field in fields(Format)}:
        return "It belongs at the top of the file, before any [table]."
    return advice(name, known)


def _body_class(bodies: list[Any], table: Any, key: str) -> Any:
    by_kind = {body.kind: body for body in bodies}
    if "kind" not in _require_type(dict, table, key):
        raise FormatError(key_in(key, "kind"), f"this key is missing. Choose from {', '.join(by_kind)}.")
    return by_kind[_require_one_of(tuple(by_kind), table["kind"], key_in(key, "kind"))]


def _require_one_of(choices: tuple[str, ...], value: Any, key: str) -> Any:
    if _require_type(str, value, key) not in choices:
        raise FormatError(key, f"unknown value {value!r}. {advice(value, choices)}")
    return value


def _require_type(expected: type, value: Any, key: str) -> Any:
    if type(value) is not expected:
        hint = ". Put its heading in double brackets" if (expected, type(value)) == (list, dict) else ""
        found = _TYPE_NAMES.get(type(value), "a date or a time")
        raise FormatError(key, f"expected {_TYPE_NAMES[expected]}, not {found}{hint}")
    return value
