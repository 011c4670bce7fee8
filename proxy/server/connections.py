"""Clients' connections: accepted promptly under any load, and bounded in size and time while they have no request."""

import asyncio
import socket
from collections import OrderedDict
from typing import Any

from aiohttp import EMPTY_PAYLOAD, StreamReader, web

from engine_adapter import MAX_HEADER_BYTES
from proxy.budget import IDLE_CONNECTION_BYTES
from proxy.server.health import answer_if_liveness_probe

MAX_HEAD_BYTES = 4 * MAX_HEADER_BYTES
_CONNECTION_BYTES = 8 * 1024
_ACCEPTED_AT_ONCE = 256
_PAUSE_SECONDS = 0.1


class Connections:
    """Accepts for aiohttp. uvloop takes one connection on each turn of the loop, which starves probes under load."""

    def __init__(self, listener: socket.socket, server: web.Server, idle_timeout: float) -> None:
        self._listener, self._server, self._idle_timeout = listener, server, idle_timeout
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[Any]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._idle: OrderedDict[_Connection, int] = OrderedDict()
        """The bytes that each holds, the longest idle first."""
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
        for _ in range(_ACCEPTED_AT_ONCE):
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
            if answer_if_liveness_probe(client):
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
    """Tells `Connections` when it is idle, and what it then holds: the last request's head, and the next one's."""

    def __init__(self, connections: Connections, server: web.Server, idle_timeout: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=idle_timeout,
            access_log=None,  # type: ignore[arg-type]
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=2**16,
            auto_decompress=False,  # `Traffic` does it, within the limit
        )
        self._connections = connections
        self._body: StreamReader = EMPTY_PAYLOAD
        self._is_idle = True
        self._last_head = self._next_head = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._report()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        is_head, waiting = self._body.is_eof(), len(self._messages)
        super().data_received(data)
        if len(self._messages) > waiting:
            self._body, self._is_idle, self._next_head = self._messages[-1][1], False, 0
            self._connections.forget(self)
        elif is_head:
            self._next_head += len(data)
            if self._next_head > MAX_HEAD_BYTES:
                self.force_close()
            self._report()

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        finished = await super().finish_response(request, resp, start_time)
        if isinstance(resp, web.Response):
            resp.body = None  # aiohttp keeps the last response for as long as the connection lasts.
        self._is_idle, self._last_head = not self._messages, head_bytes(request)
        self._report()
        return finished

    def _report(self) -> None:
        if self._is_idle and self.transport:
            self._connections.note_idle(self, _CONNECTION_BYTES + self._last_head + self._next_head)


def head_bytes(request: web.BaseRequest) -> int:
    """aiohttp keeps the request line and each header twice, as bytes and as text."""
    return 2 * (len(request.raw_path) + sum(len(name) + len(value) for name, value in request.raw_headers))
