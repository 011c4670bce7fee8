"""The adapter for any OpenAI-compatible server, which is also the base of every other adapter.

Its chat requests carry only OpenAI's fields and the client's, since some servers reject any other. Its completions
requests are in vLLM's shape. Nothing shows whether an unknown server takes those, so the operator must say so with
--tokenizer.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from engine_adapter.contract import (
    Abilities,
    Conversation,
    EngineAdapter,
    Generation,
    Headers,
    ModelCard,
    Sampling,
    Stream,
)
from engine_adapter.errors import (
    CONTEXT_LENGTH_EXCEEDED,
    UPSTREAM_ERROR,
    EngineError,
    unsupported_field,
    upstream_error,
)
from engine_adapter.extra_fields import HANDOVER_FIELDS, HINT_FIELDS, raw_route_fields, without, without_none
from engine_adapter.json_text import Json, dumps_for_server
from engine_adapter.salt import salted
from engine_adapter.servers.model_folder import readable_folder
from engine_adapter.servers.salvage import with_salvage
from engine_adapter.servers.token_limit import TokenLimit
from engine_adapter.wire.readers import ChatReader, CompletionReader
from engine_adapter.wire.transport import Amend, Transport, parse_object

_MAX_LIMIT_TOKENS = 2**31 - 1
"""A larger `max_tokens` overflows in llama.cpp."""
_LOAD_REPORT_HEADER = "endpoint-load-metrics-format"
"""With this header a router asks for the server's load. The server reports it only on an unstreamed reply."""


