"""One caller's stored responses. What cannot be found is an error, never a shorter history.

Keys are `tokensieve:OWNER:KIND:ID`, where the owner is a hash of the caller's credential. A response is kept as a
`response`, its whole `input` with every reference resolved, and an `item` for each output item, so it depends on no
earlier one. Values are `{"version": 1, "data": ...}`. Replicas of different releases share a store: a version, once
written, must stay readable.
"""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

from engine_adapter.contract import Json
from proxy.dialects.wire import quoted
from proxy.errors import ApiError
from proxy.json_text import dumps, loads
from proxy.offload import offloaded
from proxy.store import Store

log = logging.getLogger(__name__)

_VERSION = 1


class Archive:
    def __init__(self, store: Store, headers: Mapping[str, str], max_bytes: int) -> None:
        self.enabled = store.enabled
        self.bytes_read = 0
        self._store, self._max_bytes, self._owner = store, max_bytes, _owner(headers)

    async def save(self, response: Json, input_items: list[Json]) -> bool:
        """A store that fails does not cost the client its answer: the response then says `store: false`."""
        records = {
            self._key("input", response["id"]): input_items,
            **{self._key("item", item["id"]): item for item in response["output"]},
            self._key("response", response["id"]): response,
        }
        entries = {key: dumps({"version": _VERSION, "data": data}) for key, data in records.items()}
        try:
            return await self._store.put(entries, self._owner)
        except ApiError as error:
            log.warning("A response was not stored. %s", error.message)
            return False

    async def response(self, response_id: str) -> Json:
        return dict(await self._part("response", response_id))

    async def input(self, response_id: str) -> list[Json]:
        return list(await self._part("input", response_id))

    async def delete(self, response_id: str) -> None:
        items = [self._key("item", item["id"]) for item in (await self.response(response_id))["output"]]
        await self._store.delete([self._key("response", response_id), self._key("input", response_id), *items])

    async def conversation(self, response_id: str) -> list[Json]:
        """Every item up to the end of that response."""
        items, response = await self._load([self._key("input", response_id), self._key("response", response_id)])
        if items is None or response is None:
            raise self._not_found(400, "response", response_id, "previous_response_not_found", "previous_response_id")
        return [*items, *response["output"]]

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

    async def _part(self, kind: str, response_id: str) -> Any:
        [part] = await self._load([self._key(kind, response_id)])
        if part is None:
            raise self._not_found(404, "response", response_id, "response_not_found", "response_id")
        return part

    async def _load(self, keys: list[str]) -> list[Any]:
        records = await self._store.get(keys) if keys else []
        size = sum(len(record) for record in records if record)
        self.bytes_read += size
        if self.bytes_read > self._max_bytes:
            message = f"The stored history is larger than {self._max_bytes} bytes (--max-body-bytes)."
            raise ApiError(413, message, code="request_too_large")
        return await offloaded(lambda: [_data(record) if record else None for record in records], size=size)

    def _key(self, kind: str, name: str) -> str:
        return f"tokensieve:{self._owner}:{kind}:{name}"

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


def _data(record: bytes) -> Any:
    envelope = loads(record)
    if envelope["version"] != _VERSION:
        raise ApiError(409, "That response was stored by a later release of tokensieve than this replica runs.")
    return envelope["data"]
