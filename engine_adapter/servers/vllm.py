"""vLLM. Ids go in and out of `/v1/completions`, and `/tokenize` renders prompts with the operator's own template."""

import asyncio
from dataclasses import replace
from typing import ClassVar

from engine_adapter.contract import Abilities, Conversation, Generation, Headers, ModelCard, Stream
from engine_adapter.errors import EngineError
from engine_adapter.extra_fields import without_none
from engine_adapter.json_text import Json
from engine_adapter.servers.catalog import Catalog
from engine_adapter.servers.generic import GenericAdapter, can_bypass_parser
from engine_adapter.servers.model_folder import readable_folder
from engine_adapter.servers.token_limit import correcting_context_length
from engine_adapter.wire.transport import Amend

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""The values that vLLM takes in the `reasoning_effort` field."""


class Vllm(GenericAdapter):
    """The adapter for vLLM."""

    name = "vLLM"
    abilities = Abilities(
        takes_ids=True,
        returns_ids=True,
        shows_special_tokens=True,
        renders=True,
        json_schema=True,
        grammar=True,
        waits_for_reasoning=True,
        continues_chat=True,
        stop_key="stop_reason",
        min_tokens_delays_stop=True,
        takes_cache_salt=True,
    )
    raw_chat_fields: ClassVar[Json] = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    lowest_token_limit = 1

    _has_parser = True
    """Whether the server was started with a tool parser. No route says, so we learn it from the first refusal."""

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.entry(model, headers)
        tokenizer = await self.ask_optional("/tokenizer_info", headers)
        template = tokenizer.get("chat_template")
        return ModelCard(
            model,
            self.context_length or entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, entry.get("root")),
            template=template if isinstance(template, str) else None,
            special_tokens={k: tokenizer[k] for k in ("bos_token", "eos_token") if isinstance(tokenizer.get(k), str)},
        )

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int] | str:
        if effort := conversation.reasoning_effort:
            # The chat route turns the effort into these two variables. `/tokenize` does not in older versions.
            variables = {
                "enable_thinking": effort != "none",
                **conversation.template_kwargs,
                "reasoning_effort": effort,
            }
            # Newer versions need the field too, since the operator's `--reasoning-effort-map` applies only to it.
            level = effort if effort in _EFFORTS else None
            conversation = replace(conversation, template_kwargs=variables, reasoning_effort=level)
        body = {"model": model.id, **self.conversation_fields(conversation)}
        body |= without_none(response_format=conversation.response_format)
        # The chat route also reads `reasoning_content` as `reasoning`. `/tokenize` would ignore it.
        body["messages"] = [
            {"reasoning": message["reasoning_content"], **message} if "reasoning_content" in message else message
            for message in conversation.messages
        ]
        with correcting_context_length(model.context_length):
            return await self.ask_ids(body, headers)

    def function_as_rendered(self, function: Json) -> Json:
        usual = {key: function.get(key) for key in ("name", "description", "parameters")}
        return usual | without_none(strict=function.get("strict"), defer_loading=function.get("defer_loading"))

    def send_completion(self, body: Json, generation: Generation, amend: Amend, interval: int = 1) -> Stream:
        if generation.interval > 1 and body.get("stream"):
            interval = generation.interval
            body = body | {"stream_interval": interval}
        return super().send_completion(body, generation, amend, interval)

    def conversation_fields(self, conversation: Conversation) -> Json:
        fields = super().conversation_fields(conversation)
        if conversation.continue_final:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        return fields

    def chat_body(self, conversation: Conversation, generation: Generation) -> Json:
        body = super().chat_body(conversation, generation)
        if conversation.response_format and generation.json_schema is None:
            body["chat_template_kwargs"] = {
                "response_format": conversation.response_format,
                **conversation.template_kwargs,
            }
        # Under `none` the server makes no constraint for strict tools, which would replace the one that we send.
        sends_a_constraint = conversation.continue_final and generation.is_constrained
        if conversation.tools and (sends_a_constraint or not self._has_parser):
            body["tool_choice"] = "none"
        is_raw = can_bypass_parser(conversation, generation) and not generation.needs_chat_route
        return body | {"return_token_ids": True} if is_raw else body

    def grammar_fields(self, grammar: str) -> Json:
        return {"structured_outputs": {"grammar": grammar}}

    def amend_chat(self, body: Json, error: EngineError) -> Json | None:
        if "--tool-call-parser" not in error.message:
            return super().amend_chat(body, error)
        # With no parser, only `none` is accepted. It still renders the tools, and leaves the output as it is.
        self._has_parser = False
        return body | {"tool_choice": "none"}


class VllmCatalog(Catalog):
    """vLLM lists one model under one or more names, and its LoRA adapters. A router in front may list several."""

    async def default(self, entries: list[Json], headers: Headers) -> Json | None:
        return base_entry(entries)

    async def substitute(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        return None if any(entry.get("parent") for entry in entries) else base_entry(entries)

    def reply_name(self, entry: Json, entries: list[Json]) -> str | None:
        base = base_entry(entries)
        return base["id"] if base and base["id"] != entry["id"] and not entry.get("parent") else None


def base_entry(entries: list[Json]) -> Json | None:
    """The first entry of the base model, which is the one that is no LoRA adapter. None if there are several."""
    bases = [entry for entry in entries if not entry.get("parent")]
    return bases[0] if len({str(entry.get("root") or entry["id"]) for entry in bases}) == 1 else None
