"""Rewriting a JSON Schema for a grammar engine. Each rewrite may be validated against the original afterwards."""

import json
import math
from collections.abc import Callable, Mapping
from hashlib import sha256
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached
from llguidance import LLMatcher

from parsers.schema.strict_syntax import map_schemas, standard_pattern
from parsers.schema.types import JSON_TYPES, Schema, resolve_ref

Json = dict[str, Any]
LARK_KEYWORD = "x-lark"
"""Our own keyword: a Lark grammar that a string must follow."""
RUST_PATTERNS_KEYWORD = "x-rust-patterns"
"""Our own keyword, at the root: patterns are in the syntax of Rust's engine, not of JavaScript's."""
COMMON_FORMATS = ("date", "date-time", "time", "uuid")
"""Those that every server's grammar for a schema holds a string to."""

_ONE = ("items", "additionalProperties")
_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_STRUCTURE = {"type", "properties", "required", "enum", "const", "$ref", *_ONE, *_LIST}
_RANGE = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength")
_BOUNDS = {*_RANGE, *_COUNTS}
_FINE_POINTS = {"pattern", "format", "multipleOf", "patternProperties", "minProperties", "maxProperties"}
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("required", "enum", *_LIST), (list,)),
    **dict.fromkeys(("$ref", "pattern", "format", LARK_KEYWORD), (str,)),
    **dict.fromkeys((*_RANGE, "multipleOf"), (int, float)),
    **dict.fromkeys((*_COUNTS, "minProperties", "maxProperties"), (int,)),
    **dict.fromkeys(_ONE, (dict, bool)),
}
_NAMES_KEYS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "anyOf", "oneOf", "allOf"}
_CACHED_BYTES = 8 * 2**20

# At most one space after a comma or a colon, so that a model cannot stall in whitespace.
_GUIDANCE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": True}


def for_guidance(schema: Json) -> str:
    return json.dumps({**schema, "x-guidance": _GUIDANCE}, ensure_ascii=False)


def expressible_schema(schema: Json) -> Json:
    """As much of the schema as a grammar can hold, with its references gathered in `$defs`."""
    return dict(json.loads(_expressible(json.dumps(schema))))


def expressible_arguments(tools: Mapping[str, Json]) -> dict[str, Json]:
    """The same for each tool's parameters. No two tools' definitions share a name."""
    schemas = [tidy_arguments(schema, prefix=f"t{at}_") for at, schema in enumerate(tools.values())]
    return dict(zip(tools, _fitted(schemas), strict=True))


def tidy_arguments(schema: Json, prefix: str = "d") -> Json:
    """A tool's parameters with only keywords that make sense, and with its references gathered in `$defs`."""
    return _gathered(_as_arguments(schema), prefix)


def has_grammar(schema: Json) -> bool:
    return LARK_KEYWORD in json.dumps(schema) and without_grammars(schema) != schema


def has_rare_format(schema: Json) -> bool:
    return without_rare_formats(schema) != schema


def without_rare_formats(schema: Json) -> Json:
    return map_schemas(
        schema, lambda each: {key: each[key] for key in each if key != "format" or each[key] in COMMON_FORMATS}
    )


def without_grammars(schema: Json) -> Json:
    plain: Json = _mapped(schema, lambda node: {key: node[key] for key in node if key != LARK_KEYWORD})
    return plain


@cached(LRUCache(_CACHED_BYTES, lambda text: len(text) + 256), lambda text: sha256(text.encode()).digest(), Lock())
def _expressible(text: str) -> str:
    return json.dumps(_fitted([_gathered(json.loads(text), prefix="d")])[0])


def _as_arguments(schema: Json) -> Json:
    """An empty `properties` is how clients say that a tool takes nothing. Deeper down, it is any object."""
    takes_nothing = schema.get("properties") == {} and not schema.get("required") and not _NAMES_KEYS & schema.keys()
    return {**schema, "type": "object"} | ({"additionalProperties": False} if takes_nothing else {})


