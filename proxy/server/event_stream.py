"""A streamed reply on its way to the client.

Headers wait for the engine to accept the request, so that an early error keeps its status. They go out sooner only
when the client would otherwise hear nothing for a whole keep-alive period.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from aiohttp import web

from proxy.dialects.writer import Writer, join_text_events
from proxy.reply import ReplyEvent
from proxy.server.chunked import CHUNK, start_response

_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """Writes one reply's events to the client as server-sent events."""

    def __init__(self, http_request: web.Request, writer: Writer) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self.is_open = False
        self._http_request, self._writer = http_request, writer
        self._opening = asyncio.Lock()
        self._chunked_socket: asyncio.Transport | None = None
        self._last_write = monotonic()

    async def emit(self, choice: int, events: list[ReplyEvent]) -> None:
        """Send the events in one write. Waits while the client's socket is full, and raises if the client has left."""
        opening = b"" if self.is_open else await self._open()
        data = opening + self._writer.write(choice, join_text_events(events) if len(events) > 1 else events)
        if not data:
            return
        self._last_write = monotonic()
        socket = self._chunked_socket
        if socket is None or opening or socket.is_closing() or socket.get_write_buffer_size():
            await self.response.write(data)
        else:
            # With nothing queued there is nothing to wait for, and aiohttp's layers cost more than the writer does.
            socket.write(CHUNK % (len(data), data))

    async def keep_alive(self, period: float) -> None:
        """Send an event after each `period` of silence, until cancelled. Some clients time events, and not bytes."""
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._last_write + period - monotonic())
                if monotonic() - self._last_write >= period:
                    self._last_write = monotonic()
                    await self.response.write(await self._open() + self._writer.keep_alive())

    async def close(self, last: bytes) -> None:
        with suppress(ConnectionError):
            await self.response.write_eof(last)

    async def _open(self) -> bytes:
        """Send the headers. The first caller gets the reply's opening events, to write before its own."""
        async with self._opening:
            if self.is_open:
                return b""
            self._chunked_socket = await start_response(self._http_request, self.response)
            self.is_open = True
            return self._writer.start()
