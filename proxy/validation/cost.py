"""An upper bound on the work of validating, which tells the checks that are safe to run in this process.

Recursion that branches has no bound here. Nor do the keywords whose work cannot be told from the schema alone.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from engine_adapter import Json
from parsers import LARK_KEYWORD, RUST_PATTERNS_KEYWORD, SUBSCHEMA_KEYWORDS, nested_values, resolve_ref

_APPLIED = {name: keyword for name, keyword in SUBSCHEMA_KEYWORDS.items() if keyword.applies_to != "nothing"}
_NAMED_SUBSCHEMAS = {name for name, keyword in _APPLIED.items() if keyword.holds == "named"}
_SUBSCHEMAS = _APPLIED.keys() - _NAMED_SUBSCHEMAS
_SAME_VALUE = {name for name in _SUBSCHEMAS if _APPLIED[name].applies_to == "value"}
_UNBOUNDED = {
    "unevaluatedProperties",
    "unevaluatedItems",
    "$dynamicRef",
    "$recursiveRef",
    "contentSchema",
    LARK_KEYWORD,
}
_COUNT = re.compile(r"([)}?*+]?)\{(\d*+(?:,\d*+)?)\}")
"""Matches a count such as `{2,5}`, after the sign that shows it to repeat more than one character."""
_BACKTRACKING = re.compile(r"\(\?<?[=!>]|\\[1-9k]")
_CHARACTERS_PER_STEP = 64
_STEPS_PER_UNICODE_CLASS = 100
_MAX_STATES_TO_COMPILE = 50_000


@dataclass(frozen=True, slots=True)
class Cost:
    """What validating against one schema can cost, whatever the document."""

    visits: float = 0
    """How often one value of the document can be looked at."""
    states: float = 0
    """How many states of patterns one character of the document can be tried against."""
    pairs: float = 0
    """How often two values of the document can be compared."""
    descents: int = 0
    """In how many ways a recursion can reach one value. With more than one, the work is exponential."""

    def __add__(self, other: "Cost") -> "Cost":
        visits, states = self.visits + other.visits, self.states + other.states
        return Cost(visits, states, self.pairs + other.pairs, self.descents + other.descents)

    def of(self, text: str, steps_per_visit: int = 1) -> float:
        """The most steps that validating this JSON text can take. A step is about ten nanoseconds."""
        values = 1 + sum(map(text.count, ",:["))
        size = values + len(text) / _CHARACTERS_PER_STEP
        # The native stack grows with a recursion's depth, so a recursive schema is cheap only for a small document.
        visits = self.visits * (steps_per_visit + self.descents * values)
        return (visits + self.pairs * values * _CHARACTERS_PER_STEP) * size + self.states * (len(text) + 1)


UNBOUNDED = Cost(math.inf)


def cost_of(root: Json) -> Cost:
    known: dict[int, Cost] = {}

    def cost(node: Any) -> Cost:
        if not isinstance(node, dict | list):
            return Cost(1)
        if id(node) not in known:
            # A reference back to this node, while it is being worked out, is a recursion.
            known[id(node)] = Cost(descents=1)
            known[id(node)] = sum(map(cost, node), Cost()) if isinstance(node, list) else own(node)
        return known[id(node)]

    def own(node: Json) -> Cost:
        # Under another `$id`, or through an anchor, a reference may lead somewhere that `resolve_ref` does not find.
        has_base = node is not root and ("$id" in node or "id" in node)
        if has_base or node.keys() & _UNBOUNDED or str(node.get("$ref", "#")).partition("/")[0] != "#":
            return UNBOUNDED
        total = Cost(sum(len(str(node.get(key, ""))) for key in ("enum", "const", "required", "dependentRequired")) / 4)
        visits = 1 + _CHARACTERS_PER_STEP if "multipleOf" in node else 1
        total += Cost(visits, pairs=1 if node.get("uniqueItems") else 0)
        if "$ref" in node:
            total += cost(resolve_ref(node["$ref"], root))
        parts = [node[key] for key in node.keys() & _SUBSCHEMAS]
        patterns = [node["pattern"]] if "pattern" in node else []
        for key in node.keys() & _NAMED_SUBSCHEMAS:
            named = node[key] if isinstance(node[key], dict) else {}
            if key == "properties":
                # A member has only one name, so these descents exclude each other.
                members = list(map(cost, named.values()))
                total += replace(sum(members, Cost()), descents=max((each.descents for each in members), default=0))
            else:
                parts += named.values()
            patterns += named if key == "patternProperties" else ()
        return sum(map(cost, parts), total) + Cost(
            states=sum(_pattern_states(str(pattern), root) for pattern in patterns)
        )

    try:
        return total if (total := cost(root)).descents <= 1 else UNBOUNDED
    except RecursionError:
        return UNBOUNDED


def max_checks_per_value(root: Json) -> int:
    """The most subschemas that one value is checked against. A few lines of `$ref` can double that at every step."""
    counts: dict[int, int] = {}

    def checks(node: Any) -> int:
        if not isinstance(node, dict | list):
            return 0
        if id(node) not in counts:
            counts[id(node)] = 0
            parts = node if isinstance(node, list) else [node[key] for key in node.keys() & _SAME_VALUE]
            if isinstance(node, dict) and isinstance(node.get("$ref"), str):
                parts.append(resolve_ref(node["$ref"], root))
            counts[id(node)] = 1 + sum(map(checks, parts))
        return counts[id(node)]

    return max(map(checks, nested_values(root)))


def compiles_quickly(schema_text: str, root: Json) -> bool:
    """Whether the schema may be compiled in this process. Only patterns and `unevaluated` keywords can be slow."""
    if '"unevaluated' in schema_text:
        return False
    if '"pattern' not in schema_text:
        return True
    states = 0.0
    for node in nested_values(root):
        if isinstance(node, dict):
            named = node.get("patternProperties")
            patterns = [node.get("pattern"), *(named if isinstance(named, dict) else ())]
            states += sum(_pattern_size(pattern, root) for pattern in patterns if isinstance(pattern, str))
    return states < _MAX_STATES_TO_COMPILE


def _pattern_states(pattern: str, root: Json) -> float:
    return math.inf if _BACKTRACKING.search(pattern) else _pattern_size(pattern, root)


def _pattern_size(pattern: str, root: Json) -> float:
    """Bound a pattern's states. A count copies the class before it or, after a group, perhaps the whole pattern."""
    size, copies = float(len(pattern)), 1.0
    for after_group, digits in _COUNT.findall(pattern):
        count = max(map(float, filter(None, digits.split(","))), default=1)
        if after_group:
            copies *= count + 1
        else:
            size += count
    has_unicode_class = re.search(r"\\[pwd]" if RUST_PATTERNS_KEYWORD in root else r"\\p", pattern, re.IGNORECASE)
    return size * copies * (_STEPS_PER_UNICODE_CLASS if has_unicode_class else 1)
