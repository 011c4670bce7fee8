"""mlx-lm. It loads whatever model a request names, and its list shows part of its cache, not what it is serving."""

import asyncio
import math
import re
from dataclasses import replace

from engine_adapter.contract import Abilities, Headers, ModelCard
from engine_adapter.json_text import Json
from engine_adapter.servers.catalog import Catalog
from engine_adapter.servers.generic import GenericAdapter
from engine_adapter.servers.model_folder import readable_folder

_DEFAULT: Json = {"id": "default_model"}
"""mlx-lm's name for the model on its command line."""
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Mlx(GenericAdapter):
    """The adapter for mlx-lm."""

    name = "mlx-lm"
    abilities = Abilities()

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        card = await super().describe(model, headers)
        return replace(card, reasoning_key="reasoning", raw_obstacle="mlx-lm parses the output of every route")

    async def entry(self, model: str, headers: Headers) -> Json:
        """The default model has no entry. If the list has a path, that is its folder."""
        if model != _DEFAULT["id"]:
            return await super().entry(model, headers)
        return next(({"root": entry["id"]} for entry in await self.models(headers) if entry["id"].startswith("/")), {})


class MlxCatalog(Catalog):
    """mlx-lm's model names, which are Hugging Face ids or folders."""

    is_complete = False
    refusal_seconds = math.inf
    """mlx-lm unloads its model to try another, so each name is tried only once."""

    async def default(self, entries: list[Json], headers: Headers) -> Json | None:
        return _DEFAULT

    async def substitute(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """A name with a slash asks for one repository or folder, and no other will do."""
        return _DEFAULT if len(entries) <= 1 and "/" not in name else None

    async def look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """A name is known if it is in the Hugging Face cache. A request must never make us read a path of its own."""
        if name == _DEFAULT["id"]:
            return _DEFAULT
        folder = await asyncio.to_thread(readable_folder, name) if _HUB_ID.fullmatch(name) else None
        return {"id": name} if folder not in (None, name) else None
