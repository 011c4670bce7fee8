"""llama.cpp. We send ids and read only the text, because its stream omits the ids of a split character."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar
from urllib.parse import quote

from engine_adapter.contract import Abilities, Conversation, Generation, Headers, ModelCard, Step, Stream
from engine_adapter.extra_fields import raw_route_fields, without_none
from engine_adapter.json_text import Json, loads
from engine_adapter.servers.generic import GenericAdapter, deferred_stream
from engine_adapter.servers.salvage import with_salvage
from engine_adapter.wire.error_replies import error_from_json
from engine_adapter.wire.readers import EventReader, text_of

_RESPONSE_FIELDS = ("content", "stop", "stop_type", "tokens_evaluated", "tokens_predicted", "timings")
"""The fields that we ask for. Without this list, the last event repeats the whole prompt."""


class LlamaCpp(GenericAdapter):
    """The adapter for llama.cpp. Raw mode uses its native `/completion` route."""

    name = "llama.cpp"
    abilities = Abilities(
        takes_ids=True, renders=True, json_schema=True, grammar=True, continues_chat=True, takes_output_so_far=True
    )
    protected_route = "/props"
    # An idle connection holds one of llama.cpp's few threads, and other requests can wait seconds for it. It also
    # closes a connection after a stream, though it promises to keep it.
    reuses_connections = False
    sampling_names: ClassVar[Mapping[str, str | None]] = {"repetition_penalty": "repeat_penalty"}

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        properties = await self._properties(model, headers)
        slot = properties.get("default_generation_settings") or {}
        meta = (await self.entry(model, headers)).get("meta") or {}
        context_length = self.context_length or meta.get("n_ctx") or slot.get("n_ctx")
        return with_properties(ModelCard(model, context_length, reasoning_key="reasoning_content"), properties)

    async def revision(self, entry: Json, headers: Headers) -> object:
        """The list of models stays the same after a restart with another template or file, but these change."""
        properties = await self._properties(entry["id"], headers)
        return [properties.get(key) for key in ("model_path", "chat_template", "default_generation_settings")]

    async def _properties(self, model: str, headers: Headers) -> Json:
        """In router mode, this request loads the model."""
        return await self.transport.ask(f"/props?model={quote(model, safe='')}", headers)

    def complete_ids(self, prompt: Sequence[int], generation: Generation) -> Stream:
        top = generation.sampling.logprobs
        body = {**raw_route_fields(generation.extra), **self.sampling_fields(generation.sampling)} | without_none(
            model=generation.model.id,
            prompt=prompt,
            stream=True,
            preserved_tokens=sorted(generation.markers),
            json_schema=generation.json_schema,
            grammar=generation.grammar,
            n_probs=None if top is None else max(top, 1),
            response_fields=_RESPONSE_FIELDS,
        )
        reader = _LlamaCppReader(top, generation.reply_info)
        return self.transport.stream("/completion", body, generation.headers, reader)

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        async def was_cut_off(output: str) -> bool:
            limit = generation.sampling.max_tokens
            return limit is not None and len(await self.tokenize(generation.model, output, generation.headers)) >= limit

        async def continue_raw() -> Stream:
            prompt = await self.render(generation.model, conversation, generation.headers)
            return self.complete_ids(prompt, generation)

        if (conversation.continue_final or conversation.output_so_far is not None) and not conversation.has_media:
            return deferred_stream(continue_raw)
        return with_salvage(self.chat_stream(conversation, generation), was_cut_off, bool(conversation.tools))

    def chat_body(self, conversation: Conversation, generation: Generation) -> Json:
        if not conversation.continue_final:
            return super().chat_body(conversation, generation)
        # The chat route would match a schema against the message so far, and its parser would drop the start of a
        # call that the message has begun. `none` switches the parser off, and keeps the tools in the prompt.
        free = replace(generation, json_schema=None, grammar=None)
        return super().chat_body(conversation, free) | {"tool_choice": "none"}

    def conversation_fields(self, conversation: Conversation) -> Json:
        """llama.cpp may not pass `reasoning_effort` or `response_format` to the template, so they go as variables."""
        return super().conversation_fields(replace(conversation, template_kwargs=conversation.variables))

    def tool_choice(self, choice: str | Json) -> str | Json:
        """llama.cpp would read a named tool as `auto`."""
        return "required"

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int]:
        body = {"model": model.id, **self.conversation_fields(conversation)}
        prompt = await self.ask_text("/apply-template", body, "prompt", headers) + (conversation.output_so_far or "")
        # The text lacks its BOS where the tokenizer adds one.
        return await self.ask_ids({"model": model.id, "content": prompt, "add_special": True}, headers)

    async def tokenize(self, model: ModelCard, text: str, headers: Headers) -> list[int]:
        return await self.ask_ids({"model": model.id, "content": text}, headers)

    async def detokenize(self, model: ModelCard, ids: Sequence[int], headers: Headers) -> str:
        return await self.ask_text("/detokenize", {"model": model.id, "tokens": ids}, "content", headers)


def with_properties(card: ModelCard, properties: Json) -> ModelCard:
    """The card, with what llama.cpp's `/props` says about the model's template."""
    return replace(
        card,
        template=properties.get("chat_template") or None,
        special_tokens={key: properties[key] for key in ("bos_token", "eos_token") if properties.get(key)},
        renders_tools=(properties.get("chat_template_caps") or {}).get("supports_tools"),
        enforced_calls="all",
    )


class _LlamaCppReader(EventReader):
    """Reads the events of `/completion`."""

    __slots__ = ()

    def read(self, payload: bytes) -> Step | None:
        event = loads(payload)
        if "error" in event:
            raise error_from_json(event)
        step = Step(text_of(event.get("content")))
        if probabilities := event.get("completion_probabilities"):
            step.logprobs = self.logprobs(probabilities)
        if timings := event.get("timings"):
            self.reply_info.reply["timings"] = timings
        if event.get("stop"):
            self.finish(event.get("stop_type"))
            cached = (timings or {}).get("cache_n")
            self.usage = event.get("tokens_evaluated"), event.get("tokens_predicted"), cached
            self.done = True
        return step if step.text or step.logprobs else None
