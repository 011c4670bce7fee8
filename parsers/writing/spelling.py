"""Patterns and references that are written loosely, respelled in the strict syntax that our libraries ask for.

Schemas are made by JavaScript and Python programs, whose own parsers take these forms, as servers do.
"""

import re
from typing import Any
from urllib.parse import quote, unquote

_DATA = {"const", "default", "enum", "examples"}
_BY_NAME = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}

_SET = r"\\[dDsSwW]|\\[pP]\{\w*+(?:=\w++)?\}"
_ESCAPE = r"\\[pPux]\{[\w=]*+\}|\\."
_PATTERN_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]?|\{{(?:\d++(?:,\d*+)?|,\d++)\}}|[{{}}]", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"({_SET})|{_ESCAPE}|.", re.DOTALL)
# To Rust's engine, an escaped angle bracket is the edge of a word.
_RESPELLED = {"{": r"\{", "}": r"\}", r"\<": "<", r"\>": ">", r"\Z": "$"}


def standard_schema(node: Any) -> Any:
    if isinstance(node, list):
        return [standard_schema(each) for each in node]
    if not isinstance(node, dict):
        return node
    return {keyword: _standard_value(keyword, value) for keyword, value in node.items()}


def standard_pattern(pattern: str) -> str:
    """A brace that is no count, or a dash that can be no range, is that character."""
    return _PATTERN_TOKEN.sub(lambda token: _standard_token(token[0]), pattern)


def _standard_value(keyword: str, value: Any) -> Any:
    if keyword == "pattern" and isinstance(value, str):
        return standard_pattern(value)
    if keyword == "$ref" and isinstance(value, str) and value.startswith("#/"):
        return "#" + quote(unquote(value[1:]), safe="/$")
    if keyword in _BY_NAME and isinstance(value, dict):
        spell = standard_pattern if keyword == "patternProperties" else str
        return {spell(name): standard_schema(each) for name, each in value.items()}
    return value if keyword in _DATA else standard_schema(value)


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
