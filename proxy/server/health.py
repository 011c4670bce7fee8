"""The health checks and /metrics, which orchestrators and routers read. They need no key and load no model."""

import asyncio
import socket
from contextlib import suppress

from aiohttp import web

from proxy.backends import Backend, Backends
from proxy.offload import offloaded
from proxy.server.access import ApiKeys
from proxy.server.exposition import join_pages, merge_upstream_pages
from proxy.server.metrics import Metrics

_STRAGGLER_SECONDS = 0.5
"""How long /readyz waits for the other models once one is ready. A hung server must not make it time out."""
_ALIVE = b'{"status": "ok"}'
_ALIVE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"


def answer_if_healthz(client: socket.socket) -> bool:
    """If a connection that was just accepted asks for /healthz, answer it, close it and return True.

    aiohttp needs seven passes of the event loop to answer. On a saturated loop that can take so long that Kubernetes
    kills a pod that is only busy.
    """
    with suppress(OSError):
        request = client.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        _, end_of_head, rest = request.partition(b"\r\n\r\n")
        if request.startswith(b"GET /healthz HTTP/1.") and end_of_head and not rest:
            with client, suppress(OSError):
                client.recv(len(request))
                client.send(_ALIVE_HEAD % len(_ALIVE) + _ALIVE, socket.MSG_DONTWAIT)
            return True
    return False


class Health:
    """The handlers of /healthz, /readyz, /health and /metrics."""

    def __init__(self, backends: Backends, metrics: Metrics, keys: ApiKeys) -> None:
        self._backends, self._metrics, self._keys = backends, metrics, keys
        self.is_stopping = False

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self._alive),
            web.get("/readyz", self._ready),
            web.get("/health", self._ready),
            web.get("/metrics", self._metrics_page),
        ]

    async def _alive(self, request: web.Request) -> web.Response:
        return web.Response(body=_ALIVE, content_type="application/json")

    async def _ready(self, request: web.Request) -> web.Response:
        details = {}
        if self.is_stopping:
            status = "shutting down"
        elif self._backends.only:
            status = await self._backends.only.status()
        else:
            details["models"] = await self._statuses()
            status = "ok" if "ok" in details["models"].values() else "no model is ready"
        return web.json_response({"status": status, **details}, status=200 if status == "ok" else 503)

    async def _statuses(self) -> dict[str | None, str]:
        checks = {backend.name: asyncio.create_task(backend.status()) for backend in self._backends}
        try:
            for check in asyncio.as_completed(checks.values()):
                if await check == "ok":
                    break
            await asyncio.wait(checks.values(), timeout=_STRAGGLER_SECONDS)
            return {name: check.result() if check.done() else "no answer yet" for name, check in checks.items()}
        finally:
            for check in checks.values():
                check.cancel()

    async def _metrics_page(self, request: web.Request) -> web.Response:
        """Our own metrics are open to all. Those that an upstream protects are shown only to a scraper with a key."""
        has_our_key = self._keys.has_our_key(request)

        def headers_for(backend: Backend) -> dict[str, str]:
            if has_our_key:
                return backend.upstream.transport.own_headers
            if backend.settings.api_key or not self._backends.only:
                return {}
            # With no keys of our own, the one server decides whether the scraper's key is good.
            return {name: value for name, value in request.headers.items() if name.lower() == "authorization"}

        if only := self._backends.only:
            theirs = await only.upstream.metrics(headers_for(only))
        else:
            servers: dict[str | None, Backend] = {}
            for backend in self._backends:
                servers.setdefault(backend.settings.upstream or backend.name, backend)
            pages = await asyncio.gather(*(each.upstream.metrics(headers_for(each)) for each in servers.values()))
            named = {str(backend.name): page for backend, page in zip(servers.values(), pages, strict=True)}
            theirs = await offloaded(lambda: merge_upstream_pages(named), size=sum(map(len, pages)))
        ours = self._metrics.render()
        page = await offloaded(lambda: join_pages(theirs, ours), size=len(theirs))
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=page, headers={"Content-Type": content_type})
