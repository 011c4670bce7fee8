"""The routes, and the order of the guards in front of them. A route is guarded unless it is a probe."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from proxy.backends import Backends
from proxy.budget import Budget
from proxy.server import accounting, exchange, passthrough, relay, reply_headers, slots
from proxy.server.access import Keys, Origins
from proxy.server.capture_folder import CaptureFolder
from proxy.server.health import Health
from proxy.server.metrics import Metrics
from proxy.server.shadow import afterwards
from proxy.server.shadow import routes as shadow
from proxy.server.traffic import Traffic
from proxy.settings import Settings
from proxy.store import open_store


class Service:
    """All that answers requests in one process."""

    def __init__(self, settings: Settings, engine_sockets: Mapping[str | None, str], budget: Budget) -> None:
        self._settings, self._budget, self._store = settings, budget, open_store(settings)
        self.backends = Backends(settings, engine_sockets, on_discovery=budget.measure)
        self.traffic = Traffic(settings, budget)
        self._metrics = Metrics(budget)
        self._probes = Health(self.backends, self._metrics)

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
            guards.append(CaptureFolder(settings, self._budget).record)
        if settings.shadow:
            guards.insert(0, afterwards.detach)
        probes = self._probes.routes()
        app = web.Application(
            middlewares=[_except_on(probes, guard) for guard in guards], client_max_size=settings.max_body_bytes
        )
        app.on_response_prepare.extend([accounting.label, origins.label, reply_headers.label])
        app.add_routes(probes)
        if settings.shadow:
            app.on_response_prepare.append(relay.restore_headers)
            app.add_routes(shadow.routes(self.backends, self._budget))
        else:
            app.add_routes(exchange.routes(self.backends, self._store, settings))
        # Only we know the names in a config file.
        if not settings.shadow or settings.models:
            app.add_routes([web.get("/v1/models", self._models)])
        app.add_routes([web.get("/v1/models/{id:.+}", self._model)])
        app.add_routes(passthrough.routes(self.backends, settings))
        return app

    async def drain(self) -> None:
        self._probes.stopping = True
        await asyncio.sleep(self._settings.drain_delay)
        await self.traffic.drain(self._settings.grace_period)

    async def close(self) -> None:
        await self.backends.close()
        await self._store.close()

    async def _models(self, request: web.Request) -> web.Response:
        models = await self.backends.models(request[slots.CALLER_HEADERS])
        return web.json_response({"object": "list", "data": models})

    async def _model(self, request: web.Request) -> web.Response:
        for model in await self.backends.models(request[slots.CALLER_HEADERS]):
            if model["id"] == request.match_info["id"]:
                return web.json_response(model)
        raise web.HTTPNotFound


def _except_on(routes: Sequence[web.RouteDef], guard: Middleware) -> Middleware:
    exempt = {route.handler for route in routes}

    @web.middleware
    def guarded(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
        return handler(request) if request.match_info.handler in exempt else guard(request, handler)

    return guarded
