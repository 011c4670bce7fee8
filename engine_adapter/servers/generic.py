"""Any OpenAI-compatible server, and the base of every adapter: a subclass holds only what differs.

Chat requests carry OpenAI's fields alone, since some servers reject any other. Completions are in vLLM's dialect,
which only the operator can vouch for.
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
from engine_adapter.errors import CONTEXT_LENGTH_EXCEEDED, UPSTREAM_ERROR, EngineError
from engine_adapter.fields import HANDOVERS, HINTS, for_a_raw_route, present, without
from engine_adapter.folders import readable_folder
from engine_adapter.json_text import Json, dumps_for_server
from engine_adapter.salt import salted
from engine_adapter.salvage import salvaging
from engine_adapter.token_limit import TokenLimit
from engine_adapter.wire import faults
from engine_adapter.wire.readers import ChatReader, CompletionReader
from engine_adapter.wire.transport import Amend, Transport, parse_object

_LARGEST_LIMIT = 2**31 - 1
"""Past this, a limit wraps around in llama.cpp."""
_LOAD_REPORT_HEADER = "endpoint-load-metrics-format"
"""A router's request for the server's load. The answer is a header of unstreamed replies alone."""


class Generic(EngineAdapter):
    name = "an OpenAI-compatible server"
    abilities = Abilities(takes_ids=True, returns_ids=True)

    prefix = "/v1"
    locked_route = "/v1/models"
    """A cheap route that needs the server's key, if it has one."""
    sampling_names: ClassVar[Mapping[str, str | None]] = {}
    """The server's names for fields of `Sampling`, where they differ. None marks one that it lacks."""
    raw_fields: ClassVar[Json] = {
        "add_special_tokens": False,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "return_token_ids": True,
    }
    """What makes completions raw."""
    raw_chat_fields: ClassVar[Json] = {}
    """What keeps markers in the text of the chat route. With no markers to read, the server's own parsing stays on."""
    keep_stop_field = "include_stop_str_in_output"
    lowest_limit = -1
    """The least `max_tokens` that its chat route takes. Where -1 is taken, it means no limit."""

    def __init__(self, transport: Transport, context_length: int | None = None) -> None:
        self.transport = transport
        self.context_length = context_length
        """The operator's figure, which overrides the server's."""

    async def models(self, headers: Headers) -> list[Json]:
        return await list_models(self.transport, self.prefix, headers)

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        entry = await self.entry(model, headers)
        return ModelCard(
            model,
            self.context_length or entry.get("max_model_len"),
            folder=await asyncio.to_thread(readable_folder, entry.get("root") or model),
            # `transformers serve` names no owner, and is the one that says which models are loaded.
            reasoning_key="reasoning_content" if "status" in entry else "reasoning",
            raw_obstacle="the server is not known to return raw tokens (if it does, give --tokenizer)",
        )

    async def revision(self, entry: Json, headers: Headers) -> object:
        """Something cheap to learn that changes whenever the model's card would."""
        return [entry.get(key) for key in ("root", "parent", "max_model_len")]

    async def entry(self, model: str, headers: Headers) -> Json:
        return next((entry for entry in await self.models(headers) if entry["id"] == model), {})

    def chat_only(self, fields: Mapping[str, Any]) -> list[str]:
        if fields.get("max_tokens", 1) < self.lowest_limit:
            message = f"`max_tokens` must be at least {self.lowest_limit} for {self.name}."
            raise EngineError(400, message, code="invalid_value", param="max_tokens")
        return super().chat_only(fields)

    def complete(self, prompt: Sequence[int] | str, generation: Generation) -> Stream:
        if not isinstance(prompt, str):
            return self.complete_ids(prompt, generation)

        async def start() -> Stream:
            # Some servers put a second BOS before text. None does before ids.
            return self.complete_ids(await self.tokenize(generation.model, prompt, generation.headers), generation)

        return after(start)

    def complete_ids(self, prompt: Sequence[int], generation: Generation) -> Stream:
        limit = TokenLimit(len(prompt), generation.sampling.max_tokens, self.usable)
        body = self.completion_body(generation)
        body |= {"prompt": prompt, "max_tokens": limit.within(generation.model.context_length)}
        return self.send_completion(body, generation, limit.amend)

    def send_completion(self, body: Json, generation: Generation, amend: Amend, interval: int = 1) -> Stream:
        reader = CompletionReader(generation.sampling.logprobs, generation.reply_info)
        return self.transport.stream("/v1/completions", body, generation.headers, reader, amend, interval)

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        return salvaging(self.chat_stream(conversation, generation), offers_tools=bool(conversation.tools))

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
            # The server counts all the choices' tokens together.
            usage = reply.get("usage") or {}
            share, left_over = divmod(usage.get("completion_tokens") or 0, len(generations))
            usage = usage | {"completion_tokens": share + (index < left_over)}
            own = reply | {"choices": (reply.get("choices") or [])[index : index + 1], "usage": usage}
            yield self.transport.read_whole(
                dumps_for_server(own), self._chat_reader(body, generation, parser_is_on=True)
            )

        return [stream(*each) for each in enumerate(generations)]

    def _chat_reader(self, body: Json, generation: Generation, parser_is_on: bool) -> ChatReader:
        top = None if generation.verbatim else generation.sampling.logprobs
        trimmed = () if body.get(self.keep_stop_field) else body.get("stop", ())
        return ChatReader(top, generation.reply_info, parser_is_on, trimmed)

    def amend_chat(self, body: Json, error: EngineError) -> Json | None:
        """Gives up, when the server objects to it, only what the caller can do without."""
        if error.code == CONTEXT_LENGTH_EXCEEDED:
            return without(body, "max_tokens")  # The context, which is smaller, then ends the turn.
        if error.status not in (400, 422):
            return None
        if isinstance(body.get("tool_choice"), dict) and "tool_choice" in error.message:
            return body | {"tool_choice": "required"}
        # A tool choice marks a second attempt, whose result the caller checks anyway.
        hints = ("tool_choice", "chat_template_kwargs") if "tool_choice" in body else ()
        return without(body, *(name for name in ("stream_options", *hints, *HINTS) if name in error.message))

    def completion_body(self, generation: Generation) -> Json:
        body = self.common_body(generation, for_a_raw_route(generation.extra)) | present(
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
            body |= present(logprobs=True, top_logprobs=top or None)
        # Some servers stream no logprobs, and what a verbatim field returns is often in an unstreamed reply alone.
        return unstreamed(body) if not generation.streams and (top is not None or generation.verbatim) else body

    def common_body(self, generation: Generation, extra: Mapping[str, Any]) -> Json:
        body = {**extra, **self.sampling_fields(generation.sampling), "model": generation.model.id}
        if self.abilities.salts:
            body = salted(body, generation.headers)
        if generation.json_schema is not None:
            schema = {"name": "output", "schema": generation.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if generation.grammar is not None:
            body |= self.grammar_fields(generation.grammar)
        if not generation.streams and (_LOAD_REPORT_HEADER in generation.headers or HANDOVERS.intersection(extra)):
            return body
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def grammar_fields(self, grammar: str) -> Json:
        raise faults.unsupported("grammar", self.name)

    def conversation_fields(self, conversation: Conversation) -> Json:
        return present(
            messages=conversation.messages,
            tools=conversation.tools or None,
            chat_template_kwargs=conversation.template_kwargs or None,
            reasoning_effort=conversation.reasoning_effort,
        )

    def tool_choice(self, choice: str | Json) -> str | Json:
        """The nearest choice that the server takes and that keeps every tool in the prompt."""
        return choice

    def sampling_fields(self, sampling: Sampling) -> Json:
        """All but `logprobs`, which each route spells in its own way."""
        fields = present(**vars(sampling))
        if sampling.max_tokens is not None:
            fields["max_tokens"] = min(sampling.max_tokens, _LARGEST_LIMIT)
        if bias := fields.pop("logit_bias", None):
            fields["logit_bias"] = {str(id): amount for id, amount in bias.items()}
        for field in fields:
            if self.sampling_names.get(field, field) is None:
                raise faults.unsupported(field, self.name)
        return {self.sampling_names.get(field) or field: value for field, value in without(fields, "logprobs").items()}

    def usable(self, room: int) -> int:
        """How much of the context's free room a request may ask for."""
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
        """For a route that only some versions or settings have."""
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
        raise faults.broken(f"The upstream's answer to {path} is not a list of models.")
    return entries


async def after(start: Callable[[], Awaitable[Stream]]) -> Stream:
    """For a stream that needs an answer from the server before it can begin."""
    async with aclosing(await start()) as stream:
        async for steps in stream:
            yield steps


def writes_its_own_syntax(conversation: Conversation, generation: Generation) -> bool:
    """Whether we can read a chat route's output with the server's parser out of the way.

    Where the server applies a choice or a schema to a whole turn, only it knows what the output will look like.
    """
    goes_on = conversation.continue_final or conversation.begun is not None
    is_free = conversation.tool_choice in ("auto", "none") and (goes_on or not generation.is_constrained)
    return bool(generation.markers) and is_free


def stop_ids_of(generation: Generation) -> list[int] | None:
    """Ours are the model's ends of turn, which vLLM would obey even under `ignore_eos`."""
    ends = () if generation.extra.get("ignore_eos") else generation.stop_ids
    return sorted({*ends, *generation.extra.get("stop_token_ids", ())}) or None


def unstreamed(body: Json) -> Json:
    return without(body, "stream", "stream_options")
