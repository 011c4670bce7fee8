"""The routes, and the order of the middleware in front of them. Only the health routes skip the middleware."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from proxy.backends import Backends
from proxy.budget import Budget
from proxy.server import accounting, dialect_routes, error_replies, passthrough, relay, reply_headers, request_keys
from proxy.server.access import ApiKeys, Origins
from proxy.server.admission import Admission
from proxy.server.capture_folder import CaptureFolder
from proxy.server.health import Health
from proxy.server.metrics import Metrics
from proxy.server.shadow import detached
from proxy.server.shadow import routes as shadow
from proxy.settings import Settings
from proxy.store import open_store


class ProxyApp:
    """Everything that answers requests in one process."""

    def __init__(self, settings: Settings, engine_sockets: Mapping[str | None, str], budget: Budget) -> None:
        self._settings, self._budget = settings, budget
        self._store = open_store(settings)
        self.backends = Backends(settings, engine_sockets, on_discovery=budget.measure_baseline)
        self.admission = Admission(settings, budget)
        self._metrics = Metrics(budget)
        self._keys = ApiKeys(settings)
        self._health = Health(self.backends, self._metrics, self._keys)

    def aiohttp_application(self) -> web.Application:
        settings = self._settings
        origins = Origins(settings)
        # A request passes through these from first to last.
        middlewares: list[Middleware] = [
            accounting.middleware(self._metrics),
            error_replies.shape_errors,
            origins.check,
            self._keys.check,
            self.admission.admit,
            reply_headers.remember,
        ]
        if settings.capture:
            middlewares.append(CaptureFolder(settings, self._budget).record)
        if settings.shadow:
            middlewares.insert(0, detached.detach)
        health_routes = self._health.routes()
        app = web.Application(
            middlewares=[_except_on(health_routes, middleware) for middleware in middlewares],
            client_max_size=settings.max_body_bytes,
        )
        # These run in order, just before a response's headers are sent.
        app.on_response_prepare.append(accounting.add_request_id)
        app.on_response_prepare.append(error_replies.on_headers_sent)
        app.on_response_prepare.append(origins.add_headers)
        app.on_response_prepare.append(reply_headers.add_upstream_headers)
        app.add_routes(health_routes)
        if settings.shadow:
            app.on_response_prepare.append(relay.restore_headers)
            app.add_routes(shadow.routes(self.backends, self._budget, settings))
        else:
            app.add_routes(dialect_routes.routes(self.backends, self._store, settings))
        # Shadow mode relays the server's own list, unless a config file has given the models other names.
        if not settings.shadow or settings.models:
            app.add_routes([web.get("/v1/models", self._models)])
        app.add_routes([web.get("/v1/models/{id:.+}", self._model)])
        app.add_routes(passthrough.routes(self.backends, settings))
        return app

    async def drain(self) -> None:
        """Fail /readyz, keep serving for the drain delay, then wait for the requests that are running."""
        self._health.is_stopping = True
        await asyncio.sleep(self._settings.drain_delay)
        await self.admission.drain(self._settings.grace_period)

    async def close(self) -> None:
        await self.backends.close()
        await self._store.close()

    async def _models(self, request: web.Request) -> web.Response:
        models = await self.backends.models(request[request_keys.CALLER_HEADERS])
        return web.json_response({"object": "list", "data": models})

    async def _model(self, request: web.Request) -> web.Response:
        for model in await self.backends.models(request[request_keys.CALLER_HEADERS]):
            if model["id"] == request.match_info["id"]:
                return web.json_response(model)
        raise web.HTTPNotFound


def _except_on(routes: Sequence[web.RouteDef], middleware: Middleware) -> Middleware:
    exempt = {route.handler for route in routes}

    @web.middleware
    def unless_exempt(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
        return handler(request) if request.match_info.handler in exempt else middleware(request, handler)

    return unless_exempt
