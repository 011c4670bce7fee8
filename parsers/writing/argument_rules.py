"""Grammar rules for one tool's arguments, in each kind of body."""

import json
import string

from parsers.declaration import CallBody, JsonBody, LiteralBody, PythonBody, TagsBody
from parsers.delimiter import HOLE
from parsers.schema.alternatives import Alternatives
from parsers.schema.walk import Json, Schema
from parsers.writing.layout import fill_holes, stated_type, write_literal
from parsers.writing.members import MemberKey, members_rule
from parsers.writing.regex_tree import Chars, in_quotes, literal, one_of, other_than, repeat, series
from parsers.writing.rules import Detail, Rules, either

_ALL_VALUES: dict[str, list[object]] = {"null": [None], "boolean": [True, False]}
_LETTERS, _WORD = string.ascii_letters + "_", string.ascii_letters + string.digits + "_"
_IDENTIFIER, _BARE_KEY = (one_of(_LETTERS), one_of(_WORD)), (one_of(_WORD + ".-"),) * 2
"""Each is the characters that may begin such a word, and those that may follow."""
_MAX_COUNTED_ITEMS = 64
_UNLIMITED = 1 << 30
_FREE_LEVELS = 4
"""How much deeper values may nest, unchecked, below the levels at which a grammar enforces the schema."""


def arguments_rule(rules: Rules, body: CallBody, schema: Json, allowance: int) -> str:
    """The rule for a tidy schema, in as much detail as fits into `allowance` characters of rules."""
    for detail in rules.details:
        with rules.within(allowance):
            return _arguments(rules, body, schema, detail)
    return _arguments(rules, body, {"type": "object"}, rules.details[-1])


def _arguments(rules: Rules, body: CallBody, schema: Json, detail: Detail) -> str:
    if not isinstance(body, TagsBody | LiteralBody | PythonBody) and (rule := rules.json(schema)):
        return rule
    schemas = Alternatives(schema, rules.spend)
    objects = [node for node in schemas.of(schema) if node["type"] == "object"] or [{}]
    if isinstance(body, TagsBody):
        return rules.rule(either(map(_TagRules(rules, body, schemas, detail).parameters, objects)))
    return rules.rule(either(map(_LiteralRules(rules, body, schemas, detail).arguments, objects)))


def _key(rules: Rules, key: MemberKey, alphabet: tuple[Chars, ...] = _BARE_KEY) -> str:
    """The rule for a declared key, or for any word but the declared ones."""
    return rules.quoted(key) if isinstance(key, str) else rules.regex(other_than(key, *alphabet))


class _TagRules:
    """Builds the rules for tagged parameters."""

    def __init__(self, rules: Rules, body: TagsBody, schemas: Alternatives, detail: Detail) -> None:
        self._rules, self._body, self._schemas, self._detail = rules, body, schemas, detail
        self._json = _LiteralRules(rules, JsonBody(), schemas, detail, "" if body.json_values else body.closer.strip())

    def parameters(self, node: Json) -> str:
        if "{key}" in self._body.closer:
            # No grammar can say that a closer repeats a key that the model made up.
            node = node | {"additionalProperties": False}
        # A string that has no closer takes the separator in, since the lexer cannot tell where it ends.
        separator = self._body.separator and f"({self._rules.markup(self._body.separator)})?"
        return members_rule(self._rules, node, self._parameter, separator, self._detail.orders)

    def _parameter(self, key: MemberKey, schema: Schema) -> str:
        return either(self._typed_parameter(key, node) for node in self._schemas.of(schema) or [{"type": "string"}])

    def _typed_parameter(self, key: MemberKey, node: Json) -> str:
        rules, body = self._rules, self._body
        holes = {"key": _key(rules, key), "type": rules.quoted(stated_type(body, node["type"]))}
        parts = enumerate(HOLE.split(body.opener))
        opener = " ".join(holes[part] if at % 2 else rules.markup(part) for at, part in parts)
        closer = fill_holes(body.closer, key=key) if isinstance(key, str) else body.closer
        if node["type"] == "string" and not body.json_values:
            text = rules.once(rules.raw, node, closer) if closer else rules.once(rules.unclosed, node, body.opener)
            return f"{opener} {text}"
        schema = {**node, "$defs": self._schemas.root.get("$defs", {})} if "$ref" in str(node) else node
        value = rules.json(schema) or self._json.plain(node, level=1)
        # Some templates print these as Python does.
        pythonic = {"null": [rules.quoted(body.null)], "boolean": [] if "enum" in node else ['"True"', '"False"']}
        return f"{opener} {either([value, *pythonic.get(node['type'], [])])} {rules.markup(closer)}"


