"""SGLang. Its API is like vLLM's, with two traps.

Its completions route ignores the model's sampling defaults, and no route shows them. Its streaming tool parser
completes broken JSON. We avoid both by sending a prompt of ids to the chat route, which then keeps the defaults and
does not parse. Where the model's folder gives us the defaults, we use the completions route, because it returns ids.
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
from engine_adapter.extra_fields import PREFILL_FIELDS, client_constraint, without, without_none
from engine_adapter.json_text import Json, loads
from engine_adapter.servers.generic import GenericAdapter, can_bypass_parser, deferred_stream, stop_ids_of, unstreamed
from engine_adapter.servers.model_folder import readable_folder
from engine_adapter.servers.sglang_generate import GenerateReader, GenerateRoute
from engine_adapter.servers.token_limit import TokenLimit
from engine_adapter.servers.vllm import VllmCatalog, base_entry
from engine_adapter.wire.transport import Amend, Transport

_FROM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_DRAFT_MARGIN_TOKENS = 64
"""Speculative decoding reserves room at the end of the context, and a limit that reaches into it is refused."""
_LEAVE_ARGUMENTS_FREE = {
    *("apertus2509", "deepseekv3", "deepseekv31", "flint", "glm47", "hermes", "hunyuan", "inkling", "inkling2"),
    *("interns1", "kimi_k2", "kimi_k3", "llama3", "mistral", "muse", "qwen", "qwen4", "spark25", "trinity", "xing4_0"),
}
"""The tool parsers of SGLang 1.0.1 that enforce a required call's schema only if the tool is strict."""
_ANY_MESSAGES = [{"role": "user", "content": "Hello"}]
_NO_DEFAULTS = "the model's sampling defaults cannot be read (mount its folder, or give --tokenizer)"


