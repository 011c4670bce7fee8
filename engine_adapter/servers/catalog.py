"""Which model a server would answer with, given the name in a request. The server's list of models may not tell.

An entry is one item of that list, `/v1/models`. A server with rules of its own subclasses `Catalog` beside its adapter.
"""

import re

from engine_adapter.contract import Headers
from engine_adapter.errors import CONTEXT_LENGTH_EXCEEDED, EngineError
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import GenericAdapter

UNLISTED: Json = {"id": "any unlisted model"}
"""The entry for every name that we know nothing about. They share it, so that an invented name costs no discovery."""

_NO_SUCH_MODEL = re.compile(
    r"(?:invalid|unknown|no such|unsupported|could not find \w+) (?:model|inference handler)|no healthy deployments"
    r"|model\b.{0,300}(?:not found|not exist|not available|not loaded|not (?:being )?served)",
    re.IGNORECASE,
)


class Catalog:
    """How one kind of server reads a model's name. This base suits a server that lists every model it has."""

    is_complete = True
    """The list has every model. If not, a name that the list lacks goes to the server as it is."""
    refusal_seconds = 10.0
    """How long we believe the server when it says that it has no model of some name."""

    def __init__(self, engine: GenericAdapter) -> None:
        self.engine = engine

    async def default(self, entries: list[Json], headers: Headers) -> Json | None:
        """The entry for a request that names no model."""
        return await self.substitute("", entries, headers)

    async def substitute(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """The entry to use for a name that the server does not have. There is one only if the server has one model."""
        return entries[0] if len(entries) == 1 else None

    async def look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """The entry for a name that the list lacks, if the server is sure to have that model."""
        return None

    def guess(self, entries: list[Json]) -> Json:
        """The entry that best describes the model behind a name that goes to the server as it is."""
        return UNLISTED

    def reply_name(self, entry: Json, entries: list[Json]) -> str | None:
        """The model's name in the server's replies, if that is not the name that it was asked by."""
        return None


class OpenCatalog(Catalog):
    """The catalog of a server of an unknown kind, which may have models that it does not list."""

    is_complete = False

    def guess(self, entries: list[Json]) -> Json:
        """Many servers that have one model ignore the name."""
        return entries[0] if len(entries) == 1 else UNLISTED


def means_no_such_model(error: EngineError, entries: list[Json]) -> bool:
    """Whether the error says that the server has no such model, rather than that the request is wrong."""
    if error.status not in (400, 403, 404, 422) or error.code == CONTEXT_LENGTH_EXCEEDED:
        return False
    if error.status == 404 or error.code == "model_not_found" or error.param == "model":
        return True
    message = error.message[:1000]
    # Some servers refuse a name by quoting the one that they do serve.
    offers_another = any(re.search(rf"""['"`]{re.escape(entry["id"])}['"`]""", message) for entry in entries[:1])
    return offers_another or bool(_NO_SUCH_MODEL.search(message))
