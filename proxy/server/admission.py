"""Requests in progress are bounded in number, size and time. At shutdown each ends whole or in an explicit error."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.budget import CURRENT_LEASE, Budget, Lease
from proxy.errors import ApiError
from proxy.server import body, request_keys
from proxy.server.connections import head_bytes
from proxy.server.content_encoding import decode_content
from proxy.settings import Limits

REQUEST_BYTES = 96 * 1024
"""What a stream holds besides its text: two sockets' buffers, tasks and a parser session."""
_SHUTDOWN_TIMERS: web.RequestKey[list[asyncio.Timeout]] = web.RequestKey("shutdown_timers")


@asynccontextmanager
async def shutdown_cutoff(request: web.Request) -> AsyncIterator[None]:
    """Raises `ApiError` from the enclosed work if the grace period ends before the work does.

    Every request runs inside one of these. Only the innermost fires, so a stream adds its own, to catch the error and
    send it as an event.
    """
    outer = request.get(_SHUTDOWN_TIMERS, [])
    timer = asyncio.timeout(None)
    request[_SHUTDOWN_TIMERS] = [*outer, timer]
    try:
        async with timer:
            yield
    except TimeoutError:
        if not timer.expired():
            raise
        raise _shutting_down() from None
    finally:
        request[_SHUTDOWN_TIMERS] = outer


def shrink_lease(request: web.Request, choices: int) -> None:
    """Call this once the prompt is built. The request then holds only its messages, and a prompt for each choice."""
    request.pop(body.BYTES, None)
    if lease := CURRENT_LEASE.get():
        cost = request[body.COST]
        lease.resize(2 * head_bytes(request) + cost.once_parsed + choices * (REQUEST_BYTES + 2 * cost.size))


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


class Admission:
    """The middleware that gives each request a lease and reads its body. It knows the requests that shutdown awaits."""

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
        lease = self._budget.open()
        task = asyncio.current_task()
        assert task is not None
        # The lease ends with the task and not with this call: the reply may still be on its way to a slow client.
        task.add_done_callback(lambda _: lease.release())
        CURRENT_LEASE.set(lease)
        self._requests[id(request)] = request
        self._idle.clear()
        try:
            async with shutdown_cutoff(request):
                await self._receive_body(request, lease)
                return await handler(request)
        except (ApiError, asyncio.CancelledError) as error:
            _drop_tracebacks(error)
            raise
        finally:
            _drop_tracebacks(request.get(request_keys.ERROR))
            del self._requests[id(request)]
            request.pop(body.BYTES, None)  # An idle connection keeps its last request alive.
            if not self._requests:
                self._idle.set()

    async def _receive_body(self, request: web.Request, lease: Lease) -> None:
        limit = self._limits.max_body_bytes
        base = REQUEST_BYTES + 2 * head_bytes(request)
        if (length := request.content_length or 0) > limit:
            raise web.HTTPRequestEntityTooLarge(limit)
        # Try the declared length, to refuse a body that cannot fit before reading it. Then give the bytes back, so that
        # a client cannot shut others out by declaring bodies that it never sends.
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
        request[body.BYTES] = await decode_content(b"".join(chunks), encoding, limit)
        lease.resize(base + len(request[body.BYTES]))

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait up to `seconds` for those in progress."""
        self._closed = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)

    def cut_off(self) -> None:
        """End every request in progress with the error `shutting_down`."""
        self._closed = True
        for request in self._requests.values():
            request[_SHUTDOWN_TIMERS][-1].reschedule(0)
