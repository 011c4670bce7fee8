"""Requests in progress are bounded in number, size and time. At shutdown each ends whole or in an explicit error."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.errors import ApiError
from proxy.server import body
from proxy.server.content_encoding import decoded
from proxy.settings import Limits

_CUTOFFS: web.RequestKey[list[asyncio.Timeout]] = web.RequestKey("cutoffs")


@asynccontextmanager
async def cutoff(request: web.Request) -> AsyncIterator[None]:
    """Raises `ApiError` from the enclosed work if the grace period ends first.

    Every request is inside one. Only the innermost fires, so a stream that adds its own can report the error itself.
    """
    outer, timer = request.get(_CUTOFFS, []), asyncio.timeout(None)
    request[_CUTOFFS] = [*outer, timer]
    try:
        async with timer:
            yield
    except TimeoutError:
        if not timer.expired():
            raise
        raise _shutting_down() from None
    finally:
        request[_CUTOFFS] = outer


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again.", code="shutting_down", retry_after="1")


class Traffic:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._requests: dict[int, web.Request] = {}
        self._idle = asyncio.Event()
        self._idle.set()
        self._closed = False
        self.opened = asyncio.Event()
        """Requests that arrive while the model loads wait for this."""

    def __len__(self) -> int:
        return len(self._requests)

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._closed:
            raise _shutting_down()
        if len(self) >= self._limits.max_requests:
            message = f"The server is at its limit of {self._limits.max_requests} requests at once (--max-requests)."
            raise ApiError(503, message, code="overloaded", retry_after="1")
        if (request.content_length or 0) > self._limits.max_body_bytes:
            raise web.HTTPRequestEntityTooLarge(self._limits.max_body_bytes)
        self._requests[id(request)] = request
        self._idle.clear()
        try:
            async with cutoff(request):
                await self._receive(request)
                await self.opened.wait()
                return await handler(request)
        finally:
            del self._requests[id(request)]
            request.pop(body.BYTES, None)  # The request may live on, on an idle connection.
            if not self._requests:
                self._idle.set()

    async def _receive(self, request: web.Request) -> None:
        try:
            async with asyncio.timeout(seconds := self._limits.client_timeout):
                data = await request.read()
        except TimeoutError:
            message = f"The request body did not arrive within {seconds:g} seconds (--client-timeout)."
            raise ApiError(408, message, code="request_timeout") from None
        encoding = request.headers.get("Content-Encoding", "")
        request[body.BYTES] = await decoded(data, encoding, self._limits.max_body_bytes)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait that long at most for the others."""
        self._closed = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)

    def cut_off(self) -> None:
        self._closed = True
        for request in self._requests.values():
            request[_CUTOFFS][-1].reschedule(0)
