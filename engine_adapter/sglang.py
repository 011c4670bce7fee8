"""SGLang: vLLM's dialect, but completions ignore the model's sampling defaults, so we must send them."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from engine_adapter.contract import Abilities, Conversation, Generation, Headers, Json, ModelCard
from engine_adapter.folders import readable_folder
from engine_adapter.generic import Generic, present
from engine_adapter.wire.json_bytes import loads
from engine_adapter.wire.transport import Transport

_FROM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_DRAFT_MARGIN = 64
"""Speculation reserves room in the context, and a limit that reaches into it is refused."""
_NO_DEFAULTS = "the model's sampling defaults cannot be read (mount its folder, or give --tokenizer)"


class Sglang(Generic):
    name = "SGLang"
    abilities = Abilities(takes_ids=True, returns_ids=True, renders=True, json_schema=True, continues_chat=True)
    raw_fields: ClassVar[Json] = {"skip_special_tokens": False, "return_token_ids": True}
    raw_chat_fields: ClassVar[Json] = {"skip_special_tokens": False}

    def __init__(self, transport: Transport, context_length: int | None = None) -> None:
        super().__init__(transport, context_length)
        self._defaults: Json | None = None
        """The chat route's sampling defaults, once known. LoRA adapters share them."""

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.base_entry(model, headers)
        info = await self.ask_optional("/model_info", headers)
        # This answer holds the command line, keys included. One field is read, and none is kept.
        if (await self.ask_optional("/server_info", headers)).get("sampling_defaults") == "openai":
            self._defaults = {}
        else:
            self._defaults = _read_defaults(await asyncio.to_thread(readable_folder, info.get("model_path")))
        return ModelCard(
            model,
            self.context_length or entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, info.get("tokenizer_path")),
            model_type=info.get("model_type"),
            reasoning_key="reasoning_content",
            raw_obstacle=_NO_DEFAULTS if self._defaults is None else None,
        )

    async def revision(self, entry: Json, headers: Headers) -> object:
        """The list shows only the served name, which may outlive the model behind it."""
        info = await self.ask_optional("/model_info", headers)
        return await super().revision(entry, headers), info.get("model_path"), info.get("tokenizer_path")

    def completion_body(self, generation: Generation) -> Json:
        if self._defaults is None:
            self._defaults = _read_defaults(generation.model.folder)
        return (self._defaults or {}) | super().completion_body(generation)

    def usable(self, room: int) -> int:
        return room - min(_DRAFT_MARGIN, room // 2)

    def conversation_fields(self, conversation: Conversation) -> Json:
        fields = super().conversation_fields(conversation)
        # The reasoning parser does not see the message so far, and could take what follows it for thought.
        going_on = {"continue_final_message": True, "separate_reasoning": False}
        return fields | going_on if conversation.continue_final else fields

    def tool_choice(self, choice: str | Json) -> str | Json:
        """A name would leave only that tool in the prompt."""
        return "required"

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int] | str:
        return await self.ask_ids({"model": model.id, **self.conversation_fields(conversation)}, headers)

    async def detokenize(self, model: ModelCard, ids: Sequence[int], headers: Headers) -> str:
        body = {"model": model.id, "tokens": ids, "skip_special_tokens": False}
        return await self.ask_text("/detokenize", body, "text", headers)


def _read_defaults(folder: str | None) -> Json | None:
    if folder is None:
        return None
    try:
        config = loads(Path(folder, "generation_config.json").read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError):
        return None
    return present(**{name: config.get(name) for name in _FROM_GENERATION_CONFIG})
