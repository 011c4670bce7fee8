"""SGLang: vLLM's dialect, with two traps.

Its completions route ignores the model's sampling defaults, and no route shows them. Its streaming tool parser
completes broken JSON. The chat route also takes a prompt of ids, which keeps the defaults and leaves the parser out.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from engine_adapter.contract import Abilities, Conversation, Generation, Headers, ModelCard, Stream, thinking_variables
from engine_adapter.errors import EngineError
from engine_adapter.fields import PREFILL, own_constraint, present, without
from engine_adapter.folders import readable_folder
from engine_adapter.json_text import Json, loads
from engine_adapter.servers.generic import Generic, after, stop_ids_of, unstreamed, writes_its_own_syntax
from engine_adapter.servers.sglang_generate import GenerateReader, GenerateRoute
from engine_adapter.token_limit import TokenLimit
from engine_adapter.wire.transport import Amend, Transport

_FROM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_DRAFT_MARGIN = 64
"""Speculation reserves room in the context, and a limit that reaches into it is refused."""
_LEAVE_ARGUMENTS_FREE = {
    *("apertus2509", "deepseekv3", "deepseekv31", "flint", "glm47", "hermes", "hunyuan", "inkling", "inkling2"),
    *("interns1", "kimi_k2", "kimi_k3", "llama3", "mistral", "muse", "qwen", "qwen4", "spark25", "trinity", "xing4_0"),
}
"""The tool parsers of 1.0.1 that hold a required call to its schema only if the tool is strict."""
_ANY_MESSAGES = [{"role": "user", "content": "Hello"}]
_NO_DEFAULTS = "the model's sampling defaults cannot be read (mount its folder, or give --tokenizer)"


class Sglang(Generic):
    name = "SGLang"
    abilities = Abilities(
        takes_ids=True,
        returns_ids=True,
        shows_special_tokens=True,
        renders=True,
        json_schema=True,
        grammar=True,
        continues_chat=True,
        stop_key="matched_stop",
        salts=True,
    )
    raw_fields: ClassVar[Json] = {"skip_special_tokens": False, "return_token_ids": True}
    raw_chat_fields: ClassVar[Json] = {"skip_special_tokens": False}
    keep_stop_field = "no_stop_trim"
    lowest_limit = 0

    def __init__(self, transport: Transport, context_length: int | None = None) -> None:
        super().__init__(transport, context_length)
        self._defaults: Json | None = None
        """The chat route's sampling defaults, once known. LoRA adapters share them."""
        self._chat_takes_ids = False
        self._generate: GenerateRoute | None = None
        self._always_waits = False
        """The chat route holds a grammar back until the output closes reasoning, whatever we say."""

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.entry(model, headers)
        info = await self.ask_optional("/model_info", headers)
        # This answer holds the command line, keys included. A few switches are read, and no text is kept.
        server_info = await self.ask_optional("/server_info", headers)
        self._generate = GenerateRoute.of(model, server_info)
        if server_info.get("sampling_defaults") == "openai":
            self._defaults = {}
        else:
            self._defaults = _read_defaults(await asyncio.to_thread(readable_folder, info.get("model_path")))
        # A server that ignored `input_ids` would answer the wrong prompt, so we see that it does not.
        self._chat_takes_ids = await self._rendered(model, headers, input_ids=[1, 2]) == [1, 2]
        if info.get("reasoning_parser"):
            switched = [
                await self._rendered(model, headers, chat_template_kwargs=thinking_variables(on))
                for on in (True, False)
            ]
            self._always_waits = switched[0] == switched[1]
        self.abilities = replace(Sglang.abilities, appends=self._chat_takes_ids)
        return ModelCard(
            model,
            self.context_length or entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, info.get("tokenizer_path")),
            model_type=info.get("model_type"),
            reasoning_key="reasoning_content",
            holds_tools="strict" if info.get("tool_call_parser") in _LEAVE_ARGUMENTS_FREE else "required",
            raw_obstacle=_NO_DEFAULTS if self._defaults is None and not self._chat_takes_ids else None,
        )

    async def revision(self, entry: Json, headers: Headers) -> object:
        """The list shows only the served name, which may outlive the model behind it."""
        info = await self.ask_optional("/model_info", headers)
        return await super().revision(entry, headers), info.get("model_path"), info.get("tokenizer_path")

    def returns_ids(self, model: ModelCard) -> bool:
        """The chat route streams none."""
        return self._sampling_defaults(model) is not None or not self._chat_takes_ids

    def chat_only(self, fields: Mapping[str, Any]) -> list[str]:
        """Its chat route has a shape of its own for ids."""
        return super().chat_only(fields) + (["return_token_ids"] if fields.get("return_token_ids") else [])

    def complete_ids(self, prompt: Sequence[int], generation: Generation) -> Stream:
        # Only the chat route gives the bytes of a token that is part of a character.
        wants_bytes = generation.sampling.logprobs is not None and self._chat_takes_ids
        if self.returns_ids(generation.model) and not wants_bytes:
            return super().complete_ids(prompt, generation)
        return self._complete_by_chat(prompt, generation)

    def send_completion(self, body: Json, generation: Generation, amend: Amend, interval: int = 1) -> Stream:
        route, usual = self._generate, partial(super().send_completion, body, generation, amend)
        if not (route and (native := route.body(body, generation.interval, generation.headers))):
            return usual()

        async def paced() -> Stream:
            reader, has_begun = GenerateReader(route, generation.reply_info), False
            stream = self.transport.stream("/generate", native, generation.headers, reader, None, generation.interval)
            try:
                async with aclosing(stream):
                    async for steps in stream:
                        has_begun = True
                        yield steps
                return
            except EngineError as error:
                if has_begun or not 400 <= error.status < 500:
                    raise
                if error.status in (403, 404, 405):
                    self._generate = None  # Something in front of the server does not pass this route.
            # A refusal is best heard from the route that clients know, and it may be one that we can amend.
            async with aclosing(usual()) as stream:
                async for steps in stream:
                    yield steps

        return paced()

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        async def unparsed() -> Stream:
            asked = conversation
            if conversation.begun:
                begun = {"role": "assistant", "content": conversation.begun}
                asked = replace(conversation, messages=[*conversation.messages, begun], continue_final=True)
            own_fields = generation.extra if generation.verbatim else {}
            prompt = await self.ask_ids(
                {**own_fields, **self._prompt_fields(generation.model, asked)}, generation.headers
            )
            return self._complete_by_chat(prompt, generation)

        # The renderer takes the chat route's own fields, so even a verbatim request can keep its calls from the parser.
        is_raw = writes_its_own_syntax(conversation, generation) and (conversation.tools or not generation.verbatim)
        if self._chat_takes_ids and is_raw and not conversation.has_media:
            return after(unparsed)
        return super().chat(conversation, generation)

    def completion_body(self, generation: Generation) -> Json:
        return (self._sampling_defaults(generation.model) or {}) | super().completion_body(generation)

    def chat_body(self, conversation: Conversation, generation: Generation) -> Json:
        body = super().chat_body(conversation, generation)
        # The reasoning parser does not see the message so far, and could take what follows it for thought.
        # A client's grammar waits for the end of that thought, so only the parser can say what the grammar bound.
        if conversation.continue_final and not (generation.verbatim and own_constraint(generation.extra)):
            body["separate_reasoning"] = False
        # Unstreamed, its parser leaves a broken call as text.
        return unstreamed(body) if conversation.tools and not generation.streams else body

    def grammar_fields(self, grammar: str) -> Json:
        return {"ebnf": grammar}

    def usable(self, room: int) -> int:
        return room - min(_DRAFT_MARGIN, room // 2)

    def conversation_fields(self, conversation: Conversation) -> Json:
        fields = super().conversation_fields(conversation)
        return fields | {"continue_final_message": True} if conversation.continue_final else fields

    def tool_choice(self, choice: str | Json) -> str | Json:
        """A name would leave only that tool in the prompt."""
        return "required"

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int]:
        return await self.ask_ids(self._prompt_fields(model, conversation), headers)

    def function_as_rendered(self, function: Json) -> Json:
        usual = {key: function.get(key) for key in ("description", "name", "parameters")}
        known = usual | present(strict=function.get("strict"), defer_loading=function.get("defer_loading"))
        return {key: known[key] for key in function if key in known} | known

    async def detokenize(self, model: ModelCard, ids: Sequence[int], headers: Headers) -> str:
        body = {"model": model.id, "tokens": ids, "skip_special_tokens": False}
        return await self.ask_text("/detokenize", body, "text", headers)

    def _prompt_fields(self, model: ModelCard, conversation: Conversation) -> Json:
        fields = self.conversation_fields(conversation) | present(response_format=conversation.response_format)
        return {"model": model.id, **fields}

    def _complete_by_chat(self, prompt: Sequence[int], generation: Generation) -> Stream:
        if generation.is_constrained and self._always_waits and not generation.verbatim:
            return super().complete_ids(prompt, generation)
        # The messages are not rendered. The variables only say whether a grammar waits for reasoning to end.
        variables = thinking_variables(False) if generation.is_constrained else {}
        generation = replace(generation, extra=without(generation.extra, *PREFILL))
        body = self.chat_body(Conversation(_ANY_MESSAGES, template_kwargs=variables), generation) | present(
            input_ids=prompt,
            separate_reasoning=False,
            stop_token_ids=stop_ids_of(generation),
            **self.raw_chat_fields,
        )
        if wanted := generation.sampling.max_tokens:
            body["max_tokens"] = TokenLimit(len(prompt), wanted, self.usable).within(generation.model.context_length)
        return self.send_chat(body, generation, parser_is_on=False)

    def _sampling_defaults(self, model: ModelCard) -> Json | None:
        if self._defaults is None:
            self._defaults = _read_defaults(model.folder)
        return self._defaults

    async def _rendered(self, model: str, headers: Headers, **fields: object) -> list[int] | None:
        try:
            return await self.ask_ids({"model": model, "messages": _ANY_MESSAGES, **fields}, headers)
        except EngineError as error:
            if error.is_outage:
                raise
            return None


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
