"""Our own engine: vLLM's completions with a constraint. It has no chat route, and no field that we do not know."""

import asyncio
from dataclasses import asdict
from typing import ClassVar

from engine_adapter.contract import Abilities, Conversation, EngineError, Generation, Headers, Json, ModelCard, Stream
from engine_adapter.folders import readable_folder
from engine_adapter.generic import Generic
from engine_adapter.wire import faults

SALT_HEADER = "x-cache-salt"
"""Requests share cached prompts only if they agree on this header, and on `cache_salt`."""


class Bundled(Generic):
    name = "the bundled engine"
    abilities = Abilities(takes_ids=True, returns_ids=True, constraint=True, chat=False)
    raw_fields: ClassVar[Json] = {"add_special_tokens": False, "skip_special_tokens": False, "return_token_ids": True}

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.entry(model, headers)
        return ModelCard(
            model,
            entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, entry.get("root")),
        )

    def completion_body(self, generation: Generation) -> Json:
        for field in generation.extra.keys() - {"cache_salt"}:
            raise faults.unsupported(field, self.name)
        body = super().completion_body(generation)
        return body | {"constraint": asdict(generation.constraint)} if generation.constraint else body

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        raise EngineError(400, "The bundled engine reads text only, and has no chat mode.", param="messages")
