"""OpenVINO Model Server. Keeping special tokens switches its parsers off, so its chat route gives raw text."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from engine_adapter.contract import Abilities, Generation, Headers, ModelCard, Stream
from engine_adapter.json_text import Json
from engine_adapter.servers.generic import Generic, after
from engine_adapter.wire import faults
from engine_adapter.wire.readers import CompletionReader

_LEADING_TAG = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]")


class Ovms(Generic):
    name = "OpenVINO Model Server"
    abilities = Abilities(shows_special_tokens=True)
    locked_route = "/v3/tokenize"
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
            raise faults.unsupported("prompt ids", self.name)

        async def start() -> Stream:
            body = self.completion_body(generation) | {"prompt": await self._without_bos(prompt, generation)}
            path = f"{self.prefix}/completions"
            # Like the chat route, it has no default limit.
            reader = CompletionReader(reply_info=generation.reply_info)
            return self.transport.stream(path, body, generation.headers, reader, self.amend_chat)

        return after(start)

    async def _without_bos(self, prompt: str, generation: Generation) -> str:
        """The server adds the model's BOS, and does not say which it is. It is the tag that gets doubled."""
        if tag := _LEADING_TAG.match(prompt):
            body = {"model": generation.model.id, "text": tag[0], "add_special_tokens": True}
            ids = await self.ask_ids(body, generation.headers, "/v3/tokenize")
            if len(ids) == 2 and ids[0] == ids[1]:
                return prompt[tag.end() :]
        return prompt

    def tool_choice(self, choice: str | Json) -> str | Json:
        """A name would leave only that tool in the prompt."""
        return "required"
