"""The dialects' routes in shadow mode. A request is not even parsed until its reply has been sent."""

import asyncio
from contextlib import suppress
from time import monotonic

from aiohttp import web

from engine_adapter import EngineError
from proxy.audit.routes import ROUTES
from proxy.backends import Backend, Backends
from proxy.budget import Budget
from proxy.errors import ApiError
from proxy.offload import offloaded
from proxy.server import body, slots
from proxy.server.relay import relay
from proxy.server.shadow.afterwards import release
from proxy.server.shadow.check import Checks
from proxy.server.shadow.model_name import ModelName
from proxy.server.shadow.recording import Recording
from proxy.server.shadow.verdict import Verdict

_UNCHECKED = ("/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1/responses/compact")
_STORED = r"/v1/responses/{id:\w[\w.:-]*}"
"""No id can lead out of this route."""
_SIZE_OF_A_BYTE = 4
"""Finding the model's name costs as much as parsing so many."""


def routes(backends: Backends, budget: Budget) -> list[web.RouteDef]:
    shadow = _Shadow(backends, budget)
    has_names = any(backend.name for backend in backends)
    return [
        *(web.post(path, shadow.checked) for path in ROUTES),
        *(web.post(path, shadow.unchecked) for path in _UNCHECKED),
        web.get(_STORED, shadow.stored),
        web.delete(_STORED, shadow.stored),
        web.get(f"{_STORED}/input_items", shadow.stored),
        web.post(f"{_STORED}/cancel", shadow.stored),
        *([] if has_names else [web.get("/v1/models", shadow.unchecked)]),
    ]


class _Shadow:
    def __init__(self, backends: Backends, budget: Budget) -> None:
        self._backends, self._budget, self._checks = backends, budget, Checks(budget)
        self._servers = list({backend.upstream.transport.url: backend for backend in backends}.values())

    async def checked(self, request: web.Request) -> web.StreamResponse:
        backend, data = await self._route(request)
        verdict = request[slots.SHADOW] = Verdict(model=backend.name)
        recording, has_failed = Recording(self._budget), False
        try:
            response = await relay(request, backend, request.rel_url.raw_path_qs, data, recording.add)
            release(request, response)
            return response
        except Exception:
            has_failed = True
            raise
        finally:
            # Also when the client has left: an SDK hangs up as soon as it has the last event.
            verdict.reply_ended_at, head = monotonic(), request.get(slots.RELAYED_HEAD)
            if has_failed or (head and head.status != 200):
                verdict.result = "server_error"
            elif head:
                await self._checks.run(request, backend, head.headers, recording, verdict)

    async def unchecked(self, request: web.Request) -> web.StreamResponse:
        backend, data = await self._route(request)
        return await relay(request, backend, request.rel_url.raw_path_qs, data)

    async def stored(self, request: web.Request) -> web.StreamResponse:
        backend = self._servers[0] if len(self._servers) == 1 else await self._holder(request.match_info["id"])
        return await relay(request, backend, request.rel_url.raw_path_qs, request[body.BYTES])

    async def _route(self, request: web.Request) -> tuple[Backend, bytes]:
        """The backend, and the body to send it."""
        data, only = request[body.BYTES], self._backends.only
        if only and only.name is None:
            return only, data
        name = await offloaded(lambda: ModelName(data), size=_SIZE_OF_A_BYTE * len(data))
        backend = await self._backends.find(name.given)
        request[slots.MODEL], theirs = str(backend.name), str(backend.model_for(None))
        with suppress(ApiError):  # The server will say what is wrong, in its own words.
            theirs = (await backend.gateway.choose(theirs, backend.headers(request[slots.CALLER_HEADERS]))).name
        return backend, name.replaced_by(theirs)

    async def _holder(self, response_id: str) -> Backend:
        """The servers are asked with our own keys, so that no caller's key goes to another model's server."""

        async def has_it(backend: Backend) -> bool:
            transport = backend.upstream.transport
            with suppress(EngineError):
                path = f"/v1/responses/{response_id}"
                return bool(await transport.fetch(path, transport.own_headers, seconds=transport.timeouts.connect))
            return False

        for backend, found in zip(self._servers, await asyncio.gather(*map(has_it, self._servers)), strict=True):
            if found:
                return backend
        message = "No upstream has this response. One that needs a key is asked only if its table has upstream-key."
        raise ApiError(404, message, code="response_not_found", param="response_id")
