"""vLLM: ids in and out of `/v1/completions`, and the operator's own prompt from `/tokenize`."""

import asyncio
from dataclasses import replace
from typing import ClassVar

from engine_adapter.contract import Abilities, Conversation, Generation, Headers, ModelCard, Stream
from engine_adapter.errors import EngineError
from engine_adapter.fields import present
from engine_adapter.folders import readable_folder
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import Generic, writes_its_own_syntax
from engine_adapter.token_limit import stating_context
from engine_adapter.wire.transport import Amend

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Vllm(Generic):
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
        salts=True,
    )
    raw_chat_fields: ClassVar[Json] = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    lowest_limit = 1

    _has_parser = True
    """No route tells. The first refusal does."""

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
            # The chat route makes these two variables of the field, which `/tokenize` lacks in older versions.
            variables = {
                "enable_thinking": effort != "none",
                **conversation.template_kwargs,
                "reasoning_effort": effort,
            }
            # Where it has the field, the operator's `--reasoning-effort-map` applies to that alone.
            level = effort if effort in _EFFORTS else None
            conversation = replace(conversation, template_kwargs=variables, reasoning_effort=level)
        body = {"model": model.id, **self.conversation_fields(conversation)}
        body |= present(response_format=conversation.response_format)
        # It also renames this key, which `/tokenize` would ignore.
        body["messages"] = [
            {"reasoning": message["reasoning_content"], **message} if "reasoning_content" in message else message
            for message in conversation.messages
        ]
        with stating_context(model.context_length):
            return await self.ask_ids(body, headers)

    def function_as_rendered(self, function: Json) -> Json:
        usual = {key: function.get(key) for key in ("name", "description", "parameters")}
        return usual | present(strict=function.get("strict"), defer_loading=function.get("defer_loading"))

    def send_completion(self, body: Json, generation: Generation, amend: Amend, interval: int = 1) -> Stream:
        if generation.interval > 1 and body.get("stream"):
            body = body | {"stream_interval": (interval := generation.interval)}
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
        # Our own constraint takes the place of the one that the server makes for strict tools.
        if conversation.tools and (not self._has_parser or (conversation.continue_final and generation.is_constrained)):
            body["tool_choice"] = "none"
        is_raw = writes_its_own_syntax(conversation, generation) and not generation.verbatim
        return body | {"return_token_ids": True} if is_raw else body

    def grammar_fields(self, grammar: str) -> Json:
        return {"structured_outputs": {"grammar": grammar}}

    def amend_chat(self, body: Json, error: EngineError) -> Json | None:
        if "--tool-call-parser" not in error.message:
            return super().amend_chat(body, error)
        # With no parser, only `none` is accepted. It still renders the tools, and leaves the output as it is.
        self._has_parser = False
        return body | {"tool_choice": "none"}
