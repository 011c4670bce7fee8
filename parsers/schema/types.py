"""What a JSON Schema lets a value be, as far as its type goes.

The answers may allow more than the schema does, and never less, so a value that they rule out is certainly invalid.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

from parsers.schema.walk import COMBINATORS, Schema, resolve_ref

T = TypeVar("T")

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_PYTHON_KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_QUALIFIERS = frozenset({"const", "enum", "nullable"})
_MAX_REFERENCE_DEPTH = 64


def kind_of(value: object) -> str:
    """The JSON type of a Python value. Throughout `parsers`, a kind is one of `JSON_TYPES`."""
    return _PYTHON_KINDS.get(type(value), "null")


class SchemaTypes:
    """The types that a schema allows, for a value and for its members and items. Each is worked out on first use."""

    def __init__(self, schema: Schema = True, root: Schema = None) -> None:
        self.schema, self.root = schema, schema if root is None else root
        self._members: dict[tuple[str, bool], SchemaTypes] = {}

    @cached_property
    def kinds(self) -> frozenset[str]:
        return self._fold(_own_kinds, _intersection, _union)

    @cached_property
    def takes_any_string(self) -> bool:
        return "string" in self.kinds and self._fold(
            lambda node: _allowed_values(node) is None and _is_text(node), all, any
        )

    def takes_string(self, text: str) -> bool:
        if self.takes_any_string:
            return True
        return self._fold(lambda node: _is_text(node) and text in (_allowed_values(node) or [text]), all, any)

    @cached_property
    def keys(self) -> dict[str, None]:
        """The declared properties, in order."""
        return self._fold(lambda node: dict.fromkeys(_field(node, "properties", dict)), _merge_keys, _merge_keys)

    @cached_property
    def required(self) -> frozenset[str]:
        return self._fold(lambda node: frozenset(map(str, _field(node, "required", list))), _union, _intersection)

    def rules_out(self, key: str) -> bool:
        """Whether the schema lists its properties, this key is not among them, and others are not invited."""
        return (
            key not in self.keys and self._fold(_lists_keys, any, any) and not self._fold(_allows_other_keys, any, any)
        )

    def member(self, key: str, declared_only: bool = False) -> "SchemaTypes":
        """The types of one member. With `declared_only`, alternatives that do not mention the key are ignored."""
        if self.schema is True or "object" not in self.kinds:
            return ANYTHING
        if (key, declared_only) not in self._members:
            child = self._child("object", lambda node: _own_member(node, key), declared_only)
            self._members[key, declared_only] = child
        return self._members[key, declared_only]

    def item(self, index: int) -> "SchemaTypes":
        return self._items[min(index, len(self._items) - 1)]

    @cached_property
    def _items(self) -> list["SchemaTypes"]:
        """The types at each position of a tuple, and last those of all further items."""
        positions: int = self._fold(lambda node: len(_tuple_items(node)), _longest, _longest)
        return [self._child("array", partial(_own_item, index=at)) for at in range(positions + 1)]

    def _child(self, kind: str, own: Callable[[Schema], Schema], declared_only: bool = False) -> "SchemaTypes":
        """The types of a part of a value of this `kind`. `own` gives that part's schema in one node."""

        def both(parts: list[Schema]) -> Schema:
            parts = [part for part in parts if part is not True]
            return False if False in parts else _combine("allOf", parts, if_empty=True)

        def either(parts: list[Schema]) -> Schema:
            parts = [part for part in parts if part is not False]
            if declared_only and any(part is not True for part in parts):
                parts = [part for part in parts if part is not True]
            return True if True in parts else _combine("anyOf", parts, if_empty=False)

        schema = self._fold(lambda node: own(node) if kind in _own_kinds(node) else False, both, either)
        # Nothing fits a forbidden member, so there is nothing to mend it into.
        return _shared_scalar_types(schema) or SchemaTypes(schema or True, self.root)

    def _fold(self, own: Callable[[Schema], T], both: Callable[[list[T]], T], either: Callable[[list[T]], T]) -> T:
        """Combine what `own` says of each node that `$ref`, `allOf`, `anyOf` and `oneOf` lead to, visiting each once.

        `both` joins the results of nodes that must all hold, and `either` joins those of alternatives.
        """
        if isinstance(self.schema, dict) and COMBINATORS.isdisjoint(self.schema):
            return own(self.schema)
        results: dict[int, T] = {}

        def visit(node: Schema, depth: int) -> T:
            if not isinstance(node, dict) or depth > _MAX_REFERENCE_DEPTH:
                return own(node is not False)
            if id(node) not in results:
                # A reference back to this node adds nothing.
                results[id(node)] = own(True)
                conjuncts = list(_field(node, "allOf", list))
                if reference := _field(node, "$ref", str):
                    conjuncts.append(resolve_ref(reference, self.root))
                parts = [own(node), *(visit(part, depth + 1) for part in conjuncts)]
                for keyword in ("anyOf", "oneOf"):
                    if alternatives := _field(node, keyword, list):
                        parts.append(either([visit(part, depth + 1) for part in alternatives]))
                results[id(node)] = both(parts)
            return results[id(node)]

        return visit(self.schema, 0)