class GenericAdapter(EngineAdapter):
    """The adapter for a server of an unknown kind. A subclass overrides only what its server does differently.

    Raw mode runs `complete`, `complete_ids`, `completion_body` and `send_completion`. Chat mode runs `chat`,
    `chat_stream`, `chat_body` and `send_chat`. Both bodies start from `common_body`.
    """

    name = "an OpenAI-compatible server"
    abilities = Abilities(takes_ids=True, returns_ids=True)

    prefix = "/v1"
    """Where the server has its OpenAI routes. `Upstream` sets it."""
    protected_route = "/v1/models"
    """A cheap route that needs the server's key, if the server has one. It is used to check a caller's key."""
    reuses_connections = True
    """Whether a connection may be kept open for another request."""
    sampling_names: ClassVar[Mapping[str, str | None]] = {}
    """The server's names for the fields of `Sampling`, where they differ. None marks a field that it lacks."""
    raw_fields: ClassVar[Json] = {
        "add_special_tokens": False,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "return_token_ids": True,
    }
    """The fields that make the completions route add nothing to the prompt and drop nothing from the output."""
    raw_chat_fields: ClassVar[Json] = {}
    """The fields that keep markers in the chat route's text. They are sent only if there are markers to read."""
    keep_stop_field = "include_stop_str_in_output"
    """The field that makes the server leave a matched stop string in the text."""
    lowest_token_limit = -1
    """The smallest `max_tokens` that the chat route takes. To a server that takes -1, it means no limit."""

    def __init__(self, transport: Transport, context_length: int | None = None) -> None:
        self.transport = transport
        self.context_length = context_length
        """The operator's --context-length, which overrides the server's figure."""

    async def models(self, headers: Headers) -> list[Json]:
        return await list_models(self.transport, self.prefix, headers)

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.entry(model, headers)
        return ModelCard(
            model,
            self.context_length or entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, entry.get("root") or model),
            # `transformers serve` uses the older key. We know it by the `status` in its entries, as it names no owner.
            reasoning_key="reasoning_content" if "status" in entry else "reasoning",
            raw_obstacle="the server is not known to return raw tokens (if it does, give --tokenizer)",
        )

    async def revision(self, entry: Json, headers: Headers) -> object:
        """A value that is cheap to get and changes whenever the model's card would. It decides when to `describe`."""
        return [entry.get(key) for key in ("root", "parent", "max_model_len")]

    async def entry(self, model: str, headers: Headers) -> Json:
        """The model's entry in a fresh list of models, or an empty one."""
        return next((entry for entry in await self.models(headers) if entry["id"] == model), {})

    def chat_only(self, fields: Mapping[str, Any]) -> list[str]:
        if fields.get("max_tokens", 1) < self.lowest_token_limit:
            message = f"`max_tokens` must be at least {self.lowest_token_limit} for {self.name}."
            raise EngineError(400, message, code="invalid_value", param="max_tokens")
        return super().chat_only(fields)

    def complete(self, prompt: Sequence[int] | str, generation: Generation) -> Stream:
        if not isinstance(prompt, str):
            return self.complete_ids(prompt, generation)

        async def start() -> Stream:
            # Some servers put a second BOS before a prompt of text, but none does before ids.
            return self.complete_ids(await self.tokenize(generation.model, prompt, generation.headers), generation)

        return deferred_stream(start)

    def complete_ids(self, prompt: Sequence[int], generation: Generation) -> Stream:
        limit = TokenLimit(len(prompt), generation.sampling.max_tokens, self.usable_room)
        body = self.completion_body(generation)
        body |= {"prompt": prompt, "max_tokens": limit.within(generation.model.context_length)}
        return self.send_completion(body, generation, limit.amend)

    def send_completion(self, body: Json, generation: Generation, amend: Amend, interval: int = 1) -> Stream:
        reader = CompletionReader(generation.sampling.logprobs, generation.reply_info)
        return self.transport.stream("/v1/completions", body, generation.headers, reader, amend, interval)

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        return with_salvage(self.chat_stream(conversation, generation), offers_tools=bool(conversation.tools))

    def chat_stream(self, conversation: Conversation, generation: Generation) -> Stream:
        return self.send_chat(self.chat_body(conversation, generation), generation)

    def send_chat(self, body: Json, generation: Generation, parser_is_on: bool = True) -> Stream:
        reader = self._chat_reader(body, generation, parser_is_on)
        path = f"{self.prefix}/chat/completions"
        return self.transport.stream(path, body, generation.headers, reader, self.amend_chat)

    async def chat_together(self, conversation: Conversation, generations: Sequence[Generation]) -> list[Stream]:
        first, path = generations[0], f"{self.prefix}/chat/completions"
        body = unstreamed(self.chat_body(conversation, first)) | {"n": len(generations)}
        reply = parse_object(path, await self.transport.fetch(path, first.headers, body))

        async def stream(index: int, generation: Generation) -> Stream:
            # The server counts all the choices' tokens together, so they are shared out evenly.
            usage = reply.get("usage") or {}
            share, left_over = divmod(usage.get("completion_tokens") or 0, len(generations))
            usage = usage | {"completion_tokens": share + 1 if index < left_over else share}
            one_choice = reply | {"choices": (reply.get("choices") or [])[index : index + 1], "usage": usage}
            reader = self._chat_reader(body, generation, parser_is_on=True)
            yield self.transport.read_whole(dumps_for_server(one_choice), reader)

        return [stream(index, generation) for index, generation in enumerate(generations)]

    def _chat_reader(self, body: Json, generation: Generation, parser_is_on: bool) -> ChatReader:
        top = None if generation.needs_chat_route else generation.sampling.logprobs
        trimmed = () if body.get(self.keep_stop_field) else body.get("stop", ())
        return ChatReader(top, generation.reply_info, parser_is_on, trimmed)

    def amend_chat(self, body: Json, error: EngineError) -> Json | None:
        """A changed body to send after the server refused this one. It gives up only what is not essential."""
        if error.code == CONTEXT_LENGTH_EXCEEDED:
            return without(body, "max_tokens")  # With no limit, the server generates until the context is full.
        if error.status not in (400, 422):
            return None
        if isinstance(body.get("tool_choice"), dict) and "tool_choice" in error.message:
            return body | {"tool_choice": "required"}
        optional = ["stream_options", *HINT_FIELDS]
        if "tool_choice" in body:  # We send one only where the proxy will check the result anyway.
            optional += ["tool_choice", "chat_template_kwargs"]
        return without(body, *(name for name in optional if name in error.message))

    def completion_body(self, generation: Generation) -> Json:
        body = self.common_body(generation, raw_route_fields(generation.extra)) | without_none(
            logprobs=generation.sampling.logprobs,
            stop_token_ids=stop_ids_of(generation),
            **self.raw_fields,
        )
        if generation.stop and self.abilities.stop_key:
            body |= {"stop": generation.stop, self.keep_stop_field: True}
        return body

    def chat_body(self, conversation: Conversation, generation: Generation) -> Json:
        body = self.common_body(generation, generation.extra) | self.conversation_fields(conversation)
        if generation.stop and generation.stop_is_final and self.abilities.stop_key:
            body["stop"] = generation.stop
        if generation.markers:
            body |= self.raw_chat_fields
        if conversation.tools and (choice := conversation.tool_choice) != "auto":
            body["tool_choice"] = choice if choice == "none" else self.tool_choice(choice)
        if (top := generation.sampling.logprobs) is not None:
            body |= without_none(logprobs=True, top_logprobs=top or None)
        # Some servers stream no logprobs, and a chat-only field is often answered only in an unstreamed reply.
        is_better_unstreamed = top is not None or generation.needs_chat_route
        return unstreamed(body) if is_better_unstreamed and not generation.streams else body

    def common_body(self, generation: Generation, extra: Mapping[str, Any]) -> Json:
        """The fields that the completions route and the chat route share."""
        body = {**extra, **self.sampling_fields(generation.sampling), "model": generation.model.id}
        if self.abilities.takes_cache_salt:
            body = salted(body, generation.headers)
        if generation.json_schema is not None:
            schema = {"name": "output", "schema": generation.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if generation.grammar is not None:
            body |= self.grammar_fields(generation.grammar)
        is_answered_only_unstreamed = _LOAD_REPORT_HEADER in generation.headers or HANDOVER_FIELDS.intersection(extra)
        if is_answered_only_unstreamed and not generation.streams:
            return body
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def grammar_fields(self, grammar: str) -> Json:
        """The fields that carry a GBNF grammar, for a server that has `Abilities.grammar`."""
        raise unsupported_field("grammar", self.name)

    def conversation_fields(self, conversation: Conversation) -> Json:
        """The fields that carry a conversation, to the chat route or to a route that only renders it."""
        return without_none(
            messages=conversation.messages,
            tools=conversation.tools or None,
            chat_template_kwargs=conversation.template_kwargs or None,
            reasoning_effort=conversation.reasoning_effort,
        )

    def tool_choice(self, choice: str | Json) -> str | Json:
        """The nearest `tool_choice` that the server takes and that keeps every tool in the prompt."""
        return choice

    def sampling_fields(self, sampling: Sampling) -> Json:
        """The sampling settings under the server's names, except `logprobs`, which each route spells differently."""
        fields = without_none(**vars(sampling))
        if sampling.max_tokens is not None:
            fields["max_tokens"] = min(sampling.max_tokens, _MAX_LIMIT_TOKENS)
        if bias := fields.pop("logit_bias", None):
            fields["logit_bias"] = {str(id): amount for id, amount in bias.items()}
        for field in fields:
            if self.sampling_names.get(field, field) is None:
                raise unsupported_field(field, self.name)
        return {self.sampling_names.get(field) or field: value for field, value in without(fields, "logprobs").items()}

    def usable_room(self, room: int) -> int:
        """How many tokens a request may ask for, when its prompt leaves `room` tokens of the context free."""
        return room

    async def tokenize(self, model: ModelCard, text: str, headers: Headers) -> list[int]:
        return await self.ask_ids({"model": model.id, "prompt": text, "add_special_tokens": False}, headers)

    async def detokenize(self, model: ModelCard, ids: Sequence[int], headers: Headers) -> str:
        return await self.ask_text("/detokenize", {"model": model.id, "tokens": ids}, "prompt", headers)

    async def ask_ids(self, body: Json, headers: Headers, path: str = "/tokenize") -> list[int]:
        ids = (await self.transport.ask(path, headers, body)).get("tokens")
        if not isinstance(ids, list):
            raise EngineError(501, f"The upstream's answer to {path} holds no tokens.")
        return ids

    async def ask_text(self, path: str, body: Json, key: str, headers: Headers) -> str:
        text = (await self.transport.ask(path, headers, body)).get(key)
        if not isinstance(text, str):
            raise EngineError(501, f"The upstream's answer to {path} holds no `{key}`.")
        return text

    async def ask_optional(self, path: str, headers: Headers) -> Json:
        """GET a route that only some versions or settings have. The answer is empty if this server lacks it."""
        try:
            return await self.transport.ask(path, headers)
        except EngineError as error:
            if error.status in (400, 403, 404, 405, 501) or error.code == UPSTREAM_ERROR:
                return {}
            raise


async def list_models(transport: Transport, prefix: str, headers: Headers) -> list[Json]:
    path = f"{prefix}/models"
    listing = parse_object(path, await transport.fetch(path, headers, seconds=transport.timeouts.connect))
    entries = listing.get("data") or []
    if not isinstance(entries, list) or not all(isinstance(e, dict) and isinstance(e.get("id"), str) for e in entries):
        raise upstream_error(f"The upstream's answer to {path} is not a list of models.")
    return entries


async def deferred_stream(start: Callable[[], Awaitable[Stream]]) -> Stream:
    """A stream that can begin only after some other request to the server, which `start` makes."""
    async with aclosing(await start()) as stream:
        async for steps in stream:
            yield steps


def can_bypass_parser(conversation: Conversation, generation: Generation) -> bool:
    """Whether the chat route's output will be in the model's own format, so that we can parse it ourselves.

    It may not be when the server enforces a `tool_choice` or a schema on the whole turn, in a syntax of the server's
    choosing.
    """
    goes_on = conversation.continue_final or conversation.output_so_far is not None
    is_free = conversation.tool_choice in ("auto", "none") and (goes_on or not generation.is_constrained)
    return bool(generation.markers) and is_free


def stop_ids_of(generation: Generation) -> list[int] | None:
    """Our stop ids and the client's. Ours are left out under `ignore_eos`, since vLLM would still obey them."""
    ends = () if generation.extra.get("ignore_eos") else generation.stop_ids
    return sorted({*ends, *generation.extra.get("stop_token_ids", ())}) or None


def unstreamed(body: Json) -> Json:
    return without(body, "stream", "stream_options")
