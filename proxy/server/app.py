"""The routes, and the order of the guards in front of them. A route is guarded unless it is a probe."""

from collections.abc import Awaitable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from engine_adapter.upstream import Upstream
from proxy.gateway import Gateway
from proxy.server import accounting, exchange, passthrough, reply_headers, slots
from proxy.server.access import Keys, Origins
from proxy.server.capture_folder import CaptureFolder
from proxy.server.metrics import Metrics
from proxy.server.probes import Probes
from proxy.server.traffic import Traffic
from proxy.settings import Settings
from proxy.store import Store

_GENERATING = frozenset({"/v1/chat/completions", "/v1/responses", "/v1/messages"})


class Service:
    def __init__(self, settings: Settings, upstream: Upstream, store: Store) -> None:
        self._settings, self._upstream, self._store = settings, upstream, store
        self.gateway = Gateway(upstream, settings)
        self.traffic = Traffic(settings)
        self._metrics = Metrics(self.traffic)
        self.probes = Probes(settings, upstream, self._metrics)

    def application(self) -> web.Application:
        settings, origins = self._settings, Origins(self._settings)
        guards: list[Middleware] = [
            accounting.accounting(self._metrics),
            accounting.shape_errors,
            origins.check,
            Keys(settings).check,
            self.traffic.admit,
            reply_headers.remember,
        ]
        if settings.capture:
            guards.append(CaptureFolder(settings.capture, settings.capture_max_bytes).record)
        probes = self.probes.routes()
        app = web.Application(
            middlewares=[_except_on(probes, guard) for guard in guards],
            client_max_size=settings.max_body_bytes,
            handler_args={"auto_decompress": False},  # `Traffic` does it, within the limit
        )
        app.on_response_prepare.extend([accounting.label, origins.label, reply_headers.label])
        app.add_routes(probes)
        app.add_routes([web.get("/v1/models", self._models), web.get("/v1/models/{id:.+}", self._model)])
        for route in exchange.routes(self.gateway, self._store, settings):
            handler = route.handler if route.path in _GENERATING else self._authorized(route.handler)
            app.router.add_route(route.method, route.path, handler)
        app.add_routes(passthrough.routes(self._upstream, settings))
        return app

    def _authorized(self, handler: Handler) -> Handler:
        """A protected server stays protected on a route that we answer without it."""

        async def authorized(request: web.Request) -> web.StreamResponse:
            await self._upstream.authorize(request[slots.UPSTREAM_HEADERS])
            return await handler(request)

        return authorized

    async def _models(self, request: web.Request) -> web.Response:
        models = await self._upstream.models(request[slots.UPSTREAM_HEADERS])
        return web.json_response({"object": "list", "data": models})

    async def _model(self, request: web.Request) -> web.Response:
        for model in await self._upstream.models(request[slots.UPSTREAM_HEADERS]):
            if model["id"] == request.match_info["id"]:
                return web.json_response(model)
        raise web.HTTPNotFound


def _except_on(routes: Sequence[web.RouteDef], guard: Middleware) -> Middleware:
    exempt = {route.handler for route in routes}

    @web.middleware
    def guarded(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
        return handler(request) if request.match_info.handler in exempt else guard(request, handler)

    return guarded
