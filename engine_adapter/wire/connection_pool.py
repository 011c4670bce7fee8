"""A connection pool that never hands out a connection which the server has already closed.

Once a request has been sent, nothing tells whether the server read it, so we never send it again. That is why each
connection is checked before use.
"""

import select
from typing import Any

import aiohttp
from aiohttp.connector import Connection

_KEEP_ALIVE_SECONDS = 1
"""This is below the 2 to 5 seconds after which gunicorn, uvicorn and llama.cpp close an idle connection."""
_MAX_DISCARDED = 64
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)


class _CheckedPool(aiohttp.BaseConnector):
    """An aiohttp connector that discards dead connections. It overrides only the documented `connect`."""

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        for _ in range(_MAX_DISCARDED):
            connection = await super().connect(*arguments, **options)
            if not _has_hung_up(connection):
                break
            connection.close()
        return connection


class _TcpPool(_CheckedPool, aiohttp.TCPConnector):
    """The pool for a server at a host and port."""


class _UnixPool(_CheckedPool, aiohttp.UnixConnector):
    """The pool for the bundled engine's Unix socket."""


def connection_pool(socket: str | None) -> aiohttp.BaseConnector:
    if socket:
        return _UnixPool(socket, limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
    return _TcpPool(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)


def _has_hung_up(connection: Connection) -> bool:
    """Ask the kernel, which knows of a closed connection before a busy event loop does."""
    if connection.transport is None or connection.transport.is_closing():
        return True
    poller = select.poll()
    poller.register(connection.transport.get_extra_info("socket").fileno(), _HUNG_UP)
    return bool(poller.poll(0))
