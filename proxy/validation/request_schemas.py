"""What every schema in a request must be: not too large, and built as a JSON Schema is.

This is less than validity. Real tools have null members, older drafts' flags and JavaScript's patterns, and servers
take them. Only a schema that is enforced has to be valid in full.
"""

import jsonschema_rs

from engine_adapter import Json, dumps
from parsers import JSON_TYPES
from proxy.errors import ApiError

_SCHEMA, _KIND = {"$ref": "#"}, {"enum": JSON_TYPES}
_KEYWORDS: dict[tuple[str, ...], Json] = {
    ("type",): {"if": {"type": "array"}, "then": {"items": _KIND}, "else": _KIND},
    ("properties", "$defs", "definitions"): {"type": "object", "additionalProperties": _SCHEMA},
    ("anyOf", "oneOf", "allOf", "prefixItems"): {"type": "array", "items": _SCHEMA},
    ("items",): {"if": {"type": "array"}, "then": {"items": _SCHEMA}, "else": _SCHEMA},
    ("additionalProperties",): _SCHEMA,
    ("required",): {"type": ["array", "boolean"], "items": {"type": "string"}},
    ("enum",): {"type": "array"},
    ("$ref", "pattern"): {"type": "string"},
    ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"): {"type": "number"},
}
_STRUCTURE = jsonschema_rs.validator_for(
    {
        "type": ["object", "boolean"],
        "properties": {
            name: {"if": {"type": "null"}, "else": rule} for names, rule in _KEYWORDS.items() for name in names
        },
    }
)


def check_schema(schema: Json, max_bytes: int, what: str, param: str) -> None:
    """Refuse a schema that is too large or malformed. `what` names its owner in the error, and `param` its field."""
    if len(dumps(schema)) > max_bytes:
        raise ApiError(400, f"The schema of {what} is larger than the limit of {max_bytes} bytes.", param=param)
    try:
        _STRUCTURE.validate(schema)
    except ValueError as error:
        raise unusable_schema_error(error, what, param) from None


def unusable_schema_error(error: Exception, what: str, param: str) -> ApiError:
    place = "/".join(map(str, getattr(error, "instance_path", ())))
    message = (
        f"The schema of {what} cannot be used{f' at {place}' if place else ''}: {getattr(error, 'message', error)}"
    )
    return ApiError(400, message[:1000], code="invalid_json_schema", param=param)
