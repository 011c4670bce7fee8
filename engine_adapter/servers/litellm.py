"""LiteLLM's proxy, a gateway. The operator chooses its model names, and its list leaves out wildcard routes."""

from dataclasses import replace

from engine_adapter.contract import Headers, ModelCard
from engine_adapter.json_text import Json
from engine_adapter.servers.catalog import Catalog
from engine_adapter.servers.generic import GenericAdapter


class LiteLlm(GenericAdapter):
    """The adapter for LiteLLM."""

    name = "LiteLLM"

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        return replace(await super().describe(model, headers), reasoning_key="reasoning_content")


class LiteLlmCatalog(Catalog):
    """LiteLLM's model names, any of which may match a wildcard route."""

    is_complete = False

    async def default(self, entries: list[Json], headers: Headers) -> Json | None:
        return entries[0] if len(entries) == 1 else None

    async def substitute(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """A list of one model does not prove that there is only one, so ask for the wildcard routes too."""
        if len(entries) != 1:
            return None
        routes = (await self.engine.transport.ask("/v1/models?return_wildcard_routes=true", headers)).get("data")
        return entries[0] if isinstance(routes, list) and len(routes) == 1 and "*" not in entries[0]["id"] else None
