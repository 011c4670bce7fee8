"""Showing the model an output schema, where its maker's encoder does. No other model's prompt changes."""

import json
import re

from engine_adapter import Json
from parsers import Format
from proxy.request import Request


def response_format_of(request: Request) -> Json | None:
    """In the shape of OpenAI Chat, which is the one that templates read."""
    if request.output_schema is None or request.tool_choice.mode == "required":
        return None
    if request.output_schema == {"type": "object"} and not request.output_label:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "json_schema": {"name": "output", **request.output_label, "schema": request.output_schema},
    }


def schema_prompt(format: Format, response_format: Json) -> str | None:
    """For the system message, where the maker's template leaves this to the caller."""
    if not (format.schema_prompt and (given := response_format.get("json_schema"))):
        return None
    schema = {"description": given["description"], **given["schema"]} if "description" in given else given["schema"]
    holes = {"name": given["name"], "schema": json.dumps(schema, ensure_ascii=False)}
    return re.sub(r"\{(name|schema)\}", lambda hole: str(holes[hole[1]]), format.schema_prompt)
