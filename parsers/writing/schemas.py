"""Loosening a JSON Schema until llguidance can compile it.

The result may allow more than the client's schema does, so what a model writes under it is still validated.
"""

import json
import math
from collections.abc import Mapping
from hashlib import sha256
from threading import Lock

from cachetools import LRUCache, cached

from parsers.schema.tidy import tidy_arguments, tidy_schema
from parsers.schema.walk import SUBSCHEMA_KEYWORDS, Json, map_schemas

_BOUNDS = {
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
}
_OFTEN_REFUSED = {"pattern", "format", "multipleOf", "patternProperties", "minProperties", "maxProperties"}
_STRUCTURE = {"type", "required", "enum", "const", "$ref", *SUBSCHEMA_KEYWORDS} - _OFTEN_REFUSED
_CACHED_BYTES = 8 * 2**20

# At most one space after a comma or a colon, so that a model cannot stall in whitespace.
_GUIDANCE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": True}


def grammar_error(grammar: str) -> str:
    """Why llguidance refuses a Lark grammar, or an empty string if it compiles."""
    from llguidance import LLMatcher  # It is slow to import, and a program that only parses never needs it.

    return LLMatcher.validate_grammar(grammar)


def for_guidance(schema: Json) -> str:
    """The schema as the argument of llguidance's `%json`."""
    return json.dumps({**schema, "x-guidance": _GUIDANCE}, ensure_ascii=False)


def expressible_schema(schema: Json) -> Json:
    """As much of the schema as a grammar can enforce, with its references gathered in `$defs`."""
    return dict(json.loads(_expressible_text(json.dumps(schema))))


def expressible_arguments(tools: Mapping[str, Json]) -> dict[str, Json]:
    """Like `expressible_schema`, for each tool's parameters. No two tools' definitions share a name."""
    schemas = [tidy_arguments(schema, prefix=f"t{at}_") for at, schema in enumerate(tools.values())]
    return dict(zip(tools, _loosen_where_needed(schemas), strict=True))


@cached(LRUCache(_CACHED_BYTES, lambda text: len(text) + 256), lambda text: sha256(text.encode()).digest(), Lock())
def _expressible_text(text: str) -> str:
    return json.dumps(_loosen_where_needed([tidy_schema(json.loads(text))])[0])


def _loosen_where_needed(schemas: list[Json]) -> list[Json]:
    """Starting the compiler costs more than a usual schema does, so schemas are tried in ever smaller groups."""
    if not schemas or _compiles(*schemas):
        return schemas
    if len(schemas) == 1:
        return [_loosen(schemas[0])]
    size = math.isqrt(len(schemas))
    return [schema for at in range(0, len(schemas), size) for schema in _loosen_where_needed(schemas[at : at + size])]


def _loosen(schema: Json) -> Json:
    """First give up the refused keywords, node by node. Then give up all but the structure, and then that too."""
    for change in (_without_refused_keywords, _only_structure):
        if _compiles(loosened := map_schemas(schema, change)):
            return loosened
    return {"type": schema["type"]} if "type" in schema else {}


def _compiles(*schemas: Json) -> bool:
    return not grammar_error("start: " + " | ".join(f"%json {for_guidance(each)}" for each in schemas))


def _without_refused_keywords(node: Json) -> Json:
    scalar = {key: node[key] for key in node if key in _BOUNDS | _OFTEN_REFUSED | {"type"}}
    is_accepted = _OFTEN_REFUSED.isdisjoint(node) or _compiles(scalar)
    return node if is_accepted else {key: node[key] for key in node if key not in _OFTEN_REFUSED}


def _only_structure(node: Json) -> Json:
    return {key: node[key] for key in node if key in _STRUCTURE}
