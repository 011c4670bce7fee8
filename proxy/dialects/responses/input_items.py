"""`GET /v1/responses/{id}/input_items`. Items are stored as they were sent, and listed with every field filled in."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from engine_adapter import Json, without_none
from proxy.dialects.parts import as_json_text
from proxy.dialects.request_objects import RequestObject, invalid, quoted
from proxy.dialects.responses.stored_responses import StoredResponses
from proxy.offload import offloaded

_DEFAULTS: dict[str, Json] = {
    "message": {"content": []},
    "reasoning": {"summary": []},
    "function_call": {"arguments": ""},
    "custom_tool_call": {"input": ""},
    "function_call_output": {"output": ""},
    "custom_tool_call_output": {"output": ""},
    "output_text": {"annotations": []},
    "input_image": {"detail": "auto"},
}
"""For each type of item or part, the fields that a request may leave out and a listing must have."""


class _PageQuery(RequestObject):
    """The query string, which says which page to list."""

    model_config = ConfigDict(strict=False)  # A query string holds only text, even for a number.

    after: str = ""
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def list_input_items(response_id: str, query: Mapping[str, str], stored: StoredResponses) -> Json:
    wanted = _PageQuery.read(dict(query))
    items = await stored.input(response_id)
    return await offloaded(partial(_page, response_id, items, wanted), size=stored.bytes_read)


def _page(response_id: str, items: list[Json], query: _PageQuery) -> Json:
    by_id = _items_by_id(response_id, items)
    ids = list(by_id if query.order == "asc" else reversed(by_id))
    if query.after and query.after not in by_id:
        raise invalid("after", f"{quoted(query.after)} is not an input item of this response")
    rest = ids[ids.index(query.after) + 1 :] if query.after else ids
    page = rest[: query.limit]
    return {
        "object": "list",
        "data": [_full_item(by_id[item_id]) | {"id": item_id} for item_id in page],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": len(rest) > len(page),
    }


def _items_by_id(response_id: str, items: list[Json]) -> dict[str, Json]:
    """An item with no id, or with one that is taken, gets an id that is the same on every call and every replica."""
    by_id: dict[str, Json] = {}
    for position, item in enumerate(items):
        item_id = item.get("id")
        if not item_id or not isinstance(item_id, str) or item_id in by_id:
            item_id = "item_" + hashlib.sha256(f"{response_id}:{position}".encode()).hexdigest()[:32]
        by_id[item_id] = item
    return by_id


def _full_item(item: Json) -> Json:
    item = {"status": "completed"} | _with_defaults(item, item.get("type") or "message")
    match item["type"]:
        case "message":
            item["content"] = _full_parts(
                item["content"], "output_text" if item["role"] == "assistant" else "input_text"
            )
        case "reasoning":
            item["summary"] = _full_parts(item["summary"], "summary_text")
            item["content"] = _full_parts(item.get("content", []), "reasoning_text")
        case "function_call":
            item["arguments"] = as_json_text(item["arguments"])
        case "function_call_output" | "custom_tool_call_output" if isinstance(item["output"], list):
            item["output"] = _full_parts(item["output"], "input_text")
    return item


def _full_parts(content: str | list[Json], text_type: str) -> list[Json]:
    """A request may give a text part any of the text types, but a listing must give the right one, `text_type`."""
    parts = [{"text": content}] if isinstance(content, str) else content
    return [_with_defaults(part, text_type if isinstance(part.get("text"), str) else part["type"]) for part in parts]


def _with_defaults(data: Json, kind: str) -> Json:
    return _DEFAULTS.get(kind, {}) | without_none(**data) | {"type": kind}
