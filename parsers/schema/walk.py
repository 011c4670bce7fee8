"""The one way through a JSON Schema: which keywords hold subschemas, how to visit them, and how to follow a `$ref`.

A client's schema need not be valid, so nothing here trusts a keyword's value to have the right type.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

Json = dict[str, Any]
Schema = Any
"""An object or a boolean, if the schema is valid."""


class SubschemaKeyword(NamedTuple):
    """How a keyword holds its subschemas, and what they are applied to."""

    holds: Literal["one", "list", "named"]
    applies_to: Literal["value", "parts", "nothing"]
    """`parts` are the value's items, members or keys. A definition applies only where a `$ref` points to it."""


SUBSCHEMA_KEYWORDS = {
    "allOf": SubschemaKeyword("list", "value"),
    "anyOf": SubschemaKeyword("list", "value"),
    "oneOf": SubschemaKeyword("list", "value"),
    "not": SubschemaKeyword("one", "value"),
    "if": SubschemaKeyword("one", "value"),
    "then": SubschemaKeyword("one", "value"),
    "else": SubschemaKeyword("one", "value"),
    "dependentSchemas": SubschemaKeyword("named", "value"),
    "dependencies": SubschemaKeyword("named", "value"),
    "properties": SubschemaKeyword("named", "parts"),
    "patternProperties": SubschemaKeyword("named", "parts"),
    "additionalProperties": SubschemaKeyword("one", "parts"),
    "propertyNames": SubschemaKeyword("one", "parts"),
    "prefixItems": SubschemaKeyword("list", "parts"),
    "items": SubschemaKeyword("one", "parts"),  # Draft 7 also takes a list here.
    "additionalItems": SubschemaKeyword("one", "parts"),
    "contains": SubschemaKeyword("one", "parts"),
    "$defs": SubschemaKeyword("named", "nothing"),
    "definitions": SubschemaKeyword("named", "nothing"),
}
COMBINATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
"""The keywords through which a schema takes its type and its properties from other schemas."""
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})


def resolve_ref(reference: str, root: Schema) -> Schema:
    """Follow a JSON pointer into `root`. Any other reference, or a dangling one, gives the schema that allows all."""
    if reference != "#" and not reference.startswith("#/"):
        return True
    node = root
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return True
    return node


def nested_values(root: Schema) -> list[Any]:
    """Every value in the document, `root` included. A `$ref` may point at any of them, whatever keyword holds it."""
    values = [root]
    for value in values:
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
    return values


def map_schemas(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Copy a schema, with `change` applied to it and then to each subschema of the result.

    An object under an unknown keyword counts as a subschema, since a `$ref` may point at it. Data, as in `const`,
    is left alone.
    """

    def mapped(value: Any) -> Any:
        if isinstance(value, list):
            return [mapped(each) for each in value]
        return map_schemas(value, change) if isinstance(value, dict) else value

    schema = dict(change(schema))
    for keyword, value in schema.items():
        if isinstance(value, dict) and keyword in SUBSCHEMA_KEYWORDS and SUBSCHEMA_KEYWORDS[keyword].holds == "named":
            schema[keyword] = {name: mapped(each) for name, each in value.items()}
        elif keyword not in _DATA_KEYWORDS:
            schema[keyword] = mapped(value)
    return schema
