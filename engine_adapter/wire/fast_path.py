"""A read that is exactly one HTTP chunk goes straight to the reader that waits for it. All else goes to aiohttp.

Nearly every token arrives that way, and aiohttp's parser and buffer cost as much as all our work on it. Between chunks
its parser has no state, so it does not miss those that it never sees. It keeps the framing, the flow control, the
errors and the connection.
"""

import asyncio
from collections.abc import Awaitable

from aiohttp import ClientResponse


class ChunkFastPath(asyncio.Protocol):
    def __init__(self, response: ClientResponse) -> None:
        self._content, self._loop = response.content, asyncio.get_running_loop()
        self._waiter: asyncio.Future[bytes] | None = None
        self._last_read = b""
        self.is_open = False
        """aiohttp stands between chunks and holds nothing, so `next_chunk` may be used."""
        self._transport = response.connection.transport if response.connection else None
        if self._transport:
            self._theirs: asyncio.Protocol = self._transport.get_protocol()  # type: ignore[assignment]
            self._transport.set_protocol(self)
            self._content.on_eof(self.close)  # aiohttp then lends the connection to another request.

    def next_chunk(self) -> Awaitable[bytes]:
        """Empty if the next thing to happen was left to aiohttp."""
        self._waiter = self._loop.create_future()
        return self._waiter

    async def read(self) -> bytes:
        """By way of aiohttp. If it gives just the body of the last read, it too took that for one whole chunk."""
        body = await self._content.readany()
        self.is_open = bool(body) and self._last_read == b"%x\r\n%b\r\n" % (len(body), body)
        return body

    def data_received(self, data: bytes) -> None:
        waiter = self._waiter
        if waiter and not waiter.done():
            size, _, rest = data.partition(b"\r\n")
            if len(rest) > 2 and size == b"%x" % (len(rest) - 2) and rest[-2:] == b"\r\n":
                waiter.set_result(rest[:-2])
                return
        self._yield_to_aiohttp()
        self._last_read = data
        self._theirs.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._yield_to_aiohttp()
        self._theirs.connection_lost(exc)

    def pause_writing(self) -> None:
        self._theirs.pause_writing()

    def resume_writing(self) -> None:
        self._theirs.resume_writing()

    def set_exception(self, error: BaseException) -> None:
        self._yield_to_aiohttp()
        self._content.set_exception(error)

    def close(self) -> None:
        self._yield_to_aiohttp()
        transport, self._transport = self._transport, None
        if transport and not transport.is_closing():
            transport.set_protocol(self._theirs)

    def _yield_to_aiohttp(self) -> None:
        self.is_open, self._last_read = False, b""
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(b"")
