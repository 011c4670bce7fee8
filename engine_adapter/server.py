"""One run of one server: its list of models, the model that each name means, and that model's card."""

import asyncio
import math
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from hashlib import sha256
from time import monotonic

from engine_adapter.catalog import denies_model
from engine_adapter.contract import Headers, ModelCard
from engine_adapter.errors import UPSTREAM_ERROR, EngineError
from engine_adapter.json_text import Json
from engine_adapter.model_list import listed_entry
from engine_adapter.servers.generic import Generic
from engine_adapter.servers.kinds import Kind

_MOST_UNLISTED = 32
_MOST_DENIALS = 1024
_LONGEST_LOOK_UP = 256


@dataclass(slots=True)
class Known:
    """A model that a request has named."""

    is_listed: bool
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    card: ModelCard | None = None
    revision: object = None
    checked_against: list[Json] | None = None
    """The list that was current when the card was last checked."""


class Server:
    def __init__(self, kind: Kind, engine: Generic, owners: set[str]) -> None:
        self.kind, self.engine, self.owners, self.catalog = kind, engine, owners, kind.catalog(engine)
        self.outages = engine.transport.outages
        self.entries: list[Json] = []
        self.listed_at = -math.inf
        self._listed_for: str | None = None
        self._models: OrderedDict[str, Known] = OrderedDict()
        self._denials: OrderedDict[bytes, float] = OrderedDict()
        """Until when we believe that the server lacks a name."""

    def take_list(self, entries: list[Json], headers: Headers) -> None:
        ids = {entry["id"] for entry in entries}
        if ids != {entry["id"] for entry in self.entries}:
            self._denials.clear()
        self.entries, self.listed_at, self._listed_for = entries, monotonic(), _credential(headers)
        for id in [id for id, known in self._models.items() if known.is_listed and id not in ids]:
            del self._models[id]

    async def entries_for(self, name: str | None, headers: Headers) -> list[Json]:
        """A gateway shows each key a list of its own."""
        is_anothers = not self.engine.transport.own_headers and _credential(headers) != self._listed_for
        if is_anothers and not (name and listed_entry(name, self.entries)):
            return await self.engine.models(headers)
        return self.entries

    async def choose(self, name: str | None, entries: list[Json], headers: Headers) -> tuple[Json, str]:
        """The entry that describes the model, and the name to ask the server by."""
        catalog = self.catalog
        if not name:
            entry = await catalog.default(entries, headers)
        elif not (entry := listed_entry(name, entries)):
            is_denied = self._denials.get(_denial_key(name, headers), 0) > monotonic()
            if not is_denied and (entry := await self._look_up(name, entries, headers)):
                return entry, name
            if catalog.is_complete or is_denied:
                entry = await catalog.stand_in(name, entries, headers)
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
        if self.catalog.is_complete or name in self._models or not denies_model(error, self.entries):
            return False
        entries = await self.entries_for(name, headers)
        if listed_entry(name, entries) or not await self.catalog.stand_in(name, entries, headers):
            return False
        self._denials[_denial_key(name, headers)] = monotonic() + self.catalog.refusal_seconds
        if len(self._denials) > _MOST_DENIALS:
            self._denials.popitem(last=False)
        return True

    def known(self, entry: Json, entries: list[Json]) -> Known:
        if (id := entry["id"]) not in self._models:
            self._models[id] = Known(is_listed=entry in entries)
            for oldest in [id for id, known in self._models.items() if not known.is_listed][:-_MOST_UNLISTED]:
                del self._models[oldest]
        self._models.move_to_end(id)
        return self._models[id]

    def holds(self, card: ModelCard) -> bool:
        return card.id in self._models and self._models[card.id].card is card

    async def check(self, known: Known, entry: Json, entries: list[Json], headers: Headers) -> None:
        """Describe the model, unless its card still holds."""
        reply_name = self.catalog.reply_name(entry, entries)
        revision = await self.engine.revision(entry, headers), reply_name
        if known.card is None or revision != known.revision:
            known.card = replace(await self.engine.describe(entry["id"], headers), reply_name=reply_name)
        known.revision, known.checked_against = revision, entries

    async def _look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        if name in self._models and not self._models[name].is_listed:
            return {"id": name}
        can_be_a_name = len(name) <= _LONGEST_LOOK_UP and name.isprintable()
        return await self.catalog.look_up(name, entries, headers) if can_be_a_name else None


def _credential(headers: Headers) -> str | None:
    return next((value for name, value in headers.items() if name.lower() == "authorization"), None)


def _denial_key(name: str, headers: Headers) -> bytes:
    """A hash, since a name may be as long as a request."""
    return sha256(f"{_credential(headers)}\n{name}".encode(errors="replace")).digest()
