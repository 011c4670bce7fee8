"""What orchestrators and routers read. These routes need no key, load no model, and tell the truth."""

import asyncio
import socket
from contextlib import suppress

from aiohttp import web

from proxy.backends import Backend, Backends
from proxy.offload import offloaded
from proxy.server.exposition import joined, merged
from proxy.server.metrics import Metrics

_PATIENCE = 0.5
"""Seconds to wait for the other models' servers once one is ready. A hung one must not make the probe time out."""
_ALIVE = b'{"status": "ok"}'
_ALIVE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"


def answer_if_liveness_probe(client: socket.socket) -> bool:
    """For a connection that has just been accepted, which this then closes.

    aiohttp needs seven turns of the event loop to answer one. On a saturated loop that can take so long that
    Kubernetes kills a pod that is only busy.
    """
    with suppress(OSError):
        request = client.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        if request.startswith(b"GET /healthz HTTP/1.") and request.partition(b"\r\n\r\n")[1:] == (b"\r\n\r\n", b""):
            with client, suppress(OSError):
                client.recv(len(request))
                client.send(_ALIVE_HEAD % len(_ALIVE) + _ALIVE, socket.MSG_DONTWAIT)
            return True
    return False


class Health:
    def __init__(self, backends: Backends, metrics: Metrics) -> None:
        self._backends, self._metrics = backends, metrics
        self.stopping = False

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self._alive),
            web.get("/readyz", self._ready),
            web.get("/health", self._ready),
            web.get("/metrics", self._scrape),
        ]

    async def _alive(self, request: web.Request) -> web.Response:
        return web.Response(body=_ALIVE, content_type="application/json")

    async def _ready(self, request: web.Request) -> web.Response:
        details = {}
        if self.stopping:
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
            await asyncio.wait(checks.values(), timeout=_PATIENCE)
            return {name: check.result() if check.done() else "no answer yet" for name, check in checks.items()}
        finally:
            for check in checks.values():
                check.cancel()

    async def _scrape(self, request: web.Request) -> web.Response:
        if only := self._backends.only:
            # Without keys of our own, a server that protects its metrics still decides who sees them.
            scrapers = {name: value for name, value in request.headers.items() if name.lower() == "authorization"}
            theirs = await only.upstream.metrics(_own_headers(only) if only.settings.api_key else scrapers)
        else:
            servers: dict[str | None, Backend] = {}
            for backend in self._backends:
                servers.setdefault(backend.settings.upstream or backend.name, backend)
            pages = await asyncio.gather(*(each.upstream.metrics(_own_headers(each)) for each in servers.values()))
            named = {str(backend.name): page for backend, page in zip(servers.values(), pages, strict=True)}
            theirs = await offloaded(lambda: merged(named), size=sum(map(len, pages)))
        ours = self._metrics.render()
        page = await offloaded(lambda: joined(theirs, ours), size=len(theirs))
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=page, headers={"Content-Type": content_type})


def _own_headers(backend: Backend) -> dict[str, str]:
    return backend.upstream.transport.own_headers if backend.settings.api_key else {}
