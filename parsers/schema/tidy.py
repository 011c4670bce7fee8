"""Turning a client's schema, which may be invalid, into a tidy one that a grammar can be built from.

A tidy schema has only the keywords in `_VALUE_TYPES`, `type` and `const`, each with a value of the right type. All of
its references point into one `$defs` at its root.
"""

import json
from typing import Any

from parsers.schema.special_keywords import LARK_KEYWORD
from parsers.schema.strict_syntax import standard_pattern
from parsers.schema.types import JSON_TYPES
from parsers.schema.walk import COMBINATORS, SUBSCHEMA_KEYWORDS, Json, Schema, map_schemas, nested_values, resolve_ref

_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("items", "additionalProperties"), (dict, bool)),
    **dict.fromkeys(("required", "enum", "anyOf", "oneOf", "allOf", "prefixItems"), (list,)),
    **dict.fromkeys(("$ref", "pattern", "format", LARK_KEYWORD), (str,)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"), (int,)),
}
_MAY_ADD_KEYS = COMBINATORS | {"additionalProperties", "patternProperties", "minProperties"}


def tidy_arguments(schema: Json, prefix: str = "d") -> Json:
    """Tidy a tool's parameters. An empty `properties` at the top is how clients say that a tool takes nothing."""
    takes_nothing = schema.get("properties") == {} and not schema.get("required") and _MAY_ADD_KEYS.isdisjoint(schema)
    closed = {"additionalProperties": False} if takes_nothing else {}
    return tidy_schema({**schema, "type": "object", **closed}, prefix)


def tidy_schema(root: Json, prefix: str = "d") -> Json:
    """The definitions are named `prefix` and a number, so that several schemas can share one `$defs`."""
    names: dict[str, str] = {}
    may_close_objects = not _combines_properties(root)

    def tidy(node: Json) -> Json:
        node = _usable_keywords(node)
        if "$ref" in node:
            node["$ref"] = "#/$defs/" + names.setdefault(node["$ref"], f"{prefix}{len(names)}")
        if "pattern" in node:
            node["pattern"] = standard_pattern(node["pattern"])
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        # A model left free to invent keys may never stop, and the tool would not read them.
        declares_all = node.get("properties") and set(node.get("required", ())) <= node["properties"].keys()
        if declares_all and may_close_objects and "patternProperties" not in node:
            node.setdefault("additionalProperties", False)
        return node

    schema = map_schemas(root, tidy)
    definitions: dict[str, Schema] = {}
    # Tidying one definition may find references to more.
    while len(definitions) < len(names):
        reference, name = list(names.items())[len(definitions)]
        target = _as_schema(resolve_ref(reference, root))
        definitions[name] = map_schemas(target, tidy) if isinstance(target, dict) else target
    return {**schema, "$defs": definitions} if definitions else schema


def _usable_keywords(node: Json) -> Json:
    if isinstance(node.get("items"), list):
        # This is how draft 7 writes a tuple.
        node = node | {"prefixItems": node["items"], "items": node.get("additionalItems", True)}
    usable = {keyword: value for keyword, value in node.items() if _is_usable(keyword, value)}
    for keyword in usable.keys() & SUBSCHEMA_KEYWORDS:
        if SUBSCHEMA_KEYWORDS[keyword].holds == "list":
            usable[keyword] = [_as_schema(each) for each in usable[keyword]]
        elif SUBSCHEMA_KEYWORDS[keyword].holds == "named":
            usable[keyword] = {name: _as_schema(each) for name, each in usable[keyword].items()}
    return usable


def _is_usable(keyword: str, value: Any) -> bool:
    """Only a strict tool's schema is known to be valid. In any other, a keyword that makes no sense is ignored."""
    if keyword == "type":
        return bool(value) and all(kind in JSON_TYPES for kind in (value if isinstance(value, list) else [value]))
    if type(value) not in _VALUE_TYPES.get(keyword, ()):
        return keyword == "const"
    return value != [] and (keyword != "required" or all(isinstance(key, str) for key in value))


def _as_schema(value: Any) -> Schema:
    """Whatever stands in a schema's place and is no schema allows everything."""
    return value if isinstance(value, dict | bool) else True


def _combines_properties(root: Json) -> bool:
    """Whether some object may take its properties from several places, so that none of them may forbid others."""
    return '"allOf"' in json.dumps(root) or any(
        isinstance(node, dict) and "properties" in node and node.keys() & {"anyOf", "oneOf", "$ref", "if"}
        for node in nested_values(root)
    )
