"""A network read that is exactly one HTTP chunk goes straight to the waiting reader. All else goes to aiohttp.

Nearly every token arrives as one such read, and aiohttp's parser and buffer cost as much as all our own work on it.
Between chunks that parser has no state, so it does not miss the chunks that it never sees. aiohttp still handles chunks
that are split or joined, flow control, errors and the connection.

This is the only place that leans on the internals of aiohttp's client: that its protocol takes bytes through
`data_received`, and the undocumented `on_eof` and `set_exception` of its `StreamReader`. The constructor raises if one
of them is gone.
"""

import asyncio
from collections.abc import Awaitable

from aiohttp import ClientResponse


class ChunkFastPath(asyncio.Protocol):
    """Reads one response's body. It takes the place of aiohttp's protocol on the socket until it is closed.

    Get each piece with `(content.is_open and await content.next_chunk()) or await content.read()`.
    """

    def __init__(self, response: ClientResponse) -> None:
        self._content, self._loop = response.content, asyncio.get_running_loop()
        self._set_exception = self._content.set_exception  # Looked up now, so that it cannot fail in a timer.
        self._waiter: asyncio.Future[bytes] | None = None
        self._last_read = b""
        self.is_open = False
        """aiohttp's parser is between chunks and its buffer is empty, so `next_chunk` may be used."""
        self._transport = response.connection.transport if response.connection else None
        if self._transport:
            self._aiohttp: asyncio.Protocol = self._transport.get_protocol()  # type: ignore[assignment]
            if isinstance(self._aiohttp, asyncio.BufferedProtocol):
                raise TypeError("This version of aiohttp no longer reads through `data_received`.")
            self._transport.set_protocol(self)
            self._content.on_eof(self.close)  # At the end of the body, aiohttp may reuse the connection.

    def next_chunk(self) -> Awaitable[bytes]:
        """The next chunk's body. Empty if whatever came next was passed to aiohttp, so that `read` must be used."""
        self._waiter = self._loop.create_future()
        return self._waiter

    async def read(self) -> bytes:
        """The next piece of the body, from aiohttp. Empty at the end.

        If the last network read was exactly this piece as one chunk, aiohttp is now between chunks, and the fast path
        opens.
        """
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
        self._leave_to_aiohttp()
        self._last_read = data
        self._aiohttp.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave_to_aiohttp()
        self._aiohttp.connection_lost(exc)

    def pause_writing(self) -> None:
        self._aiohttp.pause_writing()

    def resume_writing(self) -> None:
        self._aiohttp.resume_writing()

    def set_exception(self, error: BaseException) -> None:
        """Make the pending read, or the next one, raise `error`."""
        self._leave_to_aiohttp()
        self._set_exception(error)

    def close(self) -> None:
        """Give the socket back to aiohttp's protocol."""
        self._leave_to_aiohttp()
        transport, self._transport = self._transport, None
        if transport and not transport.is_closing():
            transport.set_protocol(self._aiohttp)

    def _leave_to_aiohttp(self) -> None:
        """Shut the fast path, and send a waiting reader back to `read`."""
        self.is_open, self._last_read = False, b""
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(b"")
