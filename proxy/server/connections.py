"""Clients' connections are accepted promptly under any load, and bounded in size and time while they are idle.

aiohttp has no public way to learn when a connection is idle, so `_Connection` subclasses its protocol class.
"""

import asyncio
import socket
from collections import OrderedDict
from typing import Any

from aiohttp import EMPTY_PAYLOAD, StreamReader, web

from engine_adapter import MAX_HEADER_BYTES
from proxy.budget import IDLE_CONNECTION_BYTES
from proxy.server.health import answer_if_healthz

MAX_HEAD_BYTES = 4 * MAX_HEADER_BYTES
"""The most that a request line and its headers may take together."""
_CONNECTION_BYTES = 8 * 1024
"""What a connection holds before it has received anything."""
_MAX_ACCEPTS_AT_ONCE = 256
_PAUSE_SECONDS = 0.1
"""How long to stop accepting when no file descriptor is free."""

# `_Connection` reads the first of these undocumented names and overrides the second. If the second were gone, idle
# connections would go uncounted with no error.
for _name in ("_messages", "finish_response"):
    if not hasattr(web.RequestHandler, _name):
        raise ImportError(f"This version of aiohttp is not supported: it has no RequestHandler.{_name}.")


class Connections:
    """Accepts connections for aiohttp, and closes the longest idle ones when together they hold too much memory.

    uvloop itself accepts only one connection on each pass of the loop, which starves health checks under load.
    """

    def __init__(self, listener: socket.socket, server: web.Server, idle_timeout: float) -> None:
        self._listener, self._server, self._idle_timeout = listener, server, idle_timeout
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[Any]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._idle: OrderedDict[_Connection, int] = OrderedDict()
        """The bytes that each idle connection holds. The longest idle comes first."""
        self._idle_bytes = 0
        listener.setblocking(False)

    def start(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def stop(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        if self._pause:
            self._pause.cancel()

    def note_idle(self, connection: "_Connection", size: int) -> None:
        self._idle_bytes += size - self._idle.get(connection, 0)
        self._idle[connection] = size
        while self._idle_bytes > IDLE_CONNECTION_BYTES:
            self._close_oldest()

    def forget(self, connection: "_Connection") -> None:
        self._idle_bytes -= self._idle.pop(connection, 0)

    def _close_oldest(self) -> None:
        oldest = next(iter(self._idle))
        self.forget(oldest)
        oldest.force_close()

    def _accept(self) -> None:
        for _ in range(_MAX_ACCEPTS_AT_ONCE):
            try:
                client, _ = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError:  # We are out of file descriptors.
                if self._idle:
                    self._close_oldest()
                else:
                    self.stop()
                    self._pause = self._loop.call_later(_PAUSE_SECONDS, self.start)
                return
            if answer_if_healthz(client):
                continue
            task = self._loop.create_task(self._serve(client))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)

    async def _serve(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: _Connection(self, self._server, self._idle_timeout), client
            )
        except OSError:
            client.close()


class _Connection(web.RequestHandler):
    """One client's connection. It tells `Connections` when it is idle, and how many bytes it then holds.

    An idle connection holds its last request's head (the request line and headers), and any part of the next head.
    """

    def __init__(self, connections: Connections, server: web.Server, idle_timeout: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=idle_timeout,
            access_log=None,  # type: ignore[arg-type]
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=2**16,
            auto_decompress=False,  # `Admission` decompresses a body, within the limit on its size.
        )
        self._connections = connections
        self._body: StreamReader = EMPTY_PAYLOAD
        self._is_idle = True
        self._last_head_bytes = self._next_head_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._note_if_idle()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        is_head = self._body.is_eof()  # The last request's body has ended, so these bytes are part of a head.
        queued = len(self._messages)  # aiohttp queues a (head, body) pair for each request that it has parsed.
        super().data_received(data)
        if len(self._messages) > queued:
            self._body = self._messages[-1][1]
            self._is_idle = False
            self._next_head_bytes = 0
            self._connections.forget(self)
        elif is_head:
            self._next_head_bytes += len(data)
            if self._next_head_bytes > MAX_HEAD_BYTES:
                self.force_close()
            self._note_if_idle()

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        finished = await super().finish_response(request, resp, start_time)
        if isinstance(resp, web.Response):
            resp.body = None  # aiohttp keeps the last response for as long as the connection lasts.
        self._is_idle = not self._messages
        self._last_head_bytes = head_bytes(request)
        self._note_if_idle()
        return finished

    def _note_if_idle(self) -> None:
        if self._is_idle and self.transport:
            self._connections.note_idle(self, _CONNECTION_BYTES + self._last_head_bytes + self._next_head_bytes)


def head_bytes(request: web.BaseRequest) -> int:
    """The memory that a request's head takes. aiohttp keeps the path and each header twice, as bytes and as text."""
    return 2 * (len(request.raw_path) + sum(len(name) + len(value) for name, value in request.raw_headers))
