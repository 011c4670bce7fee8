"""llama-swap, which starts a server for the model that a request names.

Its filters may set template variables, and only its own routes apply them. So we leave the prompt to its chat route,
and ask the server behind it only to describe the model.
"""

import asyncio
from collections import Counter
from dataclasses import replace
from urllib.parse import quote

from engine_adapter.contract import Conversation, Generation, Headers, ModelCard
from engine_adapter.errors import EngineError
from engine_adapter.json_text import Json
from engine_adapter.servers.catalog import UNLISTED, Catalog
from engine_adapter.servers.generic import GenericAdapter
from engine_adapter.servers.llamacpp import with_properties
from engine_adapter.servers.model_folder import readable_folder
from engine_adapter.wire.transport import Transport, parse_object


class LlamaSwap(GenericAdapter):
    """The adapter for llama-swap."""

    name = "llama-swap"

    def __init__(self, transport: Transport, context_length: int | None = None) -> None:
        super().__init__(transport, context_length)
        self._commands: dict[str, int] = {}
        """A hash of the command that last ran each model. The command itself may hold a key."""
        self._changes: Counter[str] = Counter()

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        """Asking the model's own server makes llama-swap load the model."""
        entry = {} if model == UNLISTED["id"] else await _own_entry(self.transport, model, headers)
        card = ModelCard(
            model,
            self.context_length or entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, entry.get("root")),
            reasoning_key="reasoning" if entry.get("owned_by") == "vllm" else "reasoning_content",
            raw_obstacle="llama-swap's filters may change the prompt, and a rendered one would pass them by",
        )
        if entry.get("owned_by") != "llamacpp":
            return card
        properties = await self.ask_optional(f"{_upstream_path(model)}/props", headers)
        context_length = self.context_length or (properties.get("default_generation_settings") or {}).get("n_ctx")
        return with_properties(replace(card, context_length=context_length), properties)

    async def revision(self, entry: Json, headers: Headers) -> object:
        """How often the model's command has changed. Asking its own server could load it twice for one request."""
        for process in (await self.ask_optional("/running", headers)).get("running") or ():
            model, command = process.get("model"), hash(process.get("cmd"))
            if self._commands.get(model, command) != command:
                self._changes[model] += 1
            self._commands[model] = command
        return self._changes[entry["id"]]

    def chat_body(self, conversation: Conversation, generation: Generation) -> Json:
        body = super().chat_body(conversation, generation)
        # llama.cpp would read a named tool as `auto`. We know it as the only server that enforces every schema.
        is_named = isinstance(body.get("tool_choice"), dict)
        return body | {"tool_choice": "required"} if is_named and generation.model.enforced_calls == "all" else body


class LlamaSwapCatalog(Catalog):
    """llama-swap's model names. Its list lacks aliases, and models that are marked as unlisted."""

    is_complete = False

    async def look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        # The name goes into a URL, where it must not lead to another route.
        is_plain = not {"", ".", ".."}.intersection(name.split("/"))
        return {"id": name} if is_plain and await _own_entry(self.engine.transport, name, headers) else None


async def _own_entry(transport: Transport, model: str, headers: Headers) -> Json:
    """The entry that the model's own server lists. Empty unless there is exactly one, as a peer may list many."""
    try:
        path = f"{_upstream_path(model)}/v1/models"
        entries = parse_object(path, await transport.fetch(path, headers)).get("data")
    except EngineError as error:
        if error.is_outage:
            raise
        return {}
    return entries[0] if isinstance(entries, list) and len(entries) == 1 and isinstance(entries[0], dict) else {}


def _upstream_path(model: str) -> str:
    """The path under which llama-swap passes requests to the model's own server."""
    return f"/upstream/{quote(model)}"
