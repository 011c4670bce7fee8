"""Bytes under keys, for a limited time: in this process, in a Redis that replicas share, or not at all."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import cast

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from proxy.errors import ApiError
from proxy.settings import Settings

_ENTRY_OVERHEAD = 256  # what Python spends on an entry besides its key and value
_REDIS_TIMEOUT = 5


class Store(ABC):
    """A store that cannot be reached raises `ApiError`."""

    enabled = True

    @abstractmethod
    async def put(self, entries: Mapping[str, bytes]) -> bool:
        """Keep all of the entries, under keys that are new, or none. Says which."""

    @abstractmethod
    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def delete(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


class MemoryStore(Store):
    """The oldest entries go first, for their age or to make room. Counting reads would split a response."""

    def __init__(self, max_bytes: int, ttl: float) -> None:
        self.enabled = max_bytes > 0
        self._max_bytes, self._ttl = max_bytes, ttl
        self._entries: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._size = 0

    async def put(self, entries: Mapping[str, bytes]) -> bool:
        size = sum(_size(key, value) for key, value in entries.items())
        if size > self._max_bytes:
            return False
        self._evict(room=size)
        expiry = monotonic() + self._ttl
        self._entries.update((key, (expiry, value)) for key, value in entries.items())
        self._size += size
        return True

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        self._evict(room=0)
        return [entry[1] if (entry := self._entries.get(key)) else None for key in keys]

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._remove(key)

    async def close(self) -> None:
        await self.delete(list(self._entries))

    def _evict(self, room: int) -> None:
        now = monotonic()
        while self._entries:
            key, (expiry, _) = next(iter(self._entries.items()))
            if expiry > now and self._size + room <= self._max_bytes:
                return
            self._remove(key)

    def _remove(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= _size(key, entry[1])


class RedisStore(Store):
    """Age is bounded here, and size by the server's own `maxmemory`."""

    def __init__(self, url: str, ttl: int) -> None:
        # A blocking pool makes a burst wait for a connection, where the default pool would fail it.
        pool = redis.BlockingConnectionPool.from_url(
            url,
            timeout=_REDIS_TIMEOUT,
            socket_timeout=_REDIS_TIMEOUT,
            socket_connect_timeout=_REDIS_TIMEOUT,
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),  # for a pooled connection that went stale
        )
        self._client, self._ttl = redis.Redis.from_pool(pool), ttl

    async def put(self, entries: Mapping[str, bytes]) -> bool:
        with _reaching_redis():
            async with self._client.pipeline(transaction=True) as pipeline:
                for key, value in entries.items():
                    pipeline.set(key, value, ex=self._ttl)
                await pipeline.execute()
        return True

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with _reaching_redis():
            return cast("list[bytes | None]", await self._client.mget(keys))

    async def delete(self, keys: Sequence[str]) -> None:
        with _reaching_redis():
            await self._client.delete(*keys)

    async def close(self) -> None:
        await self._client.aclose()


def open_store(settings: Settings) -> Store:
    """Connects to nothing yet: a Redis that is down fails only the requests that need it."""
    if settings.store in ("memory", "off"):
        return MemoryStore(settings.store_max_bytes if settings.store == "memory" else 0, settings.store_ttl)
    return RedisStore(settings.store, settings.store_ttl)


def _size(key: str, value: bytes) -> int:
    return len(key) + len(value) + _ENTRY_OVERHEAD


@contextmanager
def _reaching_redis() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        message = f"The response store failed ({type(error).__name__}). Check the server that --store names."
        raise ApiError(503, message, code="store_unavailable", retry_after="1") from error
