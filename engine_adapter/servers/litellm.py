"""LiteLLM's proxy: a gateway whose names are the operator's own, and whose wildcard routes are not in its list."""

from dataclasses import replace

from engine_adapter.catalog import Catalog
from engine_adapter.contract import Headers, ModelCard
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import Generic


class LiteLlm(Generic):
    name = "LiteLLM"

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        return replace(await super().describe(model, headers), reasoning_key="reasoning_content")


class LiteLlmCatalog(Catalog):
    is_complete = False

    async def default(self, entries: list[Json], headers: Headers) -> Json | None:
        return entries[0] if len(entries) == 1 else None

    async def stand_in(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """With a wildcard route, the one model in the list is not the only one."""
        if len(entries) != 1:
            return None
        path, transport = "/v1/models?return_wildcard_routes=true", self.engine.transport
        routes = (await transport.ask(path, headers)).get("data")
        return entries[0] if isinstance(routes, list) and len(routes) == 1 and "*" not in entries[0]["id"] else None