def _fitted(schemas: list[Json]) -> list[Json]:
    """Starting the compiler costs more than a usual schema does, so many are tried at once."""
    if not schemas or _compiles(*schemas):
        return schemas
    if len(schemas) == 1:
        return [_loosened(schemas[0])]
    size = math.isqrt(len(schemas))
    return [schema for at in range(0, len(schemas), size) for schema in _fitted(schemas[at : at + size])]


def _loosened(schema: Json) -> Json:
    """Give up only those fine points that the engine refuses, each on its own; then bounds too; then structure."""
    for loosen in (_without_refused, lambda node: {key: node[key] for key in node if key in _STRUCTURE}):
        loosened: Json = _mapped(schema, loosen)
        if _compiles(loosened):
            return loosened
    return {"type": schema["type"]} if "type" in schema else {}


def _compiles(*schemas: Json) -> bool:
    return not LLMatcher.validate_grammar("start: " + " | ".join(f"%json {for_guidance(each)}" for each in schemas))


def _without_refused(node: Json) -> Json:
    scalar = {key: node[key] for key in node if key in _BOUNDS | _FINE_POINTS | {"type"}}
    is_held = not node.keys() & _FINE_POINTS or _compiles(scalar)
    return node if is_held else {key: node[key] for key in node if key not in _FINE_POINTS}


def _gathered(root: Json, prefix: str) -> Json:
    names: dict[str, str] = {}

    def tidy(node: Json) -> Json:
        node = {key: node[key] for key in node if _is_usable(key, node[key])}
        if "$ref" in node:
            node["$ref"] = "#/$defs/" + names.setdefault(node["$ref"], f"{prefix}{len(names)}")
        if "pattern" in node:
            node["pattern"] = standard_pattern(node["pattern"])
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        # A model left free to invent keys may never stop, and the tool would not read them.
        declares_all = node.get("properties") and set(node.get("required", ())) <= node["properties"].keys()
        if declares_all and not combines and "patternProperties" not in node:
            node.setdefault("additionalProperties", False)
        return node

    combines = '"allOf"' in json.dumps(root) or _extends(root)
    schema, definitions = _mapped(root, tidy, into_definitions=False), dict[str, Schema]()
    while len(definitions) < len(names):
        reference, name = list(names.items())[len(definitions)]
        definitions[name] = _mapped(resolve_ref(reference, root), tidy, into_definitions=False)
    return {**schema, "$defs": definitions} if definitions else schema


def _is_usable(keyword: str, value: Any) -> bool:
    """Only a strict tool's schema is known to be valid. In another, a keyword that makes no sense says nothing."""
    if keyword == "type":
        return bool(value) and all(kind in JSON_TYPES for kind in (value if isinstance(value, list) else [value]))
    if type(value) not in _VALUE_TYPES.get(keyword, ()):
        return keyword == "const"
    return value != [] and (keyword != "required" or all(isinstance(key, str) for key in value))


def _extends(node: Schema) -> bool:
    """Whether some object takes its properties from more than one place, so that no one place may close it."""
    if isinstance(node, dict) and "properties" in node and node.keys() & {"anyOf", "oneOf", "$ref", "if"}:
        return True
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return any(map(_extends, children))


def _mapped(node: Schema, change: Callable[[Json], Json], into_definitions: bool = True) -> Any:
    if not isinstance(node, dict):
        return node is not False
    node = dict(node)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    definitions = node.get("$defs") if into_definitions else None
    node = change(node) | ({"$defs": definitions} if definitions else {})
    for key, value in node.items():
        if key in _ONE:
            node[key] = _mapped(value, change, into_definitions)
        elif key in _LIST:
            node[key] = [_mapped(each, change, into_definitions) for each in value]
        elif key in ("properties", "patternProperties", "$defs"):
            node[key] = {name: _mapped(each, change, into_definitions) for name, each in value.items()}
    return node
