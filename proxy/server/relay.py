"""Relays one request to the upstream, and its reply back as it arrives. Neither is parsed."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from aiohttp import ClientResponse, web
from multidict import CIMultiDict

from engine_adapter import SALT_HEADER, ChunkFastPath, Headers, Watchdog
from proxy.backends import Backend
from proxy.server import body, reply_headers, request_keys
from proxy.server.admission import shrink_lease
from proxy.server.chunked import CHUNK, start_response

Tap = Callable[[bytes], None]
"""Gets each piece of a reply's body, after the client does."""

_FORWARDED_BODY_HEADERS = ("Content-Type", "Accept", "Accept-Encoding", "Accept-Language")
"""Content-Length and Content-Encoding are left out, because we have decompressed the request's body."""
_OUR_HEADER_PREFIXES = ("connection", "transfer-encoding", "access-control-")
"""These headers describe our own connection to the client, so the upstream cannot supply them."""


async def relay(
    request: web.Request, backend: Backend, path: str, data: bytes, tap: Tap | None = None
) -> web.StreamResponse:
    body_headers = {name: request.headers[name] for name in _FORWARDED_BODY_HEADERS if name in request.headers}
    callers = _headers_as_sent(request) if backend.settings.shadow else request[request_keys.CALLER_HEADERS]
    headers = {**backend.headers(callers), **body_headers}
    transport = backend.upstream.transport
    deadline = monotonic() + transport.timeouts.first_token
    if body.COST in request:
        shrink_lease(request, choices=1)
    with transport.guard():
        async with asyncio.timeout(transport.timeouts.first_token):
            theirs = await transport.open(request.method, path, headers, data)
        async with theirs:
            return await _relay_reply(request, theirs, backend, deadline, tap)


async def restore_headers(request: web.Request, response: web.StreamResponse) -> None:
    """In shadow mode, remove what we and aiohttp have added to the upstream's headers. This hook must run last."""
    if head := request.get(request_keys.RELAYED_HEAD):
        ours = [(name, value) for name, value in response.headers.items() if _is_our_header(name, value)]
        response.headers.clear()
        response.headers.extend([*head.headers.items(), *ours])


def _is_our_header(name: str, value: str) -> bool:
    return name.lower().startswith(_OUR_HEADER_PREFIXES) or (name, value) == ("Vary", "Origin")


def _headers_as_sent(request: web.Request) -> Headers:
    """The caller's headers without what `ApiKeys` added: our cache salt, and the copy of x-api-key."""
    headers = {name: value for name, value in request[request_keys.CALLER_HEADERS].items() if name in request.headers}
    if SALT_HEADER in headers and (salt := request.headers[SALT_HEADER]).isascii():
        headers[SALT_HEADER] = salt
    return headers


async def _relay_reply(
    request: web.Request, theirs: ClientResponse, backend: Backend, deadline: float, tap: Tap | None
) -> web.StreamResponse:
    # The raw headers keep the upstream's spelling. aiohttp's parsed ones change the case of the names that it knows.
    spelled = ((name.decode(errors="replace"), value.decode(errors="replace")) for name, value in theirs.raw_headers)
    head = request_keys.ResponseHead(theirs.status, CIMultiDict(reply_headers.passed_on(spelled, backend.settings)))
    request[request_keys.RELAYED_HEAD] = head
    ours = web.StreamResponse(status=theirs.status, reason=theirs.reason, headers=head.headers)
    if theirs.content_type == "text/event-stream":
        ours.headers["X-Accel-Buffering"] = "no"
    content = ChunkFastPath(theirs)
    timeouts = backend.upstream.transport.timeouts
    watchdog = Watchdog(content, deadline, timeouts)
    try:
        socket = await start_response(request, ours)
        while chunk := (content.is_open and await content.next_chunk()) or await content.read():
            try:
                if socket is None or socket.is_closing() or socket.get_write_buffer_size():
                    watchdog.deadline = math.inf  # A slow client is not a stalled engine.
                    await ours.write(chunk)
                else:
                    socket.write(CHUNK % (len(chunk), chunk))
            finally:
                if tap:
                    tap(chunk)
            watchdog.deadline = monotonic() + timeouts.stall
        await ours.write_eof()
    except ConnectionResetError:
        if request.transport and not request.transport.is_closing():
            raise
        # The client has left, so the upstream is not to blame.
    finally:
        watchdog.cancel()
        content.close()
    return ours
