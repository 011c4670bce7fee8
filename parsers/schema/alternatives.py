"""Expanding a tidy schema into plain alternatives, each with one `type` and no combinators at its top."""

from collections.abc import Callable, Iterator

from parsers.schema.types import JSON_TYPES, kind_of
from parsers.schema.walk import COMBINATORS, Json, Schema, resolve_ref

_MAX_MERGE_DEPTH = 8
_MAX_PAIRS = 16_384


class Alternatives:
    """Expands the nodes of one schema, and remembers the results."""

    def __init__(self, root: Json, spend: Callable[[int], None]) -> None:
        """`spend` is told how much work is done, and may raise to end it."""
        self.root, self._spend = root, spend
        # Each entry keeps its schema alive, so that the id is not used again.
        self._known: dict[tuple[int, int], tuple[Schema, list[Json]]] = {}

    def of(self, node: Schema, depth: int = 0) -> list[Json]:
        """The plain schemas of which a value must fit at least one."""
        if node is False:
            return []
        if (id(node), depth) not in self._known:
            plain = self._expand(node if isinstance(node, dict) and depth < _MAX_MERGE_DEPTH else {}, depth)
            self._known[id(node), depth] = node, plain
        known = self._known[id(node), depth][1]
        self._spend(len(known))
        return known

    def _expand(self, node: Json, depth: int) -> list[Json]:
        own = {key: node[key] for key in node if key not in COMBINATORS and key != "$defs"}
        # A value must fit one schema of every group.
        groups = [[part] for part in node.get("allOf", ())] + [node[key] for key in ("anyOf", "oneOf") if key in node]
        if "$ref" in node:
            groups.append([resolve_ref(node["$ref"], self.root)])
        plain = list(_by_type(own))
        for group in groups:
            others = [other for part in group for other in self.of(part, depth + 1)]
            # Skipping a group that is too large only allows more values. Cutting it short would forbid valid ones.
            if len(plain) * len(others) <= _MAX_PAIRS:
                self._spend(len(plain) * len(others))
                plain = [both for one in plain for other in others if (both := _intersect(one, other))]
        return plain


def _by_type(node: Json) -> Iterator[Json]:
    named = node.get("type", JSON_TYPES)
    values = [node["const"]] if "const" in node else node.get("enum")
    for kind in [named] if isinstance(named, str) else named:
        if values is None:
            yield {**node, "type": kind}
            continue
        kinds = ("number", "integer") if kind == "number" else (kind,)
        if fitting := [value for value in values if kind_of(value) in kinds]:
            yield {**node, "type": kind, "enum": fitting}


def _intersect(one: Json, other: Json) -> Json | None:
    """Roughly the schema of values that fit both, or None if their types exclude each other."""
    kinds = {one["type"], other["type"]}
    if len(kinds) > 1 and kinds != {"integer", "number"}:
        return None
    merged = one | other | {"type": min(kinds)}
    if "properties" in one and "properties" in other:
        merged["properties"] = one["properties"] | other["properties"]
    if "required" in one and "required" in other:
        merged["required"] = list(dict.fromkeys(one["required"] + other["required"]))
    return merged
