"""Patterns and references that are written loosely, respelled in the strict syntax that our libraries ask for.

Schemas are made by JavaScript and Python programs, whose own parsers take these forms, as servers do.
"""

import re
from urllib.parse import quote, unquote

from parsers.schema.walk import Json, map_schemas

_SET = r"\\[dDsSwW]|\\[pP]\{\w*+(?:=\w++)?\}"
_ESCAPE = r"\\[pPux]\{[\w=]*+\}|\\."
_PATTERN_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]?|\{{(?:\d++(?:,\d*+)?|,\d++)\}}|[{{}}]", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"({_SET})|{_ESCAPE}|.", re.DOTALL)
# To Rust's engine, an escaped angle bracket is the edge of a word.
_RESPELLED = {"{": r"\{", "}": r"\}", r"\<": "<", r"\>": ">", r"\Z": "$"}


def standard_schema(schema: Json) -> Json:
    return map_schemas(schema, _standard_node)


def standard_pattern(pattern: str) -> str:
    """Escape each brace that is not a count and each dash that cannot be a range, as literal characters."""
    return _PATTERN_TOKEN.sub(lambda token: _standard_token(token[0]), pattern)


def _standard_node(node: Json) -> Json:
    node = dict(node)
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = standard_pattern(pattern)
    if isinstance(named := node.get("patternProperties"), dict):
        node["patternProperties"] = {standard_pattern(pattern): each for pattern, each in named.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#/"):
        node["$ref"] = "#" + quote(unquote(reference[1:]), safe="/$")
    return node


def _standard_token(token: str) -> str:
    if token.startswith("{,"):
        return "{0" + token[1:]
    if not token.startswith("["):
        return _RESPELLED.get(token, token)
    members = list(_CLASS_TOKEN.finditer(token))
    sets = {at for at, member in enumerate(members) if member[1]}
    return "".join(
        r"\-" if member[0] == "-" and sets & {at - 1, at + 1} else member[0] for at, member in enumerate(members)
    )
