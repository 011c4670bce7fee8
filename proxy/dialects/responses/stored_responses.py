"""One caller's stored responses. A response that cannot be found is an error, never a shorter history.

Keys are `tokensieve:OWNER:KIND:ID`, where the owner is a hash of the caller's credential. A response takes one key of
the kind `response`, one `item` for each of its output items, and one `input`. Each value is a record,
`{"version": N, "data": ...}`. Replicas of different releases share a store, so every version must stay readable.

An `input` of version 1 is the whole list of items. One of version 2 names a node in a tree, whose key is of the kind
`conversation`. The node holds only what the previous response's input lacks: that response's output, then the
request's own items, with every reference resolved. So the path to the node is the whole input, and a chain of responses
grows linearly. The store keeps a whole path for as long as its last node, whatever becomes of the earlier responses.
"""

import hashlib
import logging
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

from engine_adapter import Json, dumps
from proxy.budget import reserve
from proxy.dialects.request_objects import quoted
from proxy.errors import ApiError
from proxy.offload import loads_cancellably, offloaded
from proxy.store import Store, TreeNode

log = logging.getLogger(__name__)

_READABLE_VERSIONS = (1, 2)
_MEMORY_PER_STORED_BYTE = 16
"""The bytes of memory to reserve for parsing a history and building its prompt. Many small items need this much."""
_DECODE_BATCH_BYTES = 32 * 1024
_MAX_ORJSON_BYTES = 256 * 1024
"""orjson holds the interpreter's lock until it is done, so a longer text would stall the other requests."""


class _NodeAddress(NamedTuple):
    """Where a response's input is. Both names are random, since `request_id` can give two responses one id."""

    conversation: str
    node: str


class PendingInput(NamedTuple):
    """The input of a response that is being generated, encoded for the store."""

    parent: _NodeAddress | None
    inherited: bytes
    """The parent's path. It is stored again only if the parent is gone by the time that the response ends."""
    added: bytes
    """The items that the parent's path lacks."""


class StoredHistory(NamedTuple):
    """Every item of a conversation, up to the end of a stored response."""

    items: list[Json]
    address: _NodeAddress | None = None
    """The node of that response's input. None if there is no such response, or its input is of version 1."""
    path: bytes = b""
    items_in_path: int = 0
    """How many of the first items are encoded in `path`, which is what the store holds for that node."""

    def followed_by(self, items: list[Json]) -> PendingInput:
        """The input of a new response that adds these items to the history."""
        return PendingInput(self.address, self.path, encode_items(self.items[self.items_in_path :] + items))


