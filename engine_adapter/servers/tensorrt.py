"""TensorRT-LLM: vLLM's names, but an unknown field is an error, and ids come only in place of text."""

from dataclasses import replace

from engine_adapter.contract import Abilities, Headers, ModelCard
from engine_adapter.fields import without
from engine_adapter.servers.generic import Generic
from engine_adapter.servers.vllm import Vllm


class TensorRt(Generic):
    name = "TensorRT-LLM"
    abilities = Abilities(takes_ids=True, shows_special_tokens=True, json_schema=True)
    raw_fields = without(Generic.raw_fields, "return_token_ids")
    raw_chat_fields = Vllm.raw_chat_fields

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        return replace(await super().describe(model, headers), reasoning_key="reasoning_content")
