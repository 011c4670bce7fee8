"""Grammar rules for one tool's arguments, in each kind of body."""

import re
from collections.abc import Callable

from llguidance import regex_to_lark

from parsers.declaration import Body, LiteralBody, PythonBody, TagsBody
from parsers.header import HOLE
from parsers.shape import Schema
from parsers.writing.lark import ANY_TEXT, Lark, either, quoted
from parsers.writing.layout import fill, stated_type, write_arguments
from parsers.writing.schemas import Json, alternatives

_FORMATS = {
    "date": r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ALL_VALUES: dict[str, list[object]] = {"null": [None], "boolean": [True, False]}
_IDENTIFIER = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_BARE_KEY = r"/[A-Za-z0-9_.\-]{1,64}/"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}
_MOST_COUNTED_ITEMS = 64

Key = str | tuple[str, ...]
"""A declared key, or else any key but these."""


def arguments_rule(lark: Lark, body: Body, schema: Json) -> str:
    """`schema` is an expressible one."""
    if not isinstance(body, TagsBody | LiteralBody | PythonBody):
        return lark.json(schema)
    objects = [node for node in alternatives(schema, schema) if node["type"] == "object"] or [{}]
    if isinstance(body, TagsBody):
        return either(map(_Tags(lark, body, schema).parameters, objects))
    return either(map(_Literals(lark, body, schema).arguments, objects))


def _members(lark: Lark, node: Json, member: Callable[[Key, Schema], str], comma: str, sort: bool = False) -> str:
    """The declared members in order, each optional one skippable. Then others, if invited or if none is declared."""
    required, declared = node.get("required", ()), node.get("properties", {})
    others = node.get("additionalProperties", True)
    properties = {key: value for key, value in declared.items() if value is not False}
    properties |= {key: others for key in required if key not in properties}
    first = later = '""'
    if others is not False and ("additionalProperties" in node or not declared):
        free = lark.rule(member((*declared, *required), others))
        later = lark.rule(f"({comma} {free})*")
        first = lark.rule(f"({free} {later})?")
    for key in reversed(sorted(properties, key=str.lower) if sort else properties):
        rule = f"{lark.rule(member(key, properties[key]))} {later}"
        first, later = (
            lark.rule(rule if key in required else either([rule, first])),
            lark.rule(f"{comma} {rule}" if key in required else either([f"{comma} {rule}", later])),
        )
    return first


def _key(lark: Lark, key: Key, any_key: str = _BARE_KEY) -> str:
    if isinstance(key, str):
        return quoted(key)
    return lark.terminal(f"{any_key} & ~{either(map(quoted, key))}") if key else any_key


def _raw_text(node: Json) -> str:
    """A terminal expression for a string that is written with no escapes."""
    if "enum" in node:
        return either(map(quoted, node["enum"]))
    parts = []
    if pattern := node.get("pattern"):
        start, end = "" if pattern.startswith("^") else "(?s:.*)", "" if pattern.endswith("$") else "(?s:.*)"
        unanchored = re.sub(r"(?<![\\\[])\^|(?<!\\)\$(?![^\[]*\])", "", pattern)
        parts.append(f"/{start}(?:{regex_to_lark(unanchored, 'dw')}){end}/")
    if node.get("format") in _FORMATS:
        parts.append(f"/{regex_to_lark(_FORMATS[node['format']])}/")
    if "minLength" in node or "maxLength" in node:
        parts.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
    return " & ".join(parts) or ANY_TEXT


class _Tags:
    def __init__(self, lark: Lark, body: TagsBody, root: Json) -> None:
        self._lark, self._body, self._root = lark, body, root

    def parameters(self, node: Json) -> str:
        if "{key}" in self._body.closer:
            # No grammar can say that a closer repeats a key that the model made up.
            node = node | {"additionalProperties": False}
        # A string that has no closer takes the separator in, since the lexer cannot tell where it ends.
        separator = self._body.separator and f"({self._lark.markup(self._body.separator)})?"
        return _members(self._lark, node, self._parameter, separator)

    def _parameter(self, key: Key, schema: Schema) -> str:
        return either(self._spelled(key, node) for node in alternatives(schema, self._root) or [{"type": "string"}])

    def _spelled(self, key: Key, node: Json) -> str:
        lark, body = self._lark, self._body
        holes = {"key": _key(lark, key), "type": quoted(stated_type(body, node["type"]))}
        parts = enumerate(HOLE.split(body.opener))
        opener = " ".join(holes[part] if at % 2 else lark.markup(part) for at, part in parts)
        closer = fill(body.closer, key=key) if isinstance(key, str) else body.closer
        if node["type"] == "string" and not body.json_values:
            text = _raw_text(node)
            return f"{opener} {lark.up_to(closer, text) if closer else self._unclosed(text)}"
        value = lark.json({**node, "$defs": self._root.get("$defs", {})} if "$ref" in str(node) else node)
        # Some templates print these as Python does.
        pythonic = {"null": [quoted(body.null)], "boolean": ['"True"', '"False"'] * ("enum" not in node)}
        return f"{opener} {either([value, *pythonic.get(node['type'], [])])} {lark.markup(closer)}"

    def _unclosed(self, text: str) -> str:
        """Text that the next marker ends. The lexer cannot back out of a spelled one, so the text must not begin it."""
        spelled, _ = self._lark.split_at_token(self._body.opener)
        return self._lark.terminal(f"({text}) & ~({ANY_TEXT} {quoted(spelled[0])} {ANY_TEXT})" if spelled else text)


