"""Our own engine. It speaks vLLM's `/v1/completions`, plus `constraint` and `outline`, and has no chat route."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

from engine_adapter.contract import Abilities, Conversation, Generation, Headers, ModelCard, Stream
from engine_adapter.errors import EngineError, unsupported_field
from engine_adapter.extra_fields import raw_route_fields, without_none
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import GenericAdapter
from engine_adapter.servers.model_folder import readable_folder

_HONOURED = {"cache_salt", "ignore_eos", "stop_token_ids"}
_DONE_BY_THE_PROXY = {
    *("return_token_ids", "skip_special_tokens", "include_stop_str_in_output", "no_stop_trim"),
    *("separate_reasoning", "stream_reasoning", "reasoning_format"),
}
_CHANGE_NO_ANSWER = {
    *("request_id", "rid", "session_id", "extra_key", "priority", "stream_interval"),
    *("spaces_between_special_tokens", "truncation_side", "length_penalty"),
}


class Bundled(GenericAdapter):
    """The adapter for the bundled engine."""

    name = "the bundled engine"
    abilities = Abilities(takes_ids=True, returns_ids=True, constraint=True, outline=True, chat=False)
    raw_fields: ClassVar[Json] = {"add_special_tokens": False, "skip_special_tokens": False, "return_token_ids": True}
    lowest_token_limit = 1

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.entry(model, headers)
        return ModelCard(
            model,
            entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, entry.get("root")),
        )

    def chat_only(self, fields: Mapping[str, Any]) -> list[str]:
        """There is no chat route, so refuse each extra field that neither the engine nor the proxy implements."""
        given = {name for name, value in raw_route_fields(fields).items() if value}
        unknown = given - _HONOURED - _DONE_BY_THE_PROXY - _CHANGE_NO_ANSWER
        if refused := [*super().chat_only(fields), *sorted(unknown)]:
            raise unsupported_field(refused[0], self.name)
        return []

    def completion_body(self, generation: Generation) -> Json:
        body = super().completion_body(generation) | without_none(outline=generation.outline)
        return body | {"constraint": asdict(generation.constraint)} if generation.constraint else body

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        raise EngineError(400, "The bundled engine reads text only, and has no chat mode.", param="messages")
