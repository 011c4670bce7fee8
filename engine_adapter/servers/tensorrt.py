"""TensorRT-LLM. It uses vLLM's field names, but refuses an unknown field, and returns ids only in place of text."""

from dataclasses import replace

from engine_adapter.contract import Abilities, Headers, ModelCard
from engine_adapter.extra_fields import without
from engine_adapter.servers.generic import GenericAdapter
from engine_adapter.servers.vllm import Vllm


class TensorRt(GenericAdapter):
    """The adapter for TensorRT-LLM."""

    name = "TensorRT-LLM"
    abilities = Abilities(takes_ids=True, shows_special_tokens=True, json_schema=True)
    raw_fields = without(GenericAdapter.raw_fields, "return_token_ids")
    raw_chat_fields = Vllm.raw_chat_fields

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        return replace(await super().describe(model, headers), reasoning_key="reasoning_content")
