"""Routes that we have nothing to add to go to the upstream and back untouched. Any other is closed until listed."""

import asyncio
import math
from collections.abc import Iterable
from time import monotonic

from aiohttp import ClientResponse, web
from multidict import CIMultiDict

from engine_adapter.upstream import Upstream
from engine_adapter.wire.timeouts import Timeouts, Watchdog
from proxy.server import slots

_OPEN_ROUTES = (
    "/v1/completions",
    "/v1/embeddings",
    "/v1/audio/speech",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
)
_ABOUT_THE_BODY = ("Content-Type", "Accept", "Accept-Encoding", "Accept-Language")
"""Not its length or encoding: aiohttp has decoded the request's body."""
_NOT_RELAYED = ("connection", "keep-alive", "proxy-", "trailer", "transfer-encoding", "upgrade", "access-control-")
"""Hop-by-hop headers, and the upstream's word on origins, which are ours to allow."""


def routes(upstream: Upstream, extra_paths: Iterable[str]) -> list[web.RouteDef]:
    async def relay(request: web.Request) -> web.StreamResponse:
        headers = {**request[slots.UPSTREAM_HEADERS]}
        path = request.rel_url.raw_path_qs
        if request.path in _OPEN_ROUTES and path.startswith("/v1/"):
            path = (await upstream.engine(headers)).prefix + path.removeprefix("/v1")
        headers |= {name: request.headers[name] for name in _ABOUT_THE_BODY if name in request.headers}
        body, transport = await request.read(), upstream.transport
        deadline = monotonic() + transport.timeouts.first_token
        with transport.guard():
            async with asyncio.timeout(transport.timeouts.first_token):
                theirs = await transport.open(request.method, path, headers, body)
            async with theirs:
                return await _pump(request, theirs, deadline, transport.timeouts)

    methods = dict.fromkeys(_OPEN_ROUTES, "POST") | dict.fromkeys(extra_paths, "*")
    return [web.route(method, path, relay) for path, method in methods.items()]


async def _pump(
    request: web.Request, theirs: ClientResponse, deadline: float, timeouts: Timeouts
) -> web.StreamResponse:
    headers = CIMultiDict((k, v) for k, v in theirs.headers.items() if not k.lower().startswith(_NOT_RELAYED))
    if theirs.content_type == "text/event-stream":
        headers["X-Accel-Buffering"] = "no"
    ours = web.StreamResponse(status=theirs.status, headers=headers)
    watchdog = Watchdog(theirs.content, deadline, timeouts)
    try:
        await ours.prepare(request)
        while chunk := await theirs.content.readany():
            watchdog.deadline = math.inf  # A slow client is not a stalled engine.
            await ours.write(chunk)
            watchdog.deadline = monotonic() + timeouts.stall
    except ConnectionResetError:
        if request.transport and not request.transport.is_closing():
            raise
        # The client has left, which is no fault of the upstream.
    finally:
        watchdog.cancel()
    return ours
