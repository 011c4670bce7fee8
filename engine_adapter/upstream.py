"""Finds out which server is at an address and what it serves, and keeps that true while servers come and go.

Only the list of models is ever polled. A model is described when a request first names it, since that may load it.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from time import monotonic

from engine_adapter.contract import EngineAdapter, Headers, ModelCard
from engine_adapter.errors import UPSTREAM_TIMEOUT, EngineError
from engine_adapter.json_text import Json
from engine_adapter.model_list import parent_of
from engine_adapter.server import Server
from engine_adapter.servers.generic import Generic, list_models
from engine_adapter.servers.kinds import KINDS, UNKNOWN, identify
from engine_adapter.wire import faults
from engine_adapter.wire.limits import MAX_EVENT_BYTES
from engine_adapter.wire.scrape import scrape
from engine_adapter.wire.timeouts import Timeouts
from engine_adapter.wire.transport import Reserve, Transport

_TRUSTED_FOR = 1.0
"""Seconds for which a list of models is believed. No server loads another model faster."""
_PATIENCE = 3
"""How many times longer it is believed while a fresh one is on its way."""
_DENIED = (401, 403)


@dataclass(frozen=True, slots=True)
class ServedModel:
    """Where a request goes."""

    engine: EngineAdapter
    card: ModelCard
    """The same object until the server or the model changes. Names that the server does not list may share one."""
    name: str
    """The name to ask the server by."""
    entries: list[Json]
    """The server's list of models."""


class Upstream:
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
        self._server: Server | None = None
        self._listing = asyncio.Lock()
        self._failures = 0

    async def choose(self, model: str | None, headers: Headers) -> ServedModel:
        """The model that the server would answer with. With one model served, any name means it."""
        server = await self._current(headers)
        entries = await server.entries_for(model, headers)
        entry, name = await server.choose(model, entries, headers)
        entry = parent_of(entry, entries)  # A LoRA adapter has its parent's tokenizer, template and context.
        known = server.known(entry, entries)
        async with known.lock:
            if known.checked_against is not entries:
                if self.transport.own_headers and model and entries != [entry]:
                    await self.authorize(headers)  # Our key must not load a model for a caller who has none.
                with self._discovering(headers) as credentials:
                    await server.check(known, entry, entries, credentials)
            assert known.card
            return ServedModel(server.engine, known.card, name, entries)

    async def find(self, model: str | None, headers: Headers) -> tuple[EngineAdapter, ModelCard]:
        """That choice, with a card that is ready for a generation."""
        choice = await self.choose(model, headers)
        return choice.engine, choice.card if choice.name == choice.card.id else replace(choice.card, id=choice.name)

    async def falls_back(self, model: str | None, error: EngineError, headers: Headers) -> bool:
        """Whether the error says that the server lacks this name, and `choose` will now give its one model for it."""
        return bool(model and self._server and await self._server.falls_back(model, error, headers))

    def holds(self, card: ModelCard) -> bool:
        """Whether `choose` may give this card again."""
        return self._server is not None and self._server.holds(card)

    async def engine(self, headers: Headers) -> Generic:
        """The server's adapter. Loads no model."""
        return (await self._current(headers)).engine

    async def models(self, headers: Headers) -> list[Json]:
        """As this caller may see them."""
        return await (await self.engine(headers)).models(headers)

    async def authorize(self, headers: Headers) -> None:
        """Raises the server's 401 or 403, for routes that we answer without calling it."""
        server = await self._current(headers)
        empty_request: Json | None = {} if server.kind.locks_only_posts else None
        try:
            await self.transport.fetch(server.engine.locked_route, headers, empty_request)
        except EngineError as error:
            if error.is_outage or empty_request is None:
                raise

    async def ready(self) -> bool:
        """The list comes first: which health route is harmless depends on the kind of server."""
        try:
            server = await self._current({})
            if server.catalog.is_complete and not server.entries:
                return False
        except EngineError as error:
            # With no key of our own, a refusal is a server that is up, and callers bring their keys.
            if error.status not in _DENIED or self.transport.own_headers:
                return False
        for path in (self._server.kind if self._server else self._kind or UNKNOWN).health_routes:
            try:
                await self.transport.fetch(path, self.transport.own_headers, seconds=self.transport.timeouts.connect)
                break
            except EngineError as error:
                if error.status >= 500 and error.status != 501:
                    return False
        return True

    async def metrics(self, headers: Headers | None = None) -> bytes:
        """The server's own, if it has any and shows them to a caller with these headers. They are not checked."""
        with suppress(EngineError):
            return await scrape(self.transport, headers or {})
        return b""

    async def close(self) -> None:
        await self.transport.close()

    async def _current(self, headers: Headers) -> Server:
        """One request at a time pays for a fresh list. While the last is recent, the others do not wait for it."""
        if server := self._listed_within(_TRUSTED_FOR * (_PATIENCE if self._listing.locked() else 1)):
            return server
        failures = self._failures
        async with self._listing:
            if server := self._listed_within(_TRUSTED_FOR):
                return server
            if self._failures == failures:
                return await self._refresh(headers)
        return await self._refresh(headers)  # The list is failing: do not queue up to time out one by one.

    def _listed_within(self, seconds: float) -> Server | None:
        server = self._server
        if server and server.outages == self.transport.outages and monotonic() - server.listed_at < seconds:
            return server
        return None

    async def _refresh(self, headers: Headers) -> Server:
        try:
            return await self._list(headers)
        except EngineError as error:
            self._failures += 1
            if error.code == UPSTREAM_TIMEOUT and (server := self._listed_within(math.inf)):
                return server  # A server too busy to list its models may still generate.
            raise

    async def _list(self, headers: Headers) -> Server:
        with self._discovering(headers) as credentials:
            prefix, entries = await self._entries(credentials)
            owners = {str(entry.get("owned_by")) for entry in entries}
            server = self._server
            if server is None or server.owners != owners or server.outages != self.transport.outages:
                kind = self._kind or await identify(self.transport, entries, credentials)
                server = self._server = Server(kind, kind.adapter(self.transport, self._context_length), owners)
        server.engine.prefix = prefix
        server.take_list(entries, headers)
        return server

    async def _entries(self, headers: Headers) -> tuple[str, list[Json]]:
        for prefix in ("/v1", "/v3"):  # Released versions of OVMS have only the second.
            try:
                return prefix, await list_models(self.transport, prefix, headers)
            except EngineError as error:
                if error.status not in (400, 404, 405):
                    raise
        raise faults.broken(f"{self.transport.url} has no /v1/models. Check that --upstream is an inference server.")

    @contextmanager
    def _discovering(self, headers: Headers) -> Iterator[Headers]:
        """Gives the credentials for discovery, and names the flag if the server turns them down."""
        try:
            yield self.transport.own_headers or headers
        except EngineError as error:
            if error.status not in _DENIED:
                raise
            remedy = "Check --upstream-key." if self.transport.own_headers else "Send its key, or set --upstream-key."
            message = f"The upstream refused access: {error.message.rstrip('.')}. {remedy}"
            raise EngineError(error.status, message, code=error.code) from error
