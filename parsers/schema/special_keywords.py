"""What only some engines can enforce in a schema: our own two keywords, and the rarer string formats."""

import json

from parsers.schema.walk import Json, map_schemas

LARK_KEYWORD = "x-lark"
"""Holds a Lark grammar that a string must follow. A custom tool's grammar travels in it."""
RUST_PATTERNS_KEYWORD = "x-rust-patterns"
"""Says, at the root, that patterns are in the syntax of Rust's engine and not of JavaScript's."""
_COMMON_FORMATS = ("date", "date-time", "time", "uuid")
"""The values of `format` that every server enforces."""


def has_grammar(schema: Json) -> bool:
    return LARK_KEYWORD in json.dumps(schema) and without_grammars(schema) != schema


def without_grammars(schema: Json) -> Json:
    return map_schemas(schema, lambda node: {key: node[key] for key in node if key != LARK_KEYWORD})


def has_rare_format(schema: Json) -> bool:
    return without_rare_formats(schema) != schema


def without_rare_formats(schema: Json) -> Json:
    return map_schemas(
        schema, lambda node: {key: node[key] for key in node if key != "format" or node[key] in _COMMON_FORMATS}
    )
