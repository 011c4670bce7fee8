"""OpenVINO Model Server. Keeping special tokens switches its parsers off, so its chat route gives raw text."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from engine_adapter.contract import Abilities, Generation, Headers, ModelCard, Stream
from engine_adapter.errors import unsupported_field
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import GenericAdapter, deferred_stream
from engine_adapter.wire.readers import CompletionReader

_LEADING_TAG = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]")


class Ovms(GenericAdapter):
    """The adapter for OpenVINO Model Server."""

    name = "OpenVINO Model Server"
    abilities = Abilities(shows_special_tokens=True)
    protected_route = "/v3/tokenize"
    sampling_names: ClassVar[Mapping[str, str | None]] = {"logit_bias": None, "logprobs": None}
    raw_fields: ClassVar[Json] = {"skip_special_tokens": False}
    raw_chat_fields = raw_fields

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        return ModelCard(
            model,
            self.context_length,
            reasoning_key="reasoning_content",
            raw_obstacle="the server shows neither its template nor its prompts; its chat route gives raw text",
        )

    def complete(self, prompt: Sequence[int] | str, generation: Generation) -> Stream:
        if not isinstance(prompt, str):
            raise unsupported_field("prompt ids", self.name)

        async def start() -> Stream:
            body = self.completion_body(generation) | {"prompt": await self._without_bos(prompt, generation)}
            path = f"{self.prefix}/completions"
            # This route has no default token limit, like the chat route, so its refusals are amended in the same way.
            reader = CompletionReader(reply_info=generation.reply_info)
            return self.transport.stream(path, body, generation.headers, reader, self.amend_chat)

        return deferred_stream(start)

    async def _without_bos(self, prompt: str, generation: Generation) -> str:
        """The prompt without its BOS, which the server will add.

        No route names the BOS. So we tokenise the prompt's first tag with special tokens added: if it comes back twice,
        it is the BOS.
        """
        if tag := _LEADING_TAG.match(prompt):
            body = {"model": generation.model.id, "text": tag[0], "add_special_tokens": True}
            ids = await self.ask_ids(body, generation.headers, "/v3/tokenize")
            if len(ids) == 2 and ids[0] == ids[1]:
                return prompt[tag.end() :]
        return prompt

    def tool_choice(self, choice: str | Json) -> str | Json:
        """A named tool would be the only one left in the prompt."""
        return "required"
