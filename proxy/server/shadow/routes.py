"""The dialects' routes in shadow mode. Without --api-key, a request is not parsed until its reply has been sent."""

import asyncio
from contextlib import suppress
from time import monotonic

from aiohttp import web

from engine_adapter import EngineError
from proxy.audit.request_reader import ROUTES
from proxy.backends import Backend, Backends
from proxy.budget import Budget
from proxy.dialects.refusals import refuse_paths, refuse_templates
from proxy.errors import ApiError
from proxy.offload import offloaded
from proxy.server import body, request_keys
from proxy.server.passthrough import fields_if_json
from proxy.server.relay import relay
from proxy.server.shadow.check import CheckRunner, ShadowCheck
from proxy.server.shadow.detached import release_connection
from proxy.server.shadow.model_name import ModelName
from proxy.server.shadow.recording import Recording
from proxy.settings import Settings

_UNCHECKED_ROUTES = ("/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1/responses/compact")
_STORED_ROUTE = r"/v1/responses/{id:\w[\w.:-]*}"
"""An id has no slash and cannot start with a dot, so it cannot lead to another of the server's routes."""
_COST_PER_BYTE = 4
"""Searching one byte for the model's name takes as long as parsing this many bytes of JSON."""


def routes(backends: Backends, budget: Budget, settings: Settings) -> list[web.RouteDef]:
    shadow = _ShadowRoutes(backends, budget, settings)
    has_names = any(backend.name for backend in backends)
    return [
        *(web.post(path, shadow.checked) for path in ROUTES),
        *(web.post(path, shadow.unchecked) for path in _UNCHECKED_ROUTES),
        web.get(_STORED_ROUTE, shadow.stored),
        web.delete(_STORED_ROUTE, shadow.stored),
        web.get(f"{_STORED_ROUTE}/input_items", shadow.stored),
        web.post(f"{_STORED_ROUTE}/cancel", shadow.stored),
        *([] if has_names else [web.get("/v1/models", shadow.unchecked)]),
    ]


class _ShadowRoutes:
    """The handlers that replace those of the dialects in shadow mode."""

    def __init__(self, backends: Backends, budget: Budget, settings: Settings) -> None:
        self._backends, self._budget, self._settings = backends, budget, settings
        self._checks = CheckRunner(budget)
        self._servers = list({backend.upstream.transport.url: backend for backend in backends}.values())

    async def checked(self, request: web.Request) -> web.StreamResponse:
        """Relay a request that generates, and check the reply afterwards."""
        backend, data = await self._resolve_backend(request)
        check = request[request_keys.SHADOW] = ShadowCheck(model=backend.name)
        recording = Recording(self._budget)
        has_failed = False
        try:
            response = await relay(request, backend, request.rel_url.raw_path_qs, data, recording.add)
            release_connection(request, response)
            return response
        except Exception:
            has_failed = True
            raise
        finally:
            # The check runs even if the client has left, since an SDK hangs up as soon as it has the last event.
            check.reply_ended_at = monotonic()
            head = request.get(request_keys.RELAYED_HEAD)
            if has_failed or (head and head.status != 200):
                check.result = "server_error"
            elif head:
                await self._checks.run(request, backend, head.headers, recording, check)

    async def unchecked(self, request: web.Request) -> web.StreamResponse:
        backend, data = await self._resolve_backend(request)
        return await relay(request, backend, request.rel_url.raw_path_qs, data)

    async def stored(self, request: web.Request) -> web.StreamResponse:
        """Relay a request about a stored response to the server that holds it."""
        backend = self._servers[0] if len(self._servers) == 1 else await self._find_holder(request.match_info["id"])
        return await relay(request, backend, request.rel_url.raw_path_qs, request[body.BYTES])

    async def _resolve_backend(self, request: web.Request) -> tuple[Backend, bytes]:
        """The backend, and the body to send it."""
        data, only = request[body.BYTES], self._backends.only
        if self._settings.api_key and data:
            # Our keys say who may chat. They must not also let a caller run a template or name a file on the server.
            fields = await fields_if_json(request, self._settings) or {}
            refuse_templates(fields)
            refuse_paths(fields)
        if only and only.name is None:
            return only, data
        name = await offloaded(lambda: ModelName(data), size=_COST_PER_BYTE * len(data))
        backend = await self._backends.find(name.given)
        request[request_keys.MODEL] = str(backend.name)
        upstream_name = str(backend.model_for(None))
        headers = backend.headers(request[request_keys.CALLER_HEADERS])
        with suppress(ApiError):  # The server will say what is wrong, in its own words.
            upstream_name = (await backend.gateway.choose(upstream_name, headers)).name
        return backend, name.replaced_by(upstream_name)

    async def _find_holder(self, response_id: str) -> Backend:
        """Ask each server for the response. We use our own keys, so no caller's key goes to another model's server."""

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
