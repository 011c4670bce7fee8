"""What orchestrators and routers read. These routes need no key, load no model, and tell the truth."""

import asyncio
import logging

from aiohttp import web

from engine_adapter.upstream import Upstream
from proxy.errors import ApiError
from proxy.gateway import Gateway
from proxy.offload import offloaded
from proxy.server.exposition import joined
from proxy.server.metrics import Metrics
from proxy.settings import Settings

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_NEEDS_A_KEY = "The upstream refused access at discovery. Give its key with --upstream-key."


class Probes:
    def __init__(self, settings: Settings, upstream: Upstream, metrics: Metrics) -> None:
        self._settings, self._upstream, self._metrics = settings, upstream, metrics
        self._discovered = False
        self.stopping = False

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self._alive),
            web.get("/readyz", self._ready),
            web.get("/health", self._ready),
            web.get("/metrics", self._scrape),
        ]

    async def discover(self, gateway: Gateway) -> None:
        """Try until the upstream answers, saying once for each cause why it does not."""
        last_complaint = None
        while True:
            try:
                await gateway.warm_up()
            except Exception as error:
                refused = isinstance(error, ApiError) and error.status in (401, 403)
                cause = error.message if isinstance(error, ApiError) else f"discovery failed ({type(error).__name__})"
                complaint = _NEEDS_A_KEY if refused else f"Waiting for the upstream: {cause}"
                if complaint != last_complaint:
                    log.warning("%s", last_complaint := complaint, exc_info=not isinstance(error, ApiError))
                # With no keys of ours in play, the first caller's own key can do the discovery.
                if not refused or self._settings.api_key or self._settings.upstream_key:
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
            self._discovered = True
            return

    async def _alive(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        if self.stopping:
            status = "shutting down"
        elif not self._discovered:
            status = "waiting for the engine"
        else:
            status = "ok" if await self._upstream.ready() else "the engine is not ready"
        return web.json_response({"status": status}, status=200 if status == "ok" else 503)

    async def _scrape(self, request: web.Request) -> web.Response:
        # Without keys of our own, a server that protects its metrics still decides who sees them.
        scrapers = {name: value for name, value in request.headers.items() if name.lower() == "authorization"}
        theirs = await self._upstream.metrics(
            self._upstream.transport.own_headers if self._settings.api_key else scrapers
        )
        ours = self._metrics.render()
        page = await offloaded(lambda: joined(theirs, ours), size=len(theirs))
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=page, headers={"Content-Type": content_type})
