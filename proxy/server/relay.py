"""One request goes to the upstream, and its reply comes back as it arrives. Neither is read."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from aiohttp import ClientResponse, HttpVersion11, web
from multidict import CIMultiDict

from engine_adapter import SALT_HEADER, ChunkFastPath, Headers, Timeouts, Watchdog
from proxy.backends import Backend
from proxy.server import body, reply_headers, slots
from proxy.server.traffic import settle

Tap = Callable[[bytes], None]
"""Gets each piece of a reply's body, after the client does."""

_ABOUT_THE_BODY = ("Content-Type", "Accept", "Accept-Encoding", "Accept-Language")
"""Not its length or encoding: we have decoded the request's body."""
_OF_OUR_CONNECTION = ("connection", "transfer-encoding", "access-control-")


async def relay(
    request: web.Request, backend: Backend, path: str, data: bytes, tap: Tap | None = None
) -> web.StreamResponse:
    about_the_body = {name: request.headers[name] for name in _ABOUT_THE_BODY if name in request.headers}
    callers = _as_sent(request) if backend.settings.shadow else request[slots.CALLER_HEADERS]
    headers = {**backend.headers(callers), **about_the_body}
    transport = backend.upstream.transport
    deadline = monotonic() + transport.timeouts.first_token
    if body.WEIGHT in request:
        settle(request, choices=1)
    with transport.guard():
        async with asyncio.timeout(transport.timeouts.first_token):
            theirs = await transport.open(request.method, path, headers, data)
        async with theirs:
            return await _pump(request, theirs, deadline, transport.timeouts, tap)


async def restore_headers(request: web.Request, response: web.StreamResponse) -> None:
    """For shadow mode. It comes last, and takes back what we and aiohttp have added to the upstream's headers."""
    if head := request.get(slots.RELAYED_HEAD):
        ours = [(name, value) for name, value in response.headers.items() if _is_ours_to_say(name, value)]
        response.headers.clear()
        response.headers.extend([*head.headers.items(), *ours])


def _is_ours_to_say(name: str, value: str) -> bool:
    return name.lower().startswith(_OF_OUR_CONNECTION) or (name, value) == ("Vary", "Origin")


def _as_sent(request: web.Request) -> Headers:
    """Without our salt, and without the key that we copy from one header to another."""
    headers = {name: value for name, value in request[slots.CALLER_HEADERS].items() if name in request.headers}
    if SALT_HEADER in headers and (salt := request.headers[SALT_HEADER]).isascii():
        headers[SALT_HEADER] = salt
    return headers


async def _pump(
    request: web.Request, theirs: ClientResponse, deadline: float, timeouts: Timeouts, tap: Tap | None
) -> web.StreamResponse:
    # aiohttp's parsed headers spell the names that it knows in its own way.
    spelled = ((name.decode(errors="replace"), value.decode(errors="replace")) for name, value in theirs.raw_headers)
    head = slots.Head(theirs.status, CIMultiDict(reply_headers.end_to_end(spelled)))
    request[slots.RELAYED_HEAD] = head
    ours = web.StreamResponse(status=theirs.status, reason=theirs.reason, headers=head.headers)
    if theirs.content_type == "text/event-stream":
        ours.headers["X-Accel-Buffering"] = "no"
    content = ChunkFastPath(theirs)
    watchdog = Watchdog(content, deadline, timeouts)
    try:
        await ours.prepare(request)
        socket = request.transport if ours.headers.get("Transfer-Encoding") == "chunked" else None
        if ours.content_length is None and request.version < HttpVersion11:
            ours.force_close()  # In HTTP/1.0 only that ends the body, and aiohttp may keep it open.
        while chunk := (content.is_open and await content.next_chunk()) or await content.read():
            try:
                if socket is None or socket.is_closing() or socket.get_write_buffer_size():
                    watchdog.deadline = math.inf  # A slow client is not a stalled engine.
                    await ours.write(chunk)
                else:
                    socket.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            finally:
                if tap:
                    tap(chunk)
            watchdog.deadline = monotonic() + timeouts.stall
        await ours.write_eof()
    except ConnectionResetError:
        if request.transport and not request.transport.is_closing():
            raise
        # The client has left, which is no fault of the upstream.
    finally:
        watchdog.cancel()
        content.close()
    return ours
