"""The text that a run of calls is likely to have around its values, for an engine to draft from. It binds nothing.

An outline is an opener, then free text or any of its parts with a separator between them, then a closer.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from parsers.declaration import Body, Format, LiteralBody, PythonBody, TagsBody
from parsers.header import HOLE
from parsers.schema.types import JSON_TYPES, SchemaTypes
from parsers.writing.layout import Layout, fill_holes, layouts, stated_type
from parsers.writing.schemas import Json

MOST_MEMBERS = 512
"""Of all tools together, so that the cost is bounded. Later tools get only their names."""
DEEPEST = 4
LONGEST_NAME = 128


class _Notation(NamedTuple):
    quote: str
    comma: str
    has_bare_keys: bool = False


_JSON = _Notation('"', ", ")


def build_outline(format: Format, tools: Mapping[str, Json]) -> Json:
    """`tools` has each tool's schema, which need not be valid."""
    layout, arguments = next(layouts(format)), _Arguments(format.calls[0].call.body)
    calls = [
        _call(layout, name, arguments.of(SchemaTypes(schema))) for name, schema in tools.items() if _is_plain(name)
    ]
    return {"opener": layout.opening, "parts": calls, "separator": layout.separator or "", "closer": layout.closing}


def _call(layout: Layout, name: str, arguments: Json) -> Json:
    """A call's id or index is free text, so what follows it is a part of its own."""
    *leads, before = HOLE.split(layout.before.replace("{name}", name))[::2]
    call = _between(before, arguments, HOLE.split(layout.after.replace("{name}", name))[0])
    for lead in reversed(leads):
        call = {"opener": lead, "parts": [call | {"required": True}]}
    return call


class _Arguments:
    """Outlines of one request's arguments, in one kind of body."""

    def __init__(self, body: Body) -> None:
        self._body, self._allowance = body, MOST_MEMBERS
        self._notation = _Notation(body.quote, ",", has_bare_keys=True) if isinstance(body, LiteralBody) else _JSON

    def of(self, shape: SchemaTypes) -> Json:
        body = self._body
        if isinstance(body, TagsBody):
            members = {key: self._parameter(body, key, shape.member(key)) for key in self._keys(shape)}
            return _listed(members, shape, body.separator)
        if isinstance(body, PythonBody):
            members = {key: _between(f"{key}=", self._value(shape.member(key), 1)) for key in self._keys(shape)}
            return _listed(members, shape, _JSON.comma)
        return self._object(shape, 0)

    def _parameter(self, body: TagsBody, key: str, shape: SchemaTypes) -> Json:
        kind = _likeliest_kind(shape)
        value = {} if kind == "string" and not body.json_values else self._value(shape, 1)
        return _between(
            fill_holes(body.opener, key=key, type=stated_type(body, kind)), value, fill_holes(body.closer, key=key)
        )

    def _value(self, shape: SchemaTypes, depth: int) -> Json:
        kind, (quote, comma, _) = _likeliest_kind(shape), self._notation
        if kind == "string":
            return {"opener": quote, "closer": quote}
        if kind == "object" and depth < DEEPEST:
            return self._object(shape, depth)
        if kind == "array" and depth < DEEPEST:
            item = self._value(shape.item(0), depth + 1)
            return {"opener": "[", "parts": [item] if item else [], "separator": comma, "closer": "]"}
        return {}

    def _object(self, shape: SchemaTypes, depth: int) -> Json:
        is_bare, members = self._notation.has_bare_keys, {}
        for key in sorted(self._keys(shape), key=str.lower) if is_bare else self._keys(shape):
            label = f"{key}:" if is_bare else f"{json.dumps(key, ensure_ascii=False)}: "
            members[key] = _between(label, self._value(shape.member(key), depth + 1))
        return _between("{", _listed(members, shape, self._notation.comma), "}")

    def _keys(self, shape: SchemaTypes) -> list[str]:
        keys = list(filter(_is_plain, shape.keys))[: self._allowance] if self._allowance else []
        self._allowance -= len(keys)
        return keys


def _listed(members: Mapping[str, Json], shape: SchemaTypes, separator: str) -> Json:
    parts = [member | {"required": key in shape.required} for key, member in members.items()]
    return {"parts": parts, "separator": separator}


def _between(before: str, inner: Json, after: str = "") -> Json:
    return inner | {"opener": before + inner.get("opener", ""), "closer": inner.get("closer", "") + after}


def _likeliest_kind(shape: SchemaTypes) -> str:
    return next((kind for kind in JSON_TYPES if kind in shape.kinds and kind != "null"), "null")


def _is_plain(name: str) -> bool:
    return len(name) <= LONGEST_NAME and name.isprintable()
