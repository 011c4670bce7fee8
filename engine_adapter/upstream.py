"""Finds out which server is at an address and what it serves, and keeps that true while servers come and go.

Only the list of models is ever polled. A model is described when a request first names it, since that may load it.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic

from engine_adapter.bundled import Bundled
from engine_adapter.contract import Engine, EngineError, Headers, Json, ModelCard
from engine_adapter.generic import Generic, list_models
from engine_adapter.llamacpp import LlamaCpp
from engine_adapter.ollama import Ollama
from engine_adapter.ovms import Ovms
from engine_adapter.sglang import Sglang
from engine_adapter.tensorrt import TensorRt
from engine_adapter.vllm import Vllm
from engine_adapter.wire import faults
from engine_adapter.wire.timeouts import Timeouts
from engine_adapter.wire.transport import MAX_EVENT_BYTES, Transport, parse_object

__all__ = ["MAX_EVENT_BYTES", "Timeouts", "Upstream"]

_BY_OWNER: dict[str, type[Generic]] = {
    "tokensieve": Bundled,
    "vllm": Vllm,
    "vllm-frontend-rs": Vllm,
    "sglang": Sglang,
    "llamacpp": LlamaCpp,
    "OVMS": Ovms,
    "tensorrt_llm": TensorRt,
}
_TRUSTED_FOR = 1.0
"""Seconds for which a list of models is believed. No server loads another model faster."""
_PATIENCE = 3
"""How many times longer it is believed while a fresh one is on its way."""
_DENIED = (401, 403)


@dataclass(slots=True)
class _Model:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    card: ModelCard | None = None
    revision: object = None
    entry: Json | None = None
    """The entry of the list that the card was last checked against."""


@dataclass(slots=True)
class _Server:
    engine: Generic
    owners: set[str]
    outages: int
    entries: list[Json] = field(default_factory=list)
    listed_at: float = -math.inf
    listed_for: str | None = None
    models: defaultdict[str, _Model] = field(default_factory=lambda: defaultdict(_Model))


class Upstream:
    def __init__(
        self,
        url: str,
        key: str | None = None,
        socket: str | None = None,
        timeouts: Timeouts = Timeouts(),  # noqa: B008 (frozen)
        context_length: int | None = None,
        max_event_bytes: int = MAX_EVENT_BYTES,
    ) -> None:
        self.transport = Transport(url, key, socket, timeouts, max_event_bytes)
        self._context_length = context_length
        self._server: _Server | None = None
        self._listing = asyncio.Lock()
        self._failures = 0

    async def find(self, model: str | None, headers: Headers) -> tuple[Engine, ModelCard]:
        """The same objects, until the server or the model changes. With one model served, any name means it."""
        server = await self._current(headers)
        own_key, entries = self.transport.own_headers, server.entries
        if not own_key and _credential(headers) != server.listed_for and _named(entries, model) is None:
            entries = await server.engine.models(headers)  # A gateway shows each key a list of its own.
        entry = _choose(entries, model)
        known = server.models[entry["id"]]
        async with known.lock:
            if known.card is None or known.entry is not entry:
                if own_key and len(entries) > 1:
                    await self.authorize(headers)  # Our key must not load a model for a caller who has none.
                with self._discovering(headers) as credentials:
                    revision = await server.engine.revision(entry, credentials)
                    if known.card is None or revision != known.revision:
                        known.card = await server.engine.describe(entry["id"], credentials)
                known.revision, known.entry = revision, entry
            return server.engine, known.card

    async def engine(self, headers: Headers) -> Generic:
        """The server's adapter. Loads no model."""
        return (await self._current(headers)).engine

    async def models(self, headers: Headers) -> list[Json]:
        """As this caller may see them."""
        return await (await self.engine(headers)).models(headers)

    async def authorize(self, headers: Headers) -> None:
        """Raises the server's 401 or 403, for routes that we answer without calling it."""
        await self.transport.fetch((await self.engine(headers)).locked_route, headers)

    async def ready(self) -> bool:
        try:
            await self.transport.fetch("/health", self.transport.own_headers, seconds=self.transport.timeouts.connect)
        except EngineError as error:
            if error.status >= 500 and error.status != 501:
                return False
        try:
            return bool((await self._current({})).entries)
        except EngineError as error:
            # With no key of our own, a refusal is a server that is up, and callers bring their keys.
            return error.status in _DENIED and not self.transport.own_headers

    async def metrics(self, headers: Headers | None = None) -> bytes:
        """The server's own, if it has any and shows them to a caller with these headers."""
        with suppress(EngineError):
            return await self.transport.fetch("/metrics", headers or {}, seconds=self.transport.timeouts.connect)
        return b""

    async def close(self) -> None:
        await self.transport.close()

    async def _current(self, headers: Headers) -> _Server:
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

    def _listed_within(self, seconds: float) -> _Server | None:
        server = self._server
        if server and server.outages == self.transport.outages and monotonic() - server.listed_at < seconds:
            return server
        return None

    async def _refresh(self, headers: Headers) -> _Server:
        try:
            return await self._list(headers)
        except EngineError as error:
            self._failures += 1
            if error.code == faults.TIMED_OUT and (server := self._listed_within(math.inf)):
                return server  # A server too busy to list its models may still generate.
            raise

    async def _list(self, headers: Headers) -> _Server:
        with self._discovering(headers) as credentials:
            prefix, entries = await self._entries(credentials)
            owners = {str(entry.get("owned_by")) for entry in entries}
            server = self._server
            if server is None or server.owners != owners or server.outages != self.transport.outages:
                engine = (await self._identify(owners, credentials))(self.transport, self._context_length)
                server = self._server = _Server(engine, owners, self.transport.outages)
        server.engine.prefix, server.entries = prefix, entries
        server.listed_at, server.listed_for = monotonic(), _credential(headers)
        for gone in server.models.keys() - {entry["id"] for entry in entries}:
            del server.models[gone]
        return server

    async def _entries(self, headers: Headers) -> tuple[str, list[Json]]:
        for prefix in ("/v1", "/v3"):  # Released versions of OVMS have only the second.
            try:
                return prefix, await list_models(self.transport, prefix, headers)
            except EngineError as error:
                if error.status not in (400, 404, 405):
                    raise
        raise faults.broken(f"{self.transport.url} has no /v1/models. Check that --upstream is an inference server.")

    async def _identify(self, owners: set[str], headers: Headers) -> type[Generic]:
        if len(owners) == 1 and (known := _BY_OWNER.get(min(owners))):
            return known
        # Ollama gives a model's namespace as its owner.
        with suppress(EngineError):
            version = await self.transport.fetch("/api/version", headers, seconds=self.transport.timeouts.connect)
            if "version" in parse_object("/api/version", version):
                return Ollama
        return Generic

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


def _credential(headers: Headers) -> str | None:
    return next((value for name, value in headers.items() if name.lower() == "authorization"), None)


def _named(entries: list[Json], model: str | None) -> Json | None:
    for entry in entries:
        if entry["id"] in (model, f"{model}:latest") or model in (entry.get("aliases") or ()):
            return entry
    return None


def _choose(entries: list[Json], model: str | None) -> Json:
    if not entries:
        raise EngineError(503, "The upstream serves no model.", code=faults.BROKEN)
    if len(entries) == 1:
        return entries[0]
    if model is None:
        raise EngineError(400, "The upstream serves several models, so `model` must name one.", param="model")
    if entry := _named(entries, model):
        return entry
    message = f"The model {model!r} does not exist. /v1/models lists those that do."
    raise EngineError(404, message, code="model_not_found", param="model")
