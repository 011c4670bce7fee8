"""One caller's stored responses. What cannot be found is an error, never a shorter history.

Keys are `tokensieve:OWNER:KIND:ID`, where the owner is a hash of the caller's credential. A response is kept as a
`response`, an `item` for each output item, and an `input`. Values are `{"version": N, "data": ...}`. Replicas of
different releases share a store: a version, once written, must stay readable.

An `input` of version 1 is the whole list of items. One of version 2 names a node in a tree, the `conversation`. The
node holds only what the previous response's input lacks: that response's output, then the request's own items, with
every reference resolved. So the path to the node is the whole input, and a chain grows linearly. The store keeps a
path whole for as long as its last node, whatever becomes of the earlier responses.
"""

import hashlib
import logging
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from engine_adapter import Json, dumps
from proxy.budget import reserve
from proxy.dialects.responses import item_lines
from proxy.dialects.wire import quoted
from proxy.errors import ApiError
from proxy.offload import loads_cancellably, offloaded
from proxy.store import Node, Store

log = logging.getLogger(__name__)

_VERSIONS = (1, 2)
_MEMORY_A_STORED_BYTE = 16
"""To parse it and to build a prompt from it. It may be many small items, or text in wide characters."""


class _Address(NamedTuple):
    """Where an input is. It is random, since `request_id` can give two responses one id."""

    conversation: str
    node: str


class PendingInput(NamedTuple):
    """The input of a response that is being generated, encoded for the store."""

    parent: _Address | None
    inherited: bytes
    """The parent's path. It is stored again only if the parent is gone by the time that the response ends."""
    added: bytes


class History(NamedTuple):
    """Every item up to the end of a response. The first `in_path` of them are `path`, which is stored at `address`."""

    items: list[Json]
    address: _Address | None = None
    path: bytes = b""
    in_path: int = 0

    def followed_by(self, items: list[Json]) -> PendingInput:
        return PendingInput(self.address, self.path, item_lines.encode(self.items[self.in_path :] + items))


class Archive:
    def __init__(self, store: Store, headers: Mapping[str, str], max_bytes: int) -> None:
        self.enabled = store.enabled
        self.bytes_read = 0
        self._store, self._max_bytes, self._owner = store, max_bytes, _owner(headers)
        self._share = _api_key(headers, store.api_keys) or self._owner

    async def save(self, response: Json, pending: PendingInput) -> bool:
        """A store that fails does not cost the client its answer: the response then says `store: false`."""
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
        if (history := await self._follow(record)) is None:
            raise self._no_such_response(response_id)
        return history.items

    async def delete(self, response_id: str) -> None:
        items = [self._key("item", item["id"]) for item in (await self.response(response_id))["output"]]
        [record] = await self._store.get([self._key("input", response_id)])
        # Version 1 has no node, and may be too large to load.
        if record and not record.startswith(b'{"version":1,'):
            address = _Address(**_data(record))
            await self._store.delete_node(self._key("conversation", address.conversation), address.node)
        await self._store.delete([self._key("response", response_id), self._key("input", response_id), *items])

    async def conversation(self, response_id: str) -> History:
        record, response = await self._load([self._key("input", response_id), self._key("response", response_id)])
        if response is None or (history := await self._follow(record)) is None:
            raise self._not_found(400, "response", response_id, "previous_response_not_found", "previous_response_id")
        return history._replace(items=[*history.items, *response["output"]])

    async def items(self, references: Mapping[int, str]) -> dict[int, Json]:
        """The items that these positions of `input` refer to."""
        if len(set(references.values())) < len(references):
            raise ApiError(400, "'input' refers to the same item twice.", code="invalid_value", param="input")
        loaded = await self._load([self._key("item", item_id) for item_id in references.values()])
        items = dict(zip(references, loaded, strict=True))
        for position, item in items.items():
            if item is None:
                raise self._not_found(404, "item", references[position], "item_not_found", f"input[{position}].id")
        return items

    async def _put(self, response: Json, parent: _Address | None, value: bytes) -> bool:
        address = _Address(parent.conversation if parent else secrets.token_hex(16), secrets.token_hex(8))
        node = Node(self._key("conversation", address.conversation), address.node, parent.node if parent else "", value)
        entries = {
            self._key("input", response["id"]): _record(2, address._asdict()),
            **{self._key("item", item["id"]): _record(1, item) for item in response["output"]},
            self._key("response", response["id"]): _record(1, response),
        }
        return await self._store.put(entries, self._share, node)

    async def _follow(self, record: list[Json] | Json | None) -> History | None:
        """The items that an `input` of either version stands for."""
        if not isinstance(record, dict):
            return None if record is None else History(record)
        address = _Address(**record)
        path = await self._store.get_path(self._key("conversation", address.conversation), address.node)
        if path is None:
            return None
        self._count(len(path))
        items = await offloaded(lambda: item_lines.decode(path), size=len(path))
        return History(items, address, path, len(items))

    async def _load(self, keys: list[str]) -> list[Any]:
        records = await self._store.get(keys) if keys else []
        size = sum(len(record) for record in records if record)
        self._count(size)
        return await offloaded(lambda: [_data(record) if record else None for record in records], size=size)

    def _count(self, size: int) -> None:
        self.bytes_read += size
        if self.bytes_read > self._max_bytes:
            message = f"The stored history is larger than {self._max_bytes} bytes (--max-body-bytes)."
            raise ApiError(413, message, code="request_too_large")
        reserve(size * _MEMORY_A_STORED_BYTE)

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
    """A key is the same in either header. With two keys, both count, since we may not know which one was checked."""
    scheme, _, token = (authorization := headers.get("Authorization", "")).partition(" ")
    credentials = {token if scheme.lower() == "bearer" else authorization, headers.get("x-api-key", "")}
    text = "\n".join(sorted(filter(None, map(str.strip, credentials))))
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _api_key(headers: Mapping[str, str], known: frozenset[str]) -> str | None:
    """Which of our keys the caller sent. Counting by owner would give it a new share for each second credential."""
    sent = (value for name, value in headers.items() if name.lower() in ("authorization", "x-api-key"))
    keys = {(value[7:] if value[:7].lower() == "bearer " else value).strip() for value in sent}
    return min(keys & known, default=None)


def _record(version: int, data: Json) -> bytes:
    return dumps({"version": version, "data": data})


def _data(record: bytes) -> Any:
    envelope = loads_cancellably(record)
    if envelope["version"] not in _VERSIONS:
        raise ApiError(409, "That response was stored by a later release of tokensieve than this replica runs.")
    return envelope["data"]
