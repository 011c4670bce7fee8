"""Finds out which server is at an address and what it serves, and keeps that true while servers come and go.

Only the list of models is ever polled. A model is described when a request first names it, since that may load it.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic

from engine_adapter.contract import EngineAdapter, Headers, ModelCard
from engine_adapter.errors import UPSTREAM_TIMEOUT, EngineError, upstream_error
from engine_adapter.json_text import Json
from engine_adapter.model_list import parent_of
from engine_adapter.server_state import ServerState
from engine_adapter.servers.generic import GenericAdapter, list_models
from engine_adapter.servers.kinds import KINDS, UNKNOWN, identify
from engine_adapter.wire.limits import MAX_EVENT_BYTES
from engine_adapter.wire.scrape import scrape
from engine_adapter.wire.timeouts import Timeouts
from engine_adapter.wire.transport import Reserve, Transport

_LIST_TRUSTED_SECONDS = 1.0
"""How long a list of models is trusted. No server loads another model faster than this."""
_TRUST_FACTOR_WHILE_FETCHING = 3
"""The list is trusted this many times as long while another request is already fetching a fresh one."""
_ACCESS_DENIED = (401, 403)


@dataclass(frozen=True, slots=True)
class ServedModel:
    """The model that will answer a request, and the adapter that reaches it."""

    engine: EngineAdapter
    card: ModelCard
    """It stays the same object until the server or the model changes. Several names may share one card."""
    name: str
    """The name to ask the server by."""
    entries: list[Json]
    """The server's list of models."""


