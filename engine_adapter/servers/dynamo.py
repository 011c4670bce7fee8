"""NVIDIA Dynamo's front end. It takes ids and returns only text, and it refuses a field that it does not know."""

from dataclasses import replace
from typing import ClassVar

from engine_adapter.contract import Abilities, Generation, Headers, ModelCard
from engine_adapter.extra_fields import without_none
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import GenericAdapter


class Dynamo(GenericAdapter):
    """The adapter for Dynamo."""

    name = "Dynamo"
    abilities = Abilities(takes_ids=True, shows_special_tokens=True, json_schema=True)
    raw_fields: ClassVar[Json] = {"skip_special_tokens": False}
    raw_chat_fields = raw_fields

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        return replace(
            await super().describe(model, headers),
            context_length=self.context_length or (await self.entry(model, headers)).get("context_window"),
            reasoning_key="reasoning_content",
            raw_obstacle="the server shows neither its template nor its tokenizer (give --tokenizer)",
        )

    async def revision(self, entry: Json, headers: Headers) -> object:
        return entry.get("context_window")

    def completion_body(self, generation: Generation) -> Json:
        """The completions route takes a schema as `guided_json`. Only the chat route takes `response_format`."""
        body = super().completion_body(replace(generation, json_schema=None))
        return body | without_none(guided_json=generation.json_schema)
