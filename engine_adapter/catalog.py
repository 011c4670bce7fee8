"""Which model a server would answer with, given the name in a request. Its list of models may not tell."""

import re

from engine_adapter.contract import Headers
from engine_adapter.errors import CONTEXT_LENGTH_EXCEEDED, EngineError
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import Generic

UNLISTED: Json = {"id": "any unlisted model"}
"""The entry for every name that we know nothing of. They share it, so that an invented name costs no discovery."""

_NO_SUCH_MODEL = re.compile(
    r"(?:invalid|unknown|no such|unsupported|could not find \w+) (?:model|inference handler)|no healthy deployments"
    r"|model\b.{0,300}(?:not found|not exist|not available|not loaded|not (?:being )?served)",
    re.IGNORECASE,
)


class Catalog:
    """For a server that lists every model it has."""

    is_complete = True
    """If not, a name that the list lacks goes to the server as it is."""
    refusal_seconds = 10.0
    """How long we believe the server when it says that it has no model of some name."""

    def __init__(self, engine: Generic) -> None:
        self.engine = engine

    async def default(self, entries: list[Json], headers: Headers) -> Json | None:
        """The model for a request that names none."""
        return await self.stand_in("", entries, headers)

    async def stand_in(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """The model for a name that the server does not have. Only a server's one model may stand in."""
        return entries[0] if len(entries) == 1 else None

    async def look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """The entry for a name that the list lacks, if the server is sure to have that model."""
        return None

    def guess(self, entries: list[Json]) -> Json:
        """The entry that best describes the model behind a name that goes to the server as it is."""
        return UNLISTED

    def reply_name(self, entry: Json, entries: list[Json]) -> str | None:
        """What the server's replies call the model, if that is not the name that it was asked by."""
        return None


class OpenCatalog(Catalog):
    """For a server of an unknown kind. It may have models that it does not list."""

    is_complete = False

    def guess(self, entries: list[Json]) -> Json:
        """Many servers of one model ignore the name."""
        return entries[0] if len(entries) == 1 else UNLISTED


class VllmCatalog(Catalog):
    """One model under one or more names, and its LoRA adapters. A router in front may list several models."""

    async def default(self, entries: list[Json], headers: Headers) -> Json | None:
        return _base(entries)

    async def stand_in(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        return None if any(entry.get("parent") for entry in entries) else _base(entries)

    def reply_name(self, entry: Json, entries: list[Json]) -> str | None:
        base = _base(entries)
        return base["id"] if base and base["id"] != entry["id"] and not entry.get("parent") else None


class SglangCatalog(VllmCatalog):
    async def look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """`base:adapter` chooses an adapter, and any other name means the base."""
        return _base(entries) if len(entries) > 1 else None


def _base(entries: list[Json]) -> Json | None:
    """The first name of the model that is not an adapter, if there is only one such model."""
    bases = [entry for entry in entries if not entry.get("parent")]
    return bases[0] if len({str(entry.get("root") or entry["id"]) for entry in bases}) == 1 else None


def denies_model(error: EngineError, entries: list[Json]) -> bool:
    """Whether the server said that it has no such model, and not that it dislikes the request."""
    if error.status not in (400, 403, 404, 422) or error.code == CONTEXT_LENGTH_EXCEEDED:
        return False
    if error.status == 404 or error.code == "model_not_found" or error.param == "model":
        return True
    words = error.message[:1000]
    offers_another = any(re.search(rf"""['"`]{re.escape(entry["id"])}['"`]""", words) for entry in entries[:1])
    return offers_another or bool(_NO_SUCH_MODEL.search(words))
