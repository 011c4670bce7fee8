"""What orchestrators and routers read. These routes need no key, load no model, and tell the truth."""

import asyncio
import logging
from contextlib import suppress

from aiohttp import web

from engine_adapter.contract import EngineError
from engine_adapter.upstream import Upstream
from proxy.errors import ApiError
from proxy.gateway import Gateway
from proxy.server.metrics import Metrics
from proxy.settings import Settings

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Probes:
    def __init__(self, upstream: Upstream, metrics: Metrics) -> None:
        self._upstream, self._metrics = upstream, metrics
        self.discovered = False
        self.stopping = False

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self._alive),
            web.get("/readyz", self._ready),
            web.get("/health", self._ready),
            web.get("/metrics", self._scrape),
        ]

    async def discover(self, gateway: Gateway, settings: Settings) -> None:
        """Try until the upstream answers, saying once for each cause why it does not."""
        last_complaint = None
        while not self.discovered:
            try:
                await gateway.warm_up()
                self.discovered = True
            except ApiError as error:
                complaint = f"Waiting for the upstream: {error.message}"
                if error.status in (401, 403):
                    complaint = f"The upstream answered {error.status} at discovery. Give its key with --upstream-key."
                    self.discovered = not settings.api_key  # a caller's own key can do it, on the first request
                if complaint != last_complaint:
                    log.warning(last_complaint := complaint)
                await asyncio.sleep(0 if self.discovered else _RETRY_SECONDS)

    async def _alive(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        if self.stopping:
            status = "shutting down"
        elif not self.discovered:
            status = "waiting for the engine"
        else:
            status = "ok" if await self._upstream.ready() else "the engine is not ready"
        return web.json_response({"status": status}, status=200 if status == "ok" else 503)

    async def _scrape(self, request: web.Request) -> web.Response:
        theirs = b""
        with suppress(EngineError):  # ours matter most when the engine is down
            theirs = await self._upstream.metrics()
        if theirs and not theirs.endswith(b"\n"):
            theirs += b"\n"
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=theirs + self._metrics.render(), headers={"Content-Type": content_type})
