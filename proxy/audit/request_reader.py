"""Reads a request only to learn what its reply must satisfy. Nothing is generated, and no store is read."""

from engine_adapter import Json, without
from proxy.dialects import chat, messages, responses
from proxy.offload import offloaded
from proxy.request import Request
from proxy.settings import Settings
from proxy.store import open_store

CHAT, RESPONSES, MESSAGES = ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
"""The routes that generate a reply."""

_REFERENCE_TYPES = ("item_reference", None)
_STAND_IN = {"role": "user", "content": "(stored)"}


async def read_request(route: str, body: Json, size: int, settings: Settings) -> Request:
    """Raises `ApiError` for a request that we would refuse. `size` is that of the body, in bytes."""
    if route != RESPONSES:
        read = chat.read if route == CHAT else messages.read
        return (await offloaded(lambda: read(body), size=size)).request
    if refers_to_stored(body):
        # The history is in the server's store, out of our reach. No check depends on it, so a stand-in will do.
        given = body.get("input") or [_STAND_IN]
        items = [_STAND_IN if _is_reference(item) else item for item in given] if isinstance(given, list) else given
        body = without(body, "previous_response_id") | {"input": items}
    no_store = open_store(settings.model_copy(update={"store": "off"}))
    return (await responses.read(body, size, responses.StoredResponses(no_store, {}, settings.max_body_bytes))).request


def refers_to_stored(body: Json) -> bool:
    items = body.get("input")
    return bool(body.get("previous_response_id")) or (isinstance(items, list) and any(map(_is_reference, items)))


def _is_reference(item: object) -> bool:
    return isinstance(item, dict) and "id" in item and "role" not in item and item.get("type") in _REFERENCE_TYPES
