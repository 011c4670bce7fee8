"""The text that calls are likely to have around their values, for the engine to draft from. It constrains nothing.

An outline is an opener, then free text or any of its parts with a separator between them, then a closer.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from parsers.declaration import CallBody, Format, LiteralBody, PythonBody, TagsBody
from parsers.delimiter import HOLE
from parsers.schema.types import JSON_TYPES, SchemaTypes
from parsers.schema.walk import Json
from parsers.writing.layout import Layout, fill_holes, layouts, stated_type

MAX_MEMBERS = 512
"""The members outlined for all tools together, which bounds the cost. Later tools get only their names."""
_MAX_DEPTH = 4
_MAX_NAME_LENGTH = 128


class _Punctuation(NamedTuple):
    """How strings, commas and keys are written in a body's values."""

    quote: str
    comma: str
    has_bare_keys: bool = False


_JSON = _Punctuation('"', ", ")


def build_outline(format: Format, tools: Mapping[str, Json]) -> Json:
    """The outline of a section of calls to `tools`, which has each tool's schema. A schema need not be valid."""
    layout, arguments = next(layouts(format)), _ArgumentOutlines(format.calls[0].call.body)
    calls = [
        _call(layout, name, arguments.of(SchemaTypes(schema))) for name, schema in tools.items() if _is_plain(name)
    ]
    return {"opener": layout.opening, "parts": calls, "separator": layout.separator or "", "closer": layout.closing}


def _call(layout: Layout, name: str, arguments: Json) -> Json:
    """A call's id or index is free text, so what follows it is a part of its own."""
    *leads, before = HOLE.split(layout.before.replace("{name}", name))[::2]
    call = _enclose(before, arguments, HOLE.split(layout.after.replace("{name}", name))[0])
    for lead in reversed(leads):
        call = {"opener": lead, "parts": [call | {"required": True}]}
    return call


class _ArgumentOutlines:
    """Builds the outlines of one request's arguments, in one kind of body."""

    def __init__(self, body: CallBody) -> None:
        self._body, self._allowance = body, MAX_MEMBERS
        self._punctuation = (
            _Punctuation(body.quote, ",", has_bare_keys=True) if isinstance(body, LiteralBody) else _JSON
        )

    def of(self, types: SchemaTypes) -> Json:
        body = self._body
        if isinstance(body, TagsBody):
            members = {key: self._parameter(body, key, types.member(key)) for key in self._keys(types)}
            return _member_list(members, types, body.separator)
        if isinstance(body, PythonBody):
            members = {key: _enclose(f"{key}=", self._value(types.member(key), 1)) for key in self._keys(types)}
            return _member_list(members, types, _JSON.comma)
        return self._object(types, 0)

    def _parameter(self, body: TagsBody, key: str, types: SchemaTypes) -> Json:
        kind = _likeliest_kind(types)
        value = {} if kind == "string" and not body.json_values else self._value(types, 1)
        return _enclose(
            fill_holes(body.opener, key=key, type=stated_type(body, kind)), value, fill_holes(body.closer, key=key)
        )

    def _value(self, types: SchemaTypes, depth: int) -> Json:
        kind, (quote, comma, _) = _likeliest_kind(types), self._punctuation
        if kind == "string":
            return {"opener": quote, "closer": quote}
        if kind == "object" and depth < _MAX_DEPTH:
            return self._object(types, depth)
        if kind == "array" and depth < _MAX_DEPTH:
            item = self._value(types.item(0), depth + 1)
            return {"opener": "[", "parts": [item] if item else [], "separator": comma, "closer": "]"}
        return {}

    def _object(self, types: SchemaTypes, depth: int) -> Json:
        is_bare, members = self._punctuation.has_bare_keys, {}
        for key in sorted(self._keys(types), key=str.lower) if is_bare else self._keys(types):
            label = f"{key}:" if is_bare else f"{json.dumps(key, ensure_ascii=False)}: "
            members[key] = _enclose(label, self._value(types.member(key), depth + 1))
        return _enclose("{", _member_list(members, types, self._punctuation.comma), "}")

    def _keys(self, types: SchemaTypes) -> list[str]:
        keys = list(filter(_is_plain, types.keys))[: self._allowance] if self._allowance else []
        self._allowance -= len(keys)
        return keys


def _member_list(members: Mapping[str, Json], types: SchemaTypes, separator: str) -> Json:
    parts = [member | {"required": key in types.required} for key, member in members.items()]
    return {"parts": parts, "separator": separator}


def _enclose(before: str, inner: Json, after: str = "") -> Json:
    return inner | {"opener": before + inner.get("opener", ""), "closer": inner.get("closer", "") + after}


def _likeliest_kind(types: SchemaTypes) -> str:
    return next((kind for kind in JSON_TYPES if kind in types.kinds and kind != "null"), "null")


def _is_plain(name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and name.isprintable()
