"""Requests in progress are bounded in number, size and time. At shutdown each ends whole or in an explicit error."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.budget import CURRENT_LEASE, Budget, Lease
from proxy.errors import ApiError
from proxy.server import body, slots
from proxy.server.connections import head_bytes
from proxy.server.content_encoding import decoded
from proxy.settings import Limits

REQUEST_BYTES = 96 * 1024
"""What a stream holds besides its text: two sockets' buffers, tasks and a parser session."""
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


def settle(request: web.Request, choices: int) -> None:
    """Once its prompt is built, a request needs only its messages, and for each choice what goes to the engine."""
    request.pop(body.BYTES, None)
    if lease := CURRENT_LEASE.get():
        weight = request[body.WEIGHT]
        lease.resize(2 * head_bytes(request) + weight.parsed + choices * (REQUEST_BYTES + 2 * weight.size))


def _drop_tracebacks(error: BaseException | None) -> None:
    """A traceback ties a request's frames into cycles, which would keep its body long after its lease has ended."""
    pending, seen = [error], set()
    while pending:
        if (each := pending.pop()) and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = None
            pending += [each.__cause__, each.__context__, *getattr(each, "exceptions", ())]


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again.", code="shutting_down", retry_after="1")


class Traffic:
    def __init__(self, limits: Limits, budget: Budget) -> None:
        self._limits, self._budget = limits, budget
        self._requests: dict[int, web.Request] = {}
        self._idle = asyncio.Event()
        self._idle.set()
        self._closed = False

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._closed:
            raise _shutting_down()
        lease, task = self._budget.open(), asyncio.current_task()
        assert task is not None
        # The task goes on until the reply is written, which a slow client can put off.
        task.add_done_callback(lambda _: lease.release())
        CURRENT_LEASE.set(lease)
        self._requests[id(request)] = request
        self._idle.clear()
        try:
            async with cutoff(request):
                await self._receive(request, lease)
                return await handler(request)
        except (ApiError, asyncio.CancelledError) as error:
            _drop_tracebacks(error)
            raise
        finally:
            _drop_tracebacks(request.get(slots.ERROR))
            del self._requests[id(request)]
            request.pop(body.BYTES, None)  # The request may live on, on an idle connection.
            if not self._requests:
                self._idle.set()

    async def _receive(self, request: web.Request, lease: Lease) -> None:
        limit, base = self._limits.max_body_bytes, REQUEST_BYTES + 2 * head_bytes(request)
        if (length := request.content_length or 0) > limit:
            raise web.HTTPRequestEntityTooLarge(limit)
        # A body that cannot fit is refused unread. But bytes that a client has only promised must not shut others out.
        lease.resize(base + 2 * length)
        lease.resize(base)
        chunks, size = [], 0
        try:
            async with asyncio.timeout(seconds := self._limits.client_timeout):
                while chunk := await request.content.readany():
                    if (size := size + len(chunk)) > limit:
                        raise web.HTTPRequestEntityTooLarge(limit)
                    lease.resize(base + 2 * size)
                    chunks.append(chunk)
        except TimeoutError:
            message = f"The request body did not arrive within {seconds:g} seconds (--client-timeout)."
            raise ApiError(408, message, code="request_timeout") from None
        encoding = request.headers.get("Content-Encoding", "")
        request[body.BYTES] = await decoded(b"".join(chunks), encoding, limit)
        lease.resize(base + len(request[body.BYTES]))

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait that long at most for the others."""
        self._closed = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)

    def cut_off(self) -> None:
        self._closed = True
        for request in self._requests.values():
            request[_CUTOFFS][-1].reschedule(0)