class _Literals:
    def __init__(self, lark: Lark, body: LiteralBody | PythonBody, root: Json) -> None:
        self._lark, self._body, self._root = lark, body, root
        self._quote = body.quote if isinstance(body, LiteralBody) else None
        self._comma = '","' if self._quote else "/, ?/"
        self._rules: dict[int, str] = {}

    def arguments(self, node: Json) -> str:
        if self._quote:
            return self._object(node)

        def keyword(key: Key, schema: Schema) -> str:
            return f'{_key(self._lark, key, _IDENTIFIER)} "=" {self._value(schema)}'

        return _members(self._lark, node, keyword, self._comma)

    def _value(self, schema: Schema) -> str:
        if id(schema) not in self._rules:
            self._rules[id(schema)] = name = self._lark.reserve()
            nodes = alternatives(schema, self._root) or [{"type": "null"}]
            self._lark.define(name, either(map(self._plain, nodes)))
        return self._rules[id(schema)]

    def _plain(self, node: Json) -> str:
        if node["type"] == "string":
            return self._string(node)
        if values := node.get("enum") or _ALL_VALUES.get(node["type"]):
            written = (write_arguments(self._body, {"_": value}) for value in values)
            return either(self._lark.markup(text[3:-1] if self._quote else text[2:]) for text in written)
        if node["type"] in ("object", "array"):
            return self._object(node) if node["type"] == "object" else self._array(node)
        return self._lark.json({key: node[key] for key in node if "$ref" not in str(node[key])})

    def _string(self, node: Json) -> str:
        lark = self._lark
        if self._quote:
            return f"{lark.markup(self._quote)} {lark.up_to(self._quote, _raw_text(node))}"
        if "enum" in node:
            single = either(quoted(repr(value)) for value in node["enum"])
        elif node.keys() & _STRING_KEYWORDS:
            single = lark.terminal(rf""""'" ({_raw_text(node)} & /[^'\\\x00-\x1f]*/) "'" """)
        else:
            single = _SINGLE_QUOTED
        return either(
            [lark.json({key: node[key] for key in node.keys() & {"type", "enum", *_STRING_KEYWORDS}}), single]
        )

    def _object(self, node: Json) -> str:
        def member(key: Key, schema: Schema) -> str:
            if self._quote:
                return f'{_key(self._lark, key)} ":" {self._value(schema)}'
            return f"{self._quoted_key(key)} /: ?/ {self._value(schema)}"

        return f'"{{" {_members(self._lark, node, member, self._comma, sort=bool(self._quote))} "}}"'

    def _quoted_key(self, key: Key) -> str:
        if isinstance(key, str):
            return self._string({"type": "string", "enum": [key]})
        if not key:
            return self._string({"type": "string"})
        name = _key(self._lark, key)
        return either(self._lark.terminal(f"{mark} {name} {mark}") for mark in map(quoted, "'\""))

    def _array(self, node: Json) -> str:
        positions, rest = node.get("prefixItems", []), node.get("items", True)
        least = min(node.get("minItems", 0), _MOST_COUNTED_ITEMS)
        most = min(node.get("maxItems", 1 << 30), len(positions) if rest is False else 1 << 30)
        spelled = most if most <= _MOST_COUNTED_ITEMS else max(len(positions), least, 1)
        items = f"({self._comma} {self._value(rest)})*" if most > spelled else ""
        for index in reversed(range(spelled)):
            item = self._value(positions[index] if index < len(positions) else rest)
            items = self._lark.rule(f"({self._comma if index else ''} {item} {items}){'?' if index >= least else ''}")
        return f'"[" {items} "]"'
