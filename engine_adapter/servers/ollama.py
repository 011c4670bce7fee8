"""Ollama, through its native routes: only they can set the context, and refuse a long prompt instead of cutting it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from engine_adapter.catalog import Catalog
from engine_adapter.contract import Abilities, Conversation, Generation, Headers, ModelCard, Stream, thinking_variables
from engine_adapter.errors import EngineError
from engine_adapter.fields import present
from engine_adapter.json_text import Json
from engine_adapter.model_list import listed_entry
from engine_adapter.salvage import salvaging
from engine_adapter.servers.generic import Generic, after
from engine_adapter.servers.ollama_wire import OllamaReader, native_messages, think_field
from engine_adapter.wire import faults
from engine_adapter.wire.transport import Transport

_CONTROL_TOKEN = 3
"""A token type of GGUF."""
_RUNS_LLAMA_SERVER = (0, 30)
"""From this version, raw output lacks control tokens, and a change of `shift` reloads the model."""


@dataclass(frozen=True, slots=True)
class _Vocabulary:
    added_bos: str
    control: frozenset[str]
    """The control tokens, but for those that end a turn."""


class Ollama(Generic):
    name = "Ollama"
    abilities = Abilities(renders=True, json_schema=True, continues_chat=True, appends=True)
    sampling_names: ClassVar[Mapping[str, str | None]] = {
        "max_tokens": "num_predict",
        "repetition_penalty": "repeat_penalty",
        "logit_bias": None,
    }

    def __init__(self, transport: Transport, context_length: int | None = None) -> None:
        super().__init__(transport, context_length)
        self._thinks: dict[str, bool] = {}
        self._vocabularies: dict[str, _Vocabulary] = {}
        self._runs_llama_server = False

    async def describe(self, model: str, headers: Headers) -> ModelCard:
        shown = await self.transport.ask("/api/show", headers, {"model": model})
        version = str((await self.ask_optional("/api/version", headers)).get("version"))
        self._runs_llama_server = tuple(map(int, re.findall(r"\d+", version))) >= _RUNS_LLAMA_SERVER
        capabilities, template = shown.get("capabilities"), shown.get("template") or ""
        own_context = re.search(r"^num_ctx\s+(\d+)", shown.get("parameters") or "", re.MULTILINE)
        self._thinks[model] = "thinking" in (capabilities or ())
        self._vocabularies.pop(model, None)
        return ModelCard(
            model,
            self.context_length or (int(own_context[1]) if own_context else None),
            template=template if "{%" in template else None,  # Most are in Go's syntax.
            model_type=(shown.get("model_info") or {}).get("general.architecture"),
            renders_tools=None if capabilities is None else "tools" in capabilities,
            raw_obstacle="Ollama's raw route takes only text, and since 0.30 drops control tokens",
        )

    async def revision(self, entry: Json, headers: Headers) -> object:
        return entry.get("created")

    def chat(self, conversation: Conversation, generation: Generation) -> Stream:
        if conversation.continue_final or conversation.begun is not None:
            return after(lambda: self._continue(conversation, generation))
        stream = self._stream("/api/chat", self._chat_body(conversation, generation), generation)
        return salvaging(stream, offers_tools=bool(conversation.tools))

    async def _continue(self, conversation: Conversation, generation: Generation) -> Stream:
        """Whether the chat route leaves a last message open is up to the template, so the prompt is built here."""
        if conversation.tools and generation.json_schema is None and await self._lost_markers(generation):
            # A call that has lost its markers may read as another call. The chat route keeps them for its parser.
            unthinking = {**conversation.template_kwargs, **thinking_variables(False)}
            again = replace(conversation, continue_final=False, begun=None, reasoning_effort=None)
            return self.chat(replace(again, template_kwargs=unthinking), generation)
        if conversation.continue_final:
            *history, last = conversation.messages
            conversation = replace(conversation, messages=history, begun=last["content"])
        prompt = await self.render(generation.model, conversation, generation.headers)
        images = [image for message in native_messages(conversation.messages) for image in message.get("images", ())]
        body = self._body(generation) | present(prompt=f"{prompt}{conversation.begun}", raw=True, images=images or None)
        return self._stream("/api/generate", body, generation)

    def complete(self, prompt: Sequence[int] | str, generation: Generation) -> Stream:
        if not isinstance(prompt, str):
            raise faults.unsupported("prompt ids", self.name)

        async def start() -> Stream:
            if lost := await self._lost_markers(generation):
                raise EngineError(400, f"This Ollama drops {min(lost)} from raw output. Use --mode chat.")
            vocabulary = await self._vocabulary(generation)
            body: Json = self._body(generation) | {"prompt": prompt.removeprefix(vocabulary.added_bos), "raw": True}
            body["options"].setdefault("stop", [])  # The model's own list usually names its markers.
            return self._stream("/api/generate", body, generation)

        return after(start)

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int] | str:
        if model.renders_tools is False:
            conversation = replace(conversation, tools=())
        body = self._chat_body(conversation, Generation(model))
        body |= {"stream": False, "_debug_render_only": True}
        body["options"]["num_predict"] = 1  # A version that lacks the field would generate instead.
        answer = await self.transport.ask("/api/chat", headers, body)
        prompt = (answer.get("_debug_info") or {}).get("rendered_template")
        if not isinstance(prompt, str):
            raise EngineError(501, "This version of Ollama does not show its prompts.")
        return prompt

    def _stream(self, path: str, body: Json, generation: Generation) -> Stream:
        reader = OllamaReader(generation.sampling.logprobs, generation.reply_info)
        return self.transport.stream(path, body, generation.headers, reader)

    def _body(self, generation: Generation) -> Json:
        own_options, top = generation.extra.get("options"), generation.sampling.logprobs
        options = own_options if isinstance(own_options, dict) else {}
        return {**generation.extra} | present(
            model=generation.model.id,
            stream=True,
            truncate=False,
            shift=None if self._runs_llama_server else False,
            options=options | self.sampling_fields(generation.sampling) | present(num_ctx=self.context_length),
            format=generation.json_schema or ("json" if generation.json_schema is not None else None),
            logprobs=top is not None or None,
            top_logprobs=top or None,
        )

    def _chat_body(self, conversation: Conversation, generation: Generation) -> Json:
        think = think_field(conversation)
        return self._body(generation) | present(
            messages=native_messages(conversation.messages),
            tools=conversation.tools or None,
            think=think if self._thinks.get(generation.model.id) else None,
        )

    async def _lost_markers(self, generation: Generation) -> frozenset[str]:
        """Those that the raw route will not show."""
        if not self._runs_llama_server:
            return frozenset()
        return (await self._vocabulary(generation)).control.intersection(generation.markers)

    async def _vocabulary(self, generation: Generation) -> _Vocabulary:
        """Megabytes, so it is read only for the raw route, and once."""
        model, headers = generation.model.id, generation.headers
        if model not in self._vocabularies:
            shown = await self.transport.ask("/api/show", headers, {"model": model, "verbose": True})
            self._vocabularies[model] = _read_vocabulary(shown.get("model_info") or {})
        return self._vocabularies[model]


class OllamaCatalog(Catalog):
    async def look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """It takes a name in any case and with its registry, and does not list the models that it runs elsewhere."""
        try:
            await self.engine.transport.fetch("/api/show", headers, {"model": name})
        except EngineError as error:
            if error.is_outage:
                raise
            return None
        return listed_entry(name.lower(), entries) or {"id": name.lower()}


def _read_vocabulary(model_info: Json) -> _Vocabulary:
    facts = {key.removeprefix("tokenizer.ggml."): value for key, value in model_info.items()}
    tokens, kinds = facts.get("tokens") or [], facts.get("token_type") or []
    adds_bos = tokens and "bos_token_id" in facts and facts.get("add_bos_token", True)
    ends = {facts.get("eos_token_id"), *(facts.get("eos_token_ids") or ())}
    control = frozenset(tokens[id] for id, kind in enumerate(kinds) if kind == _CONTROL_TOKEN and id not in ends)
    return _Vocabulary(tokens[facts["bos_token_id"]] if adds_bos else "", control)