class Sglang(GenericAdapter):
    """The adapter for SGLang."""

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
        takes_cache_salt=True,
    )
    raw_fields: ClassVar[Json] = {"skip_special_tokens": False, "return_token_ids": True}
    raw_chat_fields: ClassVar[Json] = {"skip_special_tokens": False}
    keep_stop_field = "no_stop_trim"
    lowest_token_limit = 0

    def __init__(self, transport: Transport, context_length: int | None = None) -> None:
        super().__init__(transport, context_length)
        self._defaults: Json | None = None
        """The chat route's sampling defaults, once known. LoRA adapters share them."""
        self._chat_takes_ids = False
        self._generate: GenerateRoute | None = None
        """The server's `/generate` route, if we can use it for pacing."""
        self._always_waits = False
        """The chat route enforces no grammar until the output closes reasoning, even with thinking turned off."""

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.entry(model, headers)
        info = await self.ask_optional("/model_info", headers)
        # This answer holds the command line, keys included. We read a few settings from it, and keep no text.
        server_info = await self.ask_optional("/server_info", headers)
        self._generate = GenerateRoute.of(model, server_info)
        if server_info.get("sampling_defaults") == "openai":
            self._defaults = {}
        else:
            self._defaults = _read_defaults(await asyncio.to_thread(readable_folder, info.get("model_path")))
        # A version that ignores `input_ids` would answer the wrong prompt, so check that this one reads them.
        self._chat_takes_ids = await self._rendered(model, headers, input_ids=[1, 2]) == [1, 2]
        if info.get("reasoning_parser"):
            switched = [
                await self._rendered(model, headers, chat_template_kwargs=thinking_variables(on))
                for on in (True, False)
            ]
            self._always_waits = switched[0] == switched[1]
        self.abilities = replace(Sglang.abilities, takes_output_so_far=self._chat_takes_ids)
        return ModelCard(
            model,
            self.context_length or entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, info.get("tokenizer_path")),
            model_type=info.get("model_type"),
            reasoning_key="reasoning_content",
            enforced_calls="strict" if info.get("tool_call_parser") in _LEAVE_ARGUMENTS_FREE else "required",
            raw_obstacle=_NO_DEFAULTS if self._defaults is None and not self._chat_takes_ids else None,
        )

    async def revision(self, entry: Json, headers: Headers) -> object:
        """The list shows only the served name, which may outlive the model behind it."""
        info = await self.ask_optional("/model_info", headers)
        return await super().revision(entry, headers), info.get("model_path"), info.get("tokenizer_path")

    def returns_ids(self, model: ModelCard) -> bool:
        """False when prompts must go through the chat route, which streams no ids."""
        return self._sampling_defaults(model) is not None or not self._chat_takes_ids

    def chat_only(self, fields: Mapping[str, Any]) -> list[str]:
        """SGLang returns ids to a client in a shape of its own, so `return_token_ids` is left to its chat route."""
        return super().chat_only(fields) + (["return_token_ids"] if fields.get("return_token_ids") else [])

    def complete_ids(self, prompt: Sequence[int], generation: Generation) -> Stream:
        # Only the chat route gives the bytes of a token that is part of a character.
        wants_bytes = generation.sampling.logprobs is not None and self._chat_takes_ids
        if self.returns_ids(generation.model) and not wants_bytes:
            return super().complete_ids(prompt, generation)
        return self._complete_by_chat(prompt, generation)

    def send_completion(self, body: Json, generation: Generation, amend: Amend, interval: int = 1) -> Stream:
        """Use `/generate` where several tokens may share an event, and otherwise the completions route."""
        route = self._generate
        by_completions = partial(super().send_completion, body, generation, amend)
        if not (route and (native := route.body(body, generation.interval, generation.headers))):
            return by_completions()

        async def paced() -> Stream:
            reader = GenerateReader(route, generation.reply_info)
            has_started = False
            stream = self.transport.stream("/generate", native, generation.headers, reader, None, generation.interval)
            try:
                async with aclosing(stream):
                    async for steps in stream:
                        has_started = True
                        yield steps
                return
            except EngineError as error:
                if has_started or not 400 <= error.status < 500:
                    raise
                if error.status in (403, 404, 405):
                    self._generate = None  # Something in front of the server does not pass this route.
            # `/generate` refused. Ask the completions route, whose errors clients know and we may be able to amend.
            async with aclosing(by_completions()) as stream:
                async for steps in stream:
                    yield steps

        return paced()

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        async def unparsed() -> Stream:
            asked = conversation
            if conversation.output_so_far:
                last = {"role": "assistant", "content": conversation.output_so_far}
                asked = replace(conversation, messages=[*conversation.messages, last], continue_final=True)
            own_fields = generation.extra if generation.needs_chat_route else {}
            prompt = await self.ask_ids(
                {**own_fields, **self._prompt_fields(generation.model, asked)}, generation.headers
            )
            return self._complete_by_chat(prompt, generation)

        # `/tokenize` takes the chat route's own fields, so a request that has some can still bypass the tool parser.
        is_raw = can_bypass_parser(conversation, generation) and (conversation.tools or not generation.needs_chat_route)
        if self._chat_takes_ids and is_raw and not conversation.has_media:
            return deferred_stream(unparsed)
        return super().chat(conversation, generation)

    def completion_body(self, generation: Generation) -> Json:
        return (self._sampling_defaults(generation.model) or {}) | super().completion_body(generation)

    def chat_body(self, conversation: Conversation, generation: Generation) -> Json:
        body = super().chat_body(conversation, generation)
        # The reasoning parser does not see the message so far, and could take its continuation for reasoning.
        # It must stay on for a client's grammar, which starts only where that parser says that reasoning ends.
        if conversation.continue_final and not (generation.needs_chat_route and client_constraint(generation.extra)):
            body["separate_reasoning"] = False
        # In an unstreamed reply, the tool parser leaves a broken call as text instead of completing it.
        return unstreamed(body) if conversation.tools and not generation.streams else body

    def grammar_fields(self, grammar: str) -> Json:
        return {"ebnf": grammar}

    def usable_room(self, room: int) -> int:
        return room - min(_DRAFT_MARGIN_TOKENS, room // 2)

    def conversation_fields(self, conversation: Conversation) -> Json:
        fields = super().conversation_fields(conversation)
        return fields | {"continue_final_message": True} if conversation.continue_final else fields

    def tool_choice(self, choice: str | Json) -> str | Json:
        """A named tool would be the only one left in the prompt."""
        return "required"

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int]:
        return await self.ask_ids(self._prompt_fields(model, conversation), headers)

    def function_as_rendered(self, function: Json) -> Json:
        usual = {key: function.get(key) for key in ("description", "name", "parameters")}
        known = usual | without_none(strict=function.get("strict"), defer_loading=function.get("defer_loading"))
        return {key: known[key] for key in function if key in known} | known

    async def detokenize(self, model: ModelCard, ids: Sequence[int], headers: Headers) -> str:
        body = {"model": model.id, "tokens": ids, "skip_special_tokens": False}
        return await self.ask_text("/detokenize", body, "text", headers)

    def _prompt_fields(self, model: ModelCard, conversation: Conversation) -> Json:
        fields = self.conversation_fields(conversation) | without_none(response_format=conversation.response_format)
        return {"model": model.id, **fields}

    def _complete_by_chat(self, prompt: Sequence[int], generation: Generation) -> Stream:
        """Continue a prompt of ids on the chat route."""
        if generation.is_constrained and self._always_waits and not generation.needs_chat_route:
            return super().complete_ids(prompt, generation)
        # The messages are not rendered. The variables only say whether a grammar waits for reasoning to end.
        variables = thinking_variables(False) if generation.is_constrained else {}
        generation = replace(generation, extra=without(generation.extra, *PREFILL_FIELDS))
        body = self.chat_body(Conversation(_ANY_MESSAGES, template_kwargs=variables), generation) | without_none(
            input_ids=prompt,
            separate_reasoning=False,
            stop_token_ids=stop_ids_of(generation),
            **self.raw_chat_fields,
        )
        if wanted := generation.sampling.max_tokens:
            body["max_tokens"] = TokenLimit(len(prompt), wanted, self.usable_room).within(
                generation.model.context_length
            )
        return self.send_chat(body, generation, parser_is_on=False)

    def _sampling_defaults(self, model: ModelCard) -> Json | None:
        if self._defaults is None:
            self._defaults = _read_defaults(model.folder)
        return self._defaults

    async def _rendered(self, model: str, headers: Headers, **fields: object) -> list[int] | None:
        """The ids that `/tokenize` gives for a sample chat with these fields, or None if it refuses them."""
        try:
            return await self.ask_ids({"model": model, "messages": _ANY_MESSAGES, **fields}, headers)
        except EngineError as error:
            if error.is_outage:
                raise
            return None


class SglangCatalog(VllmCatalog):
    """SGLang lists its models as vLLM does, and also takes names that are not in the list."""

    async def look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """`base:adapter` chooses a LoRA adapter, and any other name means the base model."""
        return base_entry(entries) if len(entries) > 1 else None


def _read_defaults(folder: str | None) -> Json | None:
    """The sampling defaults in the model's `generation_config.json`, or None if they cannot be known."""
    if folder is None:
        return None
    try:
        config = loads(Path(folder, "generation_config.json").read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError):
        return None
    return without_none(**{name: config.get(name) for name in _FROM_GENERATION_CONFIG})
