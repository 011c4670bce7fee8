"""A pool that does not lend a connection which the server has closed.

Once a request has left, nothing tells whether the server read it, so it is never sent again. The check comes before.
"""

import select
from typing import Any

import aiohttp
from aiohttp.connector import Connection

_KEEP_ALIVE = 1
"""Seconds. Below the 2 to 5 after which gunicorn, uvicorn and llama.cpp close an idle connection."""
_MOST_DISCARDED = 64
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)


class _CheckedPool(aiohttp.BaseConnector):
    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        for _ in range(_MOST_DISCARDED):
            connection = await super().connect(*arguments, **options)
            if not _has_hung_up(connection):
                break
            connection.close()
        return connection


class _TcpPool(_CheckedPool, aiohttp.TCPConnector):
    pass


class _UnixPool(_CheckedPool, aiohttp.UnixConnector):
    pass


def pool(socket: str | None) -> aiohttp.BaseConnector:
    if socket:
        return _UnixPool(socket, limit=0, keepalive_timeout=_KEEP_ALIVE)
    return _TcpPool(limit=0, keepalive_timeout=_KEEP_ALIVE)


def _has_hung_up(connection: Connection) -> bool:
    """The kernel knows before a busy event loop does."""
    if connection.transport is None or connection.transport.is_closing():
        return True
    poller = select.poll()
    poller.register(connection.transport.get_extra_info("socket").fileno(), _HUNG_UP)
    return bool(poller.poll(0))
