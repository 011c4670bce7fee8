"""A store in Redis or Valkey, alone or in a cluster. We bound the age, and the server's `maxmemory` the size.

A cluster refuses a command whose keys lie in different slots, so each command names one key, or the two of a tree.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AskError, RedisClusterException

from proxy.errors import ApiError
from proxy.store import redis_trees
from proxy.store.contract import Store, TreeNode

_TIMEOUT_SECONDS = 5
_TIMEOUTS = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}

_RedisCommand = tuple[str | bytes | int, ...]


class RedisStore(Store):
    """A store that replicas share. It takes the server for a single one until a reply shows that it is a cluster."""

    def __init__(self, url: str, ttl: int, max_callers: int) -> None:
        self._url = url
        self._ttl = ttl
        self._max_callers = max_callers
        self._retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))  # for a pooled connection that went stale
        # A blocking pool makes a burst wait for a connection, where the default pool would fail it.
        pool = redis.BlockingConnectionPool.from_url(url, timeout=_TIMEOUT_SECONDS, retry=self._retry, **_TIMEOUTS)
        self._server = redis.Redis.from_pool(pool)
        self._cluster: redis.RedisCluster | None = None

    async def put(self, entries: Mapping[str, bytes], owner: str = "", node: TreeNode | None = None) -> bool:
        # The node is written first, and must not expire before the entries that name it.
        ttl = self._ttl + _TIMEOUT_SECONDS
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
        # The cache is read first. If a node is added between the two reads, `newest` differs and the cache is not used.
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
        """The whole script is sent each time, since it is short and a server that restarts forgets loaded scripts."""
        [result] = await self._run([("EVAL", script, 2, *redis_trees.keys(tree), *arguments)])
        return result

    async def _run(self, commands: list[_RedisCommand]) -> list[Any]:
        try:
            if self._cluster is None:
                try:
                    return await _send(self._server.pipeline(transaction=False), commands)
                except AskError:  # MOVED or ASK: another server of a cluster has the key.
                    self._cluster = self._cluster or self._connect_to_cluster()
            return await _send(self._cluster.pipeline(), commands)
        except (redis.RedisError, RedisClusterException) as error:
            message = f"The response store failed ({type(error).__name__}). Check the server that --store names."
            raise ApiError(503, message, code="store_unavailable", retry_after="1") from error

    def _connect_to_cluster(self) -> redis.RedisCluster:
        """The cluster client cannot wait for a free connection, so it may open one for each request in progress."""
        return redis.RedisCluster.from_url(self._url, max_connections=self._max_callers, retry=self._retry, **_TIMEOUTS)


async def _send(pipeline: Any, commands: list[_RedisCommand]) -> list[Any]:
    async with pipeline:
        for command in commands:
            pipeline.execute_command(*command)
        return list(await pipeline.execute())
