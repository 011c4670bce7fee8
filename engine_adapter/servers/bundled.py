"""Our own engine: vLLM's completions with a constraint and an outline. It has no chat route, and no unknown field."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

from engine_adapter.contract import Abilities, Conversation, Generation, Headers, ModelCard, Stream
from engine_adapter.errors import EngineError
from engine_adapter.fields import for_a_raw_route, present
from engine_adapter.folders import readable_folder
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import Generic
from engine_adapter.wire import faults

_HONOURED = {"cache_salt", "ignore_eos", "stop_token_ids"}
_DONE_BY_THE_PROXY = {
    *("return_token_ids", "skip_special_tokens", "include_stop_str_in_output", "no_stop_trim"),
    *("separate_reasoning", "stream_reasoning", "reasoning_format"),
}
_CHANGE_NO_ANSWER = {
    *("request_id", "rid", "session_id", "extra_key", "priority", "stream_interval"),
    *("spaces_between_special_tokens", "truncation_side", "length_penalty"),
}


class Bundled(Generic):
    name = "the bundled engine"
    abilities = Abilities(takes_ids=True, returns_ids=True, constraint=True, outline=True, chat=False)
    raw_fields: ClassVar[Json] = {"add_special_tokens": False, "skip_special_tokens": False, "return_token_ids": True}
    lowest_limit = 1

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.entry(model, headers)
        return ModelCard(
            model,
            entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, entry.get("root")),
        )

    def chat_only(self, fields: Mapping[str, Any]) -> list[str]:
        asking = {name for name, value in for_a_raw_route(fields).items() if value}
        for field in (*super().chat_only(fields), *sorted(asking - _HONOURED - _DONE_BY_THE_PROXY - _CHANGE_NO_ANSWER)):
            raise faults.unsupported(field, self.name)
        return []

    def completion_body(self, generation: Generation) -> Json:
        body = super().completion_body(generation) | present(outline=generation.outline)
        return body | {"constraint": asdict(generation.constraint)} if generation.constraint else body

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        raise EngineError(400, "The bundled engine reads text only, and has no chat mode.", param="messages")
