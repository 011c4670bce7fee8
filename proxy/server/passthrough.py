"""Routes that we have nothing to add to go to the upstream and back. Any other is closed until listed."""

import asyncio
import math
from contextlib import suppress
from time import monotonic

from aiohttp import ClientResponse, web
from multidict import CIMultiDict

from engine_adapter.contract import Json
from engine_adapter.salt import SALT_HEADER, salted
from engine_adapter.upstream import Upstream
from engine_adapter.wire.timeouts import Timeouts, Watchdog
from proxy.dialects.refusals import refuse_paths, refuse_templates
from proxy.json_text import dumps, loads
from proxy.offload import offloaded
from proxy.server import body, reply_headers, slots
from proxy.settings import Settings

_OPENAI_ROUTES = (
    *("/v1/completions", "/v1/embeddings", "/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/translations"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
)
"""A server guards these as it does chat."""
_GENERATING = ("/generate", "/invocations", "/v1/chat/completions/batch", "/completion", "/completions", "/infill")
_SERVER_ROUTES = {
    "GET": (
        *("/version", "/ping", "/load", "/v1/loads", "/health_generate", "/is_sleeping", "/is_paused"),
        *("/model_info", "/get_model_info", "/tokenizer_info", "/api/version", "/api/tags"),
    ),
    "POST": (
        *("/ping", "/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/apply-template"),
        *("/v1/chat/completions/render", "/v1/completions/render", *_GENERATING),
        *("/classify", "/v1/classify", "/score", "/v1/score", "/pooling", "/encode", "/embedding", "/embeddings"),
        "/v2/embed",
    ),
}
"""None changes the server, or shows its command line or another caller's prompt. Some servers guard none of them."""
_ABOUT_THE_BODY = ("Content-Type", "Accept", "Accept-Encoding", "Accept-Language")
"""Not its length or encoding: we have decoded the request's body."""


def routes(upstream: Upstream, settings: Settings) -> list[web.RouteDef]:
    relay = _Relay(upstream, settings.max_depth)
    return [
        *(web.route("*", path, relay.untouched) for path in dict.fromkeys(settings.pass_route)),
        *(web.post(path, relay.openai) for path in _OPENAI_ROUTES if path not in settings.pass_route),
        *(
            web.route(method, path, relay.guarded)
            for method, paths in _SERVER_ROUTES.items()
            for path in paths
            if path not in settings.pass_route
        ),
    ]


class _Relay:
    def __init__(self, upstream: Upstream, max_depth: int) -> None:
        self._upstream, self._max_depth = upstream, max_depth

    async def untouched(self, request: web.Request) -> web.StreamResponse:
        return await self._send(request, await self._path(request), request[body.BYTES])

    async def openai(self, request: web.Request) -> web.StreamResponse:
        raw = request[body.BYTES]
        with suppress(ValueError, RecursionError):  # The server cannot read a template in it either.
            fields = await offloaded(lambda: loads(raw), size=len(raw))
            refuse_templates(fields if isinstance(fields, dict) else {})
        return await self._send(request, await self._path(request), await self._salted(request))

    async def guarded(self, request: web.Request) -> web.StreamResponse:
        """Under chat's rules: the caller must have access to the model, and may name no template or path."""
        await self._upstream.authorize(request[slots.UPSTREAM_HEADERS])
        if request[body.BYTES]:
            fields = await self._fields(request)
            refuse_templates(fields)
            refuse_paths(fields)
        return await self._send(request, request.rel_url.raw_path_qs, await self._salted(request))

    async def _path(self, request: web.Request) -> str:
        path = request.rel_url.raw_path_qs
        if request.path in _OPENAI_ROUTES and path.startswith("/v1/"):
            return (await self._upstream.engine(request[slots.UPSTREAM_HEADERS])).prefix + path.removeprefix("/v1")
        return path

    async def _salted(self, request: web.Request) -> bytes:
        """A key's prompts are kept apart on every route that generates."""
        headers = request[slots.UPSTREAM_HEADERS]
        fills_the_cache = request.path == "/v1/completions" or request.path in _GENERATING
        if fills_the_cache and SALT_HEADER in headers and (await self._upstream.engine(headers)).abilities.salts:
            return dumps(salted(await self._fields(request), headers))
        return request[body.BYTES]

    async def _fields(self, request: web.Request) -> Json:
        raw = request[body.BYTES]
        return await offloaded(lambda: body.parse(raw, self._max_depth), size=len(raw))

    async def _send(self, request: web.Request, path: str, data: bytes) -> web.StreamResponse:
        about_the_body = {name: request.headers[name] for name in _ABOUT_THE_BODY if name in request.headers}
        headers, transport = {**request[slots.UPSTREAM_HEADERS], **about_the_body}, self._upstream.transport
        deadline = monotonic() + transport.timeouts.first_token
        with transport.guard():
            async with asyncio.timeout(transport.timeouts.first_token):
                theirs = await transport.open(request.method, path, headers, data)
            async with theirs:
                return await _pump(request, theirs, deadline, transport.timeouts)


async def _pump(
    request: web.Request, theirs: ClientResponse, deadline: float, timeouts: Timeouts
) -> web.StreamResponse:
    headers = CIMultiDict(reply_headers.end_to_end(theirs.headers.items()))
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
