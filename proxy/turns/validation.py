"""Checking a model's JSON against a schema that is enforced. No schema makes us fetch anything."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema_rs

from engine_adapter.contract import Json
from parsers.shape import resolve
from proxy.json_text import loads_utf8
from proxy.turns.schema_check import unusable

Check = Callable[[str], str | None]
"""Says what is wrong with a JSON text, if anything is."""

# Look-arounds need backtracking, so a schema that has them gets it, within a bound.
_REGEX_ENGINES = (jsonschema_rs.RegexOptions(), jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000))
_SAME_VALUE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
MOST_CHECKS = 50_000
_CACHED_BYTES = 64 * 1024


def compile_schema(schema: Json, what: str, param: str) -> Check:
    text = json.dumps(schema)
    try:
        return (_cached if len(text) < _CACHED_BYTES else _compile)(text)
    except (ValueError, RecursionError) as error:
        raise unusable(error, what, param) from None


def _compile(text: str) -> Check:
    schema, errors = json.loads(text), []
    if _most_checks(schema) > MOST_CHECKS:
        raise ValueError(f"its references expand to more than {MOST_CHECKS} checks of one value")
    # Clients write draft 7's tuples without naming that draft.
    for make in (jsonschema_rs.validator_for, jsonschema_rs.Draft7Validator):
        for engine in _REGEX_ENGINES:
            try:
                validator = make(schema, pattern_options=engine, retriever=_refuse)
            except ValueError as error:
                errors.append(error)
            else:
                return lambda output: _first_fault(validator, output)
    raise errors[1]


_cached = lru_cache(maxsize=2048)(_compile)


def _most_checks(root: Json) -> int:
    """A few lines of `$ref` can double the work of validating at every step."""
    counts: dict[int, int] = {}

    def checks(node: Any) -> int:
        if not isinstance(node, dict | list):
            return 0
        if id(node) not in counts:
            counts[id(node)] = 0
            parts = node if isinstance(node, list) else [node[key] for key in node.keys() & _SAME_VALUE]
            if isinstance(node, dict) and isinstance(node.get("$ref"), str):
                parts.append(resolve(node["$ref"], root))
            counts[id(node)] = 1 + sum(map(checks, parts))
        return counts[id(node)]

    nodes: list[Any] = [root]
    for node in nodes:
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return max(map(checks, nodes))


def _first_fault(validator: Any, output: str) -> str | None:
    try:
        validator.validate(loads_utf8(output))
    except (ValueError, RecursionError) as error:
        return str(getattr(error, "message", error))[:300]
    return None


def _refuse(address: str) -> NoReturn:
    raise ValueError("a remote $ref is never fetched")