class _LiteralRules:
    """Builds the rules for values in JSON, in Python, or with bare keys and raw strings."""

    def __init__(self, rules: Rules, body: CallBody, schemas: Alternatives, detail: Detail, closer: str = "") -> None:
        """`closer` is the tag that ends the value, so no string in the value may hold it."""
        self._rules, self._schemas, self._detail, self._closer = rules, schemas, detail, closer
        self._raw_quote = body.quote if isinstance(body, LiteralBody) else None
        self._is_python = isinstance(body, PythonBody)
        self._quotes = "\"'" if self._is_python else '"'
        # At most one space, so that a model cannot stall in whitespace.
        space = repeat(literal(" "), 0, 0 if self._raw_quote else 1)
        self._comma, self._colon = (rules.regex(series(literal(mark), space)) for mark in ",:")
        self._values: dict[tuple[int, int], str] = {}

    def arguments(self, node: Json) -> str:
        if not self._is_python:
            return self._object(node, level=0)

        def keyword(key: MemberKey, schema: Schema) -> str:
            return f'{_key(self._rules, key, _IDENTIFIER)} "=" {self._value(schema, level=1)}'

        return members_rule(self._rules, node, keyword, self._comma, self._detail.orders)

    def plain(self, node: Json, level: int) -> str:
        """The rule for a schema with one `type` and no combinators."""
        rules, kind = self._rules, node["type"]
        if values := node.get("enum") or _ALL_VALUES.get(kind):
            return either(rule for value in values for rule in self._constant(value))
        if kind == "object":
            return self._object(node, level)
        if kind == "array":
            return self._array(node, level)
        if kind != "string":
            return rules.once(rules.number, node)
        if self._raw_quote:
            return f"{rules.markup(self._raw_quote)} {rules.once(rules.raw, node, self._raw_quote)}"
        return either(rules.once(rules.string, node, quote, self._closer) for quote in self._quotes)

    def _value(self, schema: Schema, level: int) -> str:
        """The rule for any schema. Where rules cannot be recursive, each level of nesting gets its own."""
        rules, levels = self._rules, self._detail.levels
        if levels is None:
            if (id(schema), 0) not in self._values:
                self._values[id(schema), 0] = name = rules.reserve()
                rules.define(name, self._any_of(self._schemas.of(schema), level))
            return self._values[id(schema), 0]
        schema = schema if level <= levels else True
        if (id(schema), level) not in self._values:
            nodes = self._schemas.of(schema)
            if level > levels + _FREE_LEVELS:
                nodes = [node for node in nodes if node["type"] not in ("object", "array")]
            self._values[id(schema), level] = rules.rule(self._any_of(nodes, level))
        return self._values[id(schema), level]

    def _any_of(self, nodes: list[Json], level: int) -> str:
        return either(self.plain(node, level) for node in nodes or [{"type": "null"}])

    def _constant(self, value: object) -> list[str]:
        """The rule for each way of writing this value."""
        rules, quote = self._rules, self._raw_quote
        if quote and isinstance(value, str):
            return [f"{rules.markup(quote)} {rules.quoted(value)} {rules.markup(quote)}"]
        if quote:
            return [rules.markup(write_literal(value, quote))]
        as_json = json.dumps(value, ensure_ascii=False)
        if not self._is_python:
            return [rules.quoted(as_json)]
        # A Python string may stand in either kind of quotes.
        return [rules.quoted(text) for text in ([as_json, repr(value)] if isinstance(value, str) else [repr(value)])]

    def _object(self, node: Json, level: int) -> str:
        def member(key: MemberKey, schema: Schema) -> str:
            return f"{self._member_key(key)} {self._colon} {self._value(schema, level + 1)}"

        members = members_rule(self._rules, node, member, self._comma, self._detail.orders, bool(self._raw_quote))
        return f'"{{" {members} "}}"'

    def _member_key(self, key: MemberKey) -> str:
        if self._raw_quote:
            return _key(self._rules, key)
        if isinstance(key, str):
            return either(self._constant(key))
        if not key:
            return self.plain({"type": "string"}, level=0)
        name = other_than(key, *_BARE_KEY)
        return either(self._rules.regex(in_quotes(name, quote)) for quote in self._quotes)

    def _array(self, node: Json, level: int) -> str:
        positions, rest = node.get("prefixItems", []), node.get("items", True)
        least = min(node.get("minItems", 0), _MAX_COUNTED_ITEMS)
        most = min(node.get("maxItems", _UNLIMITED), len(positions) if rest is False else _UNLIMITED)
        spelled = most if most <= _MAX_COUNTED_ITEMS else max(len(positions), least, 1)
        items = f"({self._comma} {self._value(rest, level + 1)})*" if most > spelled else ""
        for index in reversed(range(spelled)):
            item = self._value(positions[index] if index < len(positions) else rest, level + 1)
            items = self._rules.rule(f"({self._comma if index else ''} {item} {items}){'?' if index >= least else ''}")
        return f'"[" {items} "]"'
