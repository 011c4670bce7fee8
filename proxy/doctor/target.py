"""A server under examination, and a proxy of our own in front of it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import httpx

from engine_adapter import Json, listed_entry
from proxy.audit.checker import Checker, model_for
from proxy.audit.request_reader import read_request
from proxy.backends import Backend
from proxy.errors import ApiError
from proxy.model import Model
from proxy.server.lifecycle import serving
from proxy.settings import Settings

_PROXY_OVERRIDES = {
    "host": "127.0.0.1",
    "port": 0,
    "api_key": [],
    "store": "off",
    "drain_delay": 0,
    "grace_period": 0,
    "workers": 1,
    "shadow": False,
    "name": None,
    "aliases": [],
    # A deployment's settings name the folder that its own proxy writes in. We must not delete its oldest captures.
    "capture": None,
}
"""These make doctor's proxy private and short-lived, whatever a deployment's flags say."""


@dataclass(frozen=True)
class Target:
    """The two ways to reach one server, and the client that sends to both."""

    backend: Backend
    client: httpx.AsyncClient
    direct_url: str
    proxy_url: str
    """Each URL is the base of the API, such as `http://host/v1`."""
    entries: list[Json]
    """The server's list of models."""

    async def model(self, asked: object = None) -> Model:
        """The model that the operator named, or else the one that the request `asked` for, or else the first."""
        entry = listed_entry(asked, self.entries) if isinstance(asked, str) else None
        usual = next((each["id"] for each in filter(None, [entry, *self.entries])), None)
        name = self.backend.settings.upstream_model or usual
        return await model_for(self.backend, name, self.backend.upstream.transport.own_headers)

    async def checker(self, route: str, body: Json, model: Model) -> Checker | None:
        """Gives None for a request that the proxy refuses. The proxy's reply will say why."""
        settings = self.backend.settings
        try:
            return await Checker.of(await read_request(route, body, 0, settings), model, settings)
        except ApiError:
            return None


@asynccontextmanager
async def open_target(settings: Settings) -> AsyncIterator[Target]:
    async with AsyncExitStack() as stack:
        backend = Backend(settings, None, on_discovery=lambda: None)
        stack.push_async_callback(backend.close)
        upstream, headers = backend.upstream, backend.upstream.transport.own_headers
        direct_url = upstream.transport.url + (await upstream.engine(headers)).prefix
        entries = await upstream.models(headers)
        await backend.open()
        proxy_url = await stack.enter_async_context(serving(settings.model_copy(update=_PROXY_OVERRIDES)))
        client = httpx.AsyncClient(
            headers={**headers, "anthropic-version": "2023-06-01", "Content-Type": "application/json"},
            timeout=httpx.Timeout(settings.first_token_timeout, connect=settings.connect_timeout),
            # llama.cpp closes a connection after a stream, and does not say so.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        yield Target(backend, await stack.enter_async_context(client), direct_url, f"{proxy_url}/v1", entries)