class StoredResponses:
    """The stored responses that one caller may use. Each request has its own, which counts the bytes read."""

    def __init__(self, store: Store, headers: Mapping[str, str], max_bytes: int) -> None:
        self.enabled = store.enabled
        self.bytes_read = 0
        self._store = store
        self._max_bytes = max_bytes
        self._owner = _owner(headers)
        # Space is counted by our API key where there is one. Otherwise a caller could gain a new share of the store
        # with each second credential that it makes up.
        self._share_owner = _api_key(headers, store.api_keys) or self._owner

    async def save(self, response: Json, pending: PendingInput) -> bool:
        """Gives False if the response was not kept, even if the store failed. The client still gets its answer."""
        try:
            if pending.parent and await self._put(response, pending.parent, pending.added):
                return True
            return await self._put(response, None, pending.inherited + pending.added)
        except ApiError as error:
            log.warning("A response was not stored. %s", error.message)
            return False

    async def response(self, response_id: str) -> Json:
        [response] = await self._load([self._key("response", response_id)])
        if response is None:
            raise self._no_such_response(response_id)
        return dict(response)

    async def input(self, response_id: str) -> list[Json]:
        [record] = await self._load([self._key("input", response_id)])
        if (history := await self._load_input(record)) is None:
            raise self._no_such_response(response_id)
        return history.items

    async def delete(self, response_id: str) -> None:
        items = [self._key("item", item["id"]) for item in (await self.response(response_id))["output"]]
        [record] = await self._store.get([self._key("input", response_id)])
        # An input of version 1 has no node to delete, and may be too large to decode.
        if record and not record.startswith(b'{"version":1,'):
            address = _NodeAddress(**_decode_record(record))
            await self._store.delete_node(self._key("conversation", address.conversation), address.node)
        await self._store.delete([self._key("response", response_id), self._key("input", response_id), *items])

    async def history(self, response_id: str) -> StoredHistory:
        """What `previous_response_id` stands for: that response's input, then its output."""
        record, response = await self._load([self._key("input", response_id), self._key("response", response_id)])
        if response is None or (history := await self._load_input(record)) is None:
            raise self._not_found(400, "response", response_id, "previous_response_not_found", "previous_response_id")
        return history._replace(items=[*history.items, *response["output"]])

    async def items(self, references: Mapping[int, str]) -> dict[int, Json]:
        """Takes the id at each position of the request's `input` that is a reference, and gives the item for each."""
        if len(set(references.values())) < len(references):
            raise ApiError(400, "'input' refers to the same item twice.", code="invalid_value", param="input")
        loaded = await self._load([self._key("item", item_id) for item_id in references.values()])
        items = dict(zip(references, loaded, strict=True))
        for position, item in items.items():
            if item is None:
                raise self._not_found(404, "item", references[position], "item_not_found", f"input[{position}].id")
        return items

    async def _put(self, response: Json, parent: _NodeAddress | None, value: bytes) -> bool:
        conversation = parent.conversation if parent else secrets.token_hex(16)
        address = _NodeAddress(conversation, secrets.token_hex(8))
        node = TreeNode(self._key("conversation", conversation), address.node, parent.node if parent else "", value)
        entries = {
            self._key("input", response["id"]): _encode_record(2, address._asdict()),
            **{self._key("item", item["id"]): _encode_record(1, item) for item in response["output"]},
            self._key("response", response["id"]): _encode_record(1, response),
        }
        return await self._store.put(entries, self._share_owner, node)

    async def _load_input(self, record: list[Json] | Json | None) -> StoredHistory | None:
        """The items that an `input` record of either version stands for, or None if they are gone."""
        if record is None:
            return None
        if not isinstance(record, dict):
            return StoredHistory(record)
        address = _NodeAddress(**record)
        path = await self._store.get_path(self._key("conversation", address.conversation), address.node)
        if path is None:
            return None
        self._count_read(len(path))
        items = await offloaded(lambda: decode_items(path), size=len(path))
        return StoredHistory(items, address, path, len(items))

    async def _load(self, keys: list[str]) -> list[Any]:
        records = await self._store.get(keys) if keys else []
        size = sum(len(record) for record in records if record)
        self._count_read(size)
        return await offloaded(lambda: [_decode_record(record) if record else None for record in records], size=size)

    def _count_read(self, size: int) -> None:
        """What a request reads from the store has the same limit as a body, and also counts against its lease."""
        self.bytes_read += size
        if self.bytes_read > self._max_bytes:
            message = f"The stored history is larger than {self._max_bytes} bytes (--max-body-bytes)."
            raise ApiError(413, message, code="request_too_large")
        reserve(size * _MEMORY_PER_STORED_BYTE)

    def _key(self, kind: str, name: str) -> str:
        return f"tokensieve:{self._owner}:{kind}:{name}"

    def _no_such_response(self, response_id: str) -> ApiError:
        return self._not_found(404, "response", response_id, "response_not_found", "response_id")

    def _not_found(self, status: int, noun: str, name: str, code: str, param: str) -> ApiError:
        cause = (
            "It has expired, was not stored, belongs to another API key, or is in another replica's memory."
            if self.enabled
            else "This server stores none (--store off)."
        )
        message = f"The {noun} {quoted(name)} was not found. {cause} Send the whole history, with store set to false."
        return ApiError(status, message, code=code, param=param)


def _owner(headers: Mapping[str, str]) -> str:
    """A hash of the caller's credential, which is the same in either header.

    If the headers hold two credentials, both are hashed, since we may not know which one the upstream checked.
    """
    authorization = headers.get("Authorization", "")
    scheme, _, token = authorization.partition(" ")
    credentials = {token if scheme.lower() == "bearer" else authorization, headers.get("x-api-key", "")}
    text = "\n".join(sorted(filter(None, map(str.strip, credentials))))
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _api_key(headers: Mapping[str, str], known: frozenset[str]) -> str | None:
    """Which of our API keys the caller sent, if any."""
    sent = (value for name, value in headers.items() if name.lower() in ("authorization", "x-api-key"))
    scheme = "bearer "
    keys = {(value[len(scheme) :] if value[: len(scheme)].lower() == scheme else value).strip() for value in sent}
    return min(keys & known, default=None)


def _encode_record(version: int, data: Json) -> bytes:
    return dumps({"version": version, "data": data})


def _decode_record(record: bytes) -> Any:
    decoded = loads_cancellably(record)
    if decoded["version"] not in _READABLE_VERSIONS:
        raise ApiError(409, "That response was stored by a later release of tokensieve than this replica runs.")
    return decoded["data"]


def encode_items(items: list[Json]) -> bytes:
    """The value of a node: one line of JSON. Lines can be joined, and then decode to all of their items.

    A line has a comma before each item, and no brackets. It ends in a tab if orjson would misread it. Compact JSON
    holds neither a newline nor a tab. Stores keep these lines across releases, so this form must stay readable.
    """
    try:
        return b",%b\n" % orjson.dumps(items)[1:-1] if items else b""
    except orjson.JSONEncodeError:  # An item has an integer past 64 bits, or half of a surrogate pair.
        return b",%b\t\n" % dumps(items)[1:-1]


def decode_items(lines: bytes) -> list[Json]:
    """Many lines are parsed in one call, for speed: a long chain is read again for each turn."""
    items: list[Json] = []
    start = 0
    while start < len(lines):
        newline = lines.find(b"\n", start + _DECODE_BATCH_BYTES)
        end = newline + 1 if newline >= 0 else len(lines)
        batch = b"[%b]" % lines[start + 1 : end]  # without the first comma
        suits_orjson = b"\t" not in batch and len(batch) <= _MAX_ORJSON_BYTES
        items += orjson.loads(batch) if suits_orjson else loads_cancellably(batch)
        start = end
    return items
