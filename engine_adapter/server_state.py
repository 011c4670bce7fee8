"""What we remember about a running server: its list of models, the model that each name means, and their cards.

`Upstream` starts a new `ServerState` when the server may have been replaced by another.
"""

import asyncio
import math
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from hashlib import sha256
from time import monotonic

from engine_adapter.contract import Headers, ModelCard
from engine_adapter.errors import UPSTREAM_ERROR, EngineError
from engine_adapter.json_text import Json
from engine_adapter.model_list import listed_entry
from engine_adapter.servers.catalog import means_no_such_model
from engine_adapter.servers.generic import GenericAdapter
from engine_adapter.servers.kinds import UpstreamKind

_MAX_UNLISTED_MODELS = 32
_MAX_DENIALS = 1024
_MAX_NAME_CHARACTERS = 256


@dataclass(slots=True)
class CachedCard:
    """The cached card of a model that a request has named."""

    is_listed: bool
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    card: ModelCard | None = None
    revision: object = None
    """What `GenericAdapter.revision` gave when the card was made. If that changes, the card is stale."""
    checked_against: list[Json] | None = None
    """The list of models that was current when the card was last checked. Each new list causes one check."""


class ServerState:
    """What we know about one server, from when it is identified until it is restarted or replaced."""

    def __init__(self, kind: UpstreamKind, engine: GenericAdapter, owners: set[str]) -> None:
        self.kind = kind
        self.engine = engine
        self.catalog = kind.catalog(engine)
        self.owners = owners
        """The `owned_by` values in the list of models. If they change, another kind of server has the address."""
        self.outages = engine.transport.outages
        """The transport's count of outages when the server was identified."""
        self.entries: list[Json] = []
        self.listed_at = -math.inf
        self._listed_for: str | None = None
        """The credential of the caller whose request fetched `entries`."""
        self._models: OrderedDict[str, CachedCard] = OrderedDict()
        self._denials: OrderedDict[bytes, float] = OrderedDict()
        """For each name that the server said it lacks, the time until which we believe that."""

    def take_list(self, entries: list[Json], headers: Headers) -> None:
        """Store a fresh list of models, and forget what it contradicts."""
        ids = {entry["id"] for entry in entries}
        if ids != {entry["id"] for entry in self.entries}:
            self._denials.clear()
        self.entries, self.listed_at, self._listed_for = entries, monotonic(), _credential(headers)
        for id in [id for id, cached in self._models.items() if cached.is_listed and id not in ids]:
            del self._models[id]

    async def entries_for(self, name: str | None, headers: Headers) -> list[Json]:
        """The list of models as this caller sees it, since a gateway shows each key a list of its own."""
        is_another_callers = not self.engine.transport.own_headers and _credential(headers) != self._listed_for
        if is_another_callers and not (name and listed_entry(name, self.entries)):
            return await self.engine.models(headers)
        return self.entries

    async def choose(self, name: str | None, entries: list[Json], headers: Headers) -> tuple[Json, str]:
        """The entry that describes the model that `name` means, and the name to ask the server by."""
        catalog = self.catalog
        if not name:
            entry = await catalog.default(entries, headers)
        elif not (entry := listed_entry(name, entries)):
            # For an unlisted name, try in turn: the server's word that it has that model, the only model in its
            # place, and sending the name as it is.
            is_denied = self._denials.get(_denial_key(name, headers), 0) > monotonic()
            if not is_denied and (entry := await self._look_up(name, entries, headers)):
                return entry, name
            if catalog.is_complete or is_denied:
                entry = await catalog.substitute(name, entries, headers)
            if not (entry or catalog.is_complete):
                return catalog.guess(entries), name
        if entry:
            return entry, entry["id"]
        if not entries and catalog.is_complete:
            raise EngineError(503, "The upstream serves no model.", code=UPSTREAM_ERROR)
        if not name:
            raise EngineError(400, "The upstream serves several models, so `model` must name one.", param="model")
        message = f"The model {name!r} does not exist. /v1/models lists those that do."
        raise EngineError(404, message, code="model_not_found", param="model")

    async def falls_back(self, name: str, error: EngineError, headers: Headers) -> bool:
        """Whether the error denies this name and another model can replace it. If so, `choose` now gives that one."""
        if self.catalog.is_complete or name in self._models or not means_no_such_model(error, self.entries):
            return False
        entries = await self.entries_for(name, headers)
        if listed_entry(name, entries) or not await self.catalog.substitute(name, entries, headers):
            return False
        self._denials[_denial_key(name, headers)] = monotonic() + self.catalog.refusal_seconds
        if len(self._denials) > _MAX_DENIALS:
            self._denials.popitem(last=False)
        return True

    def cached_card(self, entry: Json, entries: list[Json]) -> CachedCard:
        """The cache slot for this entry. Of the models that are not listed, only the most recently used are kept."""
        if (id := entry["id"]) not in self._models:
            self._models[id] = CachedCard(is_listed=entry in entries)
            for oldest in [id for id, cached in self._models.items() if not cached.is_listed][:-_MAX_UNLISTED_MODELS]:
                del self._models[oldest]
        self._models.move_to_end(id)
        return self._models[id]

    def is_current(self, card: ModelCard) -> bool:
        return card.id in self._models and self._models[card.id].card is card

    async def check(self, cached: CachedCard, entry: Json, entries: list[Json], headers: Headers) -> None:
        """Ask the server to describe the model, unless the cached card is still right."""
        reply_name = self.catalog.reply_name(entry, entries)
        revision = await self.engine.revision(entry, headers), reply_name
        if cached.card is None or revision != cached.revision:
            cached.card = replace(await self.engine.describe(entry["id"], headers), reply_name=reply_name)
        cached.revision, cached.checked_against = revision, entries

    async def _look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """The entry for an unlisted name, if the server is known to have that model."""
        if name in self._models and not self._models[name].is_listed:
            return {"id": name}
        can_be_a_name = len(name) <= _MAX_NAME_CHARACTERS and name.isprintable()
        return await self.catalog.look_up(name, entries, headers) if can_be_a_name else None


def _credential(headers: Headers) -> str | None:
    return next((value for name, value in headers.items() if name.lower() == "authorization"), None)


def _denial_key(name: str, headers: Headers) -> bytes:
    """Denials are kept per credential. The key is a hash, since a name may be as long as a request."""
    return sha256(f"{_credential(headers)}\n{name}".encode(errors="replace")).digest()
