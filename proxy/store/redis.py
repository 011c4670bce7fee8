"""A store in Redis or Valkey, alone or in a cluster. Age is bounded here, and size by the server's `maxmemory`.

A command names one key, or the two of a tree, since a cluster refuses one whose keys lie in different slots.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AskError, RedisClusterException

from proxy.errors import ApiError
from proxy.store import redis_trees
from proxy.store.contract import Node, Store

_TIMEOUT = 5
_TIMEOUTS = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}

_Command = tuple[str | bytes | int, ...]


class RedisStore(Store):
    def __init__(self, url: str, ttl: int, max_callers: int) -> None:
        self._url, self._ttl, self._max_callers = url, ttl, max_callers
        self._retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))  # for a pooled connection that went stale
        # A blocking pool makes a burst wait for a connection, where the default pool would fail it.
        pool = redis.BlockingConnectionPool.from_url(url, timeout=_TIMEOUT, retry=self._retry, **_TIMEOUTS)
        self._server = redis.Redis.from_pool(pool)
        self._cluster: redis.RedisCluster | None = None

    async def put(self, entries: Mapping[str, bytes], owner: str = "", node: Node | None = None) -> bool:
        # The node is written first, and must not expire before the entries that name it.
        ttl = self._ttl + _TIMEOUT
        if node and not await self._script(redis_trees.ADD, node.tree, node.name, node.parent, node.value, ttl):
            return False
        await self._run([("SET", key, value, "EX", self._ttl) for key, value in entries.items()])
        return True

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return await self._run([("GET", key) for key in keys])

    async def delete(self, keys: Sequence[str]) -> None:
        await self._run([("DEL", key) for key in keys])

    async def get_path(self, tree: str, name: str) -> bytes | None:
        nodes, cache = redis_trees.keys(tree)
        # In this order, a node that is added between the two reads makes us pass over the cache.
        cached, newest = await self._run([("GET", cache), ("HGET", nodes, "newest")])
        if cached and newest == name.encode():
            return bytes(cached)
        values = await self._script(redis_trees.WALK, tree, name)
        return b"".join(reversed(values)) if values else None

    async def delete_node(self, tree: str, name: str) -> None:
        await self._script(redis_trees.DELETE, tree, name)

    async def close(self) -> None:
        await self._server.aclose()
        if self._cluster is not None:
            await self._cluster.aclose()

    async def _script(self, script: str, tree: str, *arguments: str | bytes | int) -> Any:
        """The script is sent each time. It is short, and a server that restarts forgets those that it was given."""
        [result] = await self._run([("EVAL", script, 2, *redis_trees.keys(tree), *arguments)])
        return result

    async def _run(self, commands: list[_Command]) -> list[Any]:
        try:
            if self._cluster is None:
                try:
                    return await _send(self._server.pipeline(transaction=False), commands)
                except AskError:  # MOVED or ASK: the node says that another one of its cluster has the key.
                    self._cluster = self._cluster or self._connect_to_cluster()
            return await _send(self._cluster.pipeline(), commands)
        except (redis.RedisError, RedisClusterException) as error:
            message = f"The response store failed ({type(error).__name__}). Check the server that --store names."
            raise ApiError(503, message, code="store_unavailable", retry_after="1") from error

    def _connect_to_cluster(self) -> redis.RedisCluster:
        """This client cannot wait for a connection, so it may open one for each caller."""
        return redis.RedisCluster.from_url(self._url, max_connections=self._max_callers, retry=self._retry, **_TIMEOUTS)


async def _send(pipeline: Any, commands: list[_Command]) -> list[Any]:
    async with pipeline:
        for command in commands:
            pipeline.execute_command(*command)
        return list(await pipeline.execute())