ANYTHING = SchemaTypes()
_SCALARS = {kind: SchemaTypes({"type": kind}) for kind in ("string", "integer", "number", "boolean")}


def _shared_scalar_types(schema: Schema) -> SchemaTypes | None:
    """Most parameters are plain scalars. They share one object for each type, so no request works those out again."""
    kind = _field(schema, "type", str)
    return _SCALARS.get(kind) if kind and COMBINATORS.isdisjoint(schema) and _QUALIFIERS.isdisjoint(schema) else None


def _combine(keyword: str, parts: list[Schema], if_empty: bool) -> Schema:
    if len(parts) > 1:
        return {keyword: parts}
    return parts[0] if parts else if_empty


def _field(node: Schema, keyword: str, kind: type[Any]) -> Any:
    """The keyword's value if it has this Python type, and otherwise the type's empty value."""
    value = node.get(keyword) if isinstance(node, dict) else None
    return value if isinstance(value, kind) else kind()


def _allowed_values(node: Schema) -> list[Any] | None:
    return [node["const"]] if isinstance(node, dict) and "const" in node else _field(node, "enum", list) or None


def _is_text(node: Schema) -> bool:
    return "string" in _own_kinds(node)


def _own_kinds(node: Schema) -> frozenset[str]:
    if node is False:
        return frozenset()
    if node is True:
        return frozenset(JSON_TYPES)
    if (kind := _field(node, "type", str)) in JSON_TYPES and kind != "number" and _QUALIFIERS.isdisjoint(node):
        return frozenset({kind})
    named = _field(node, "type", list) or [kind]
    kinds = {each for each in JSON_TYPES if each in named} or set(JSON_TYPES)
    if "number" in kinds:
        kinds.add("integer")
    if allowed := _allowed_values(node):
        listed = set(map(kind_of, allowed))
        kinds &= listed | {"integer", "number"} if listed & {"integer", "number"} else listed
    return frozenset(kinds | {"null"} if _field(node, "nullable", bool) else kinds)


def _lists_keys(node: Schema) -> bool:
    return isinstance(node, dict) and "properties" in node


def _allows_other_keys(node: Schema) -> bool:
    return isinstance(node, dict) and (
        "patternProperties" in node or node.get("additionalProperties", False) is not False
    )


def _own_member(node: Schema, key: str) -> Schema:
    if key in _field(node, "properties", dict):
        return node["properties"][key]
    # A client's pattern could make Python's regex engine hang, so `patternProperties` allows anything here.
    return True if node is True or "patternProperties" in node else node.get("additionalProperties", True)


def _tuple_items(node: Schema) -> list[Schema]:
    return list(_field(node, "prefixItems", list) or _field(node, "items", list))


def _own_item(node: Schema, index: int) -> Schema:
    positions = _tuple_items(node)
    return positions[index] if index < len(positions) else _field(node, "items", dict) or True


def _longest(lengths: list[int]) -> int:
    return max(lengths)


def _intersection(sets: list[frozenset[str]]) -> frozenset[str]:
    return frozenset.intersection(*sets)


def _union(sets: list[frozenset[str]]) -> frozenset[str]:
    return frozenset.union(*sets)


def _merge_keys(parts: list[dict[str, None]]) -> dict[str, None]:
    return {key: None for part in parts for key in part}