class Upstream:
    """The proxy's handle on one address. It gives the adapter and the model for each request.

    `key` is --upstream-key, `socket` is the bundled engine's Unix socket, and `kind` is --upstream-kind.
    """

    def __init__(
        self,
        url: str,
        key: str | None = None,
        socket: str | None = None,
        timeouts: Timeouts = Timeouts(),  # noqa: B008 (frozen)
        context_length: int | None = None,
        max_event_bytes: int = MAX_EVENT_BYTES,
        kind: str = "auto",
        reserve: Reserve = lambda size: None,
    ) -> None:
        self.transport = Transport(url, key, socket, timeouts, max_event_bytes, reserve)
        self._context_length = context_length
        self._kind = None if kind == "auto" else KINDS[kind]
        self._server: ServerState | None = None
        self._listing = asyncio.Lock()
        self._failures = 0
        """How often fetching the list has failed. A request that waited for the lock sees from it what happened."""

    async def choose(self, model: str | None, headers: Headers) -> ServedModel:
        """The model that the server would answer with. If the server has only one, any name means that one."""
        server = await self._current(headers)
        entries = await server.entries_for(model, headers)
        entry, name = await server.choose(model, entries, headers)
        entry = parent_of(entry, entries)  # A LoRA adapter has its parent's tokenizer, template and context.
        cached = server.cached_card(entry, entries)
        async with cached.lock:
            if cached.checked_against is not entries:
                if self.transport.own_headers and model and entries != [entry]:
                    await self.authorize(headers)  # Our key must not load a model for a caller who has none.
                with self._discovering(headers) as credentials:
                    await server.check(cached, entry, entries, credentials)
            assert cached.card
            return ServedModel(server.engine, cached.card, name, entries)

    async def falls_back(self, model: str | None, error: EngineError, headers: Headers) -> bool:
        """Whether the error says that the server lacks this name, and `choose` will now give its only model instead."""
        return bool(model and self._server and await self._server.falls_back(model, error, headers))

    def is_current(self, card: ModelCard) -> bool:
        """Whether `choose` may give this card again. If not, whatever was cached for the card can be dropped."""
        return self._server is not None and self._server.is_current(card)

    async def engine(self, headers: Headers) -> GenericAdapter:
        """The server's adapter. This loads no model."""
        return (await self._current(headers)).engine

    async def models(self, headers: Headers) -> list[Json]:
        """The list of models, as this caller may see it."""
        return await (await self.engine(headers)).models(headers)

    async def authorize(self, headers: Headers) -> None:
        """Raise the server's 401 or 403 for these credentials. It protects the routes that we answer ourselves."""
        server = await self._current(headers)
        empty_request: Json | None = {} if server.kind.key_guards_only_posts else None
        try:
            await self.transport.fetch(server.engine.protected_route, headers, empty_request)
        except EngineError as error:
            # An empty POST that passes the key check is then refused as a bad request, which is no error here.
            if error.is_outage or empty_request is None:
                raise

    async def ready(self) -> bool:
        """Whether the server can take requests. Its kind is found first, since some servers' `/health` generates."""
        try:
            server = await self._current({})
            if server.catalog.is_complete and not server.entries:
                return False
        except EngineError as error:
            # If we have no key, a refusal still shows that the server is up. Callers bring their own keys.
            if error.status not in _ACCESS_DENIED or self.transport.own_headers:
                return False
        kind = self._server.kind if self._server else self._kind or UNKNOWN
        for path in kind.health_routes:
            try:
                await self.transport.fetch(path, self.transport.own_headers, seconds=self.transport.timeouts.connect)
                break
            except EngineError as error:
                if error.status >= 500 and error.status != 501:
                    return False
        return True

    async def metrics(self, headers: Headers | None = None) -> bytes:
        """The server's page of metrics, unchecked. Empty if it has none, or hides it from this caller."""
        with suppress(EngineError):
            return await scrape(self.transport, headers or {})
        return b""

    async def close(self) -> None:
        await self.transport.close()

    async def _current(self, headers: Headers) -> ServerState:
        """The server's state, with a recent list of models. Only one request at a time fetches a new list."""
        if server := self._listed_within(
            _LIST_TRUSTED_SECONDS * (_TRUST_FACTOR_WHILE_FETCHING if self._listing.locked() else 1)
        ):
            return server
        failures = self._failures
        async with self._listing:
            if server := self._listed_within(_LIST_TRUSTED_SECONDS):
                return server
            if self._failures == failures:
                return await self._refresh(headers)
        # The fetch that we waited for failed. Try outside the lock, so that requests do not time out one by one.
        return await self._refresh(headers)

    def _listed_within(self, seconds: float) -> ServerState | None:
        """The server's state, if its list is at most this old and the server has stayed reachable since."""
        server = self._server
        if server and server.outages == self.transport.outages and monotonic() - server.listed_at < seconds:
            return server
        return None

    async def _refresh(self, headers: Headers) -> ServerState:
        try:
            return await self._list(headers)
        except EngineError as error:
            self._failures += 1
            if error.code == UPSTREAM_TIMEOUT and (server := self._listed_within(math.inf)):
                return server  # A server too busy to list its models may still generate.
            raise

    async def _list(self, headers: Headers) -> ServerState:
        """Fetch the list of models, and identify the server again if it may have been replaced."""
        with self._discovering(headers) as credentials:
            prefix, entries = await self._entries(credentials)
            owners = {str(entry.get("owned_by")) for entry in entries}
            server = self._server
            if server is None or server.owners != owners or server.outages != self.transport.outages:
                kind = self._kind or await identify(self.transport, entries, credentials)
                self.transport.reuses_connections = kind.adapter.reuses_connections
                server = self._server = ServerState(kind, kind.adapter(self.transport, self._context_length), owners)
        server.engine.prefix = prefix
        server.take_list(entries, headers)
        return server

    async def _entries(self, headers: Headers) -> tuple[str, list[Json]]:
        """The prefix of the server's OpenAI routes, and its list of models."""
        for prefix in ("/v1", "/v3"):  # Released versions of OVMS have only the second.
            try:
                return prefix, await list_models(self.transport, prefix, headers)
            except EngineError as error:
                if error.status not in (400, 404, 405):
                    raise
        raise upstream_error(f"{self.transport.url} has no /v1/models. Check that --upstream is an inference server.")

    @contextmanager
    def _discovering(self, headers: Headers) -> Iterator[Headers]:
        """Yield the credentials for discovery. If the server refuses them, say in the error which flag to set."""
        try:
            yield self.transport.own_headers or headers
        except EngineError as error:
            if error.status not in _ACCESS_DENIED:
                raise
            remedy = "Check --upstream-key." if self.transport.own_headers else "Send its key, or set --upstream-key."
            message = f"The upstream refused access: {error.message.rstrip('.')}. {remedy}"
            raise EngineError(error.status, message, code=error.code) from error
