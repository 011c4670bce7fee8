"""Ollama, through its native routes. Only they can set the context, and refuse a long prompt instead of cutting it.

Messages and events are translated between OpenAI's shapes and Ollama's. What Ollama has no place for is refused by
name.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from engine_adapter.contract import (
    Abilities,
    CallPiece,
    Conversation,
    End,
    Generation,
    Headers,
    ModelCard,
    ReplyInfo,
    Step,
    Stream,
    thinking_variables,
)
from engine_adapter.errors import EngineError, unsupported_field, upstream_error
from engine_adapter.extra_fields import without_none
from engine_adapter.json_text import Json, as_utf8, loads, loads_exactly
from engine_adapter.model_list import listed_entry
from engine_adapter.servers.catalog import Catalog
from engine_adapter.servers.generic import GenericAdapter, deferred_stream
from engine_adapter.servers.salvage import with_salvage
from engine_adapter.wire.error_replies import error_from_json
from engine_adapter.wire.readers import EventReader, call_pieces, text_of
from engine_adapter.wire.transport import Transport

_CONTROL_TOKEN = 3
"""GGUF's number for this type of token."""
_RUNS_LLAMA_SERVER = (0, 30)
"""From this version on, raw output lacks control tokens, and a change of the `shift` field reloads the model."""
_THINKING_SWITCHES = tuple(thinking_variables(True))
_LEVELS: dict[str, bool | str] = {"none": False, "minimal": "low", "low": "low", "medium": "medium"}
"""Ollama's `think` for each effort. Any other effort is `high`."""


@dataclass(frozen=True, slots=True)
class _GgufTokens:
    """The little that we keep of a model's vocabulary."""

    added_bos: str
    """The BOS token that Ollama puts before a raw prompt, or nothing."""
    control: frozenset[str]
    """The control tokens, except those that end a turn."""


class Ollama(GenericAdapter):
    """The adapter for Ollama."""

    name = "Ollama"
    abilities = Abilities(renders=True, json_schema=True, continues_chat=True, takes_output_so_far=True)
    sampling_names: ClassVar[Mapping[str, str | None]] = {
        "max_tokens": "num_predict",
        "repetition_penalty": "repeat_penalty",
        "logit_bias": None,
    }

    def __init__(self, transport: Transport, context_length: int | None = None) -> None:
        super().__init__(transport, context_length)
        self._thinks: dict[str, bool] = {}
        self._vocabularies: dict[str, _GgufTokens] = {}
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
        if conversation.continue_final or conversation.output_so_far is not None:
            return deferred_stream(lambda: self._continue(conversation, generation))
        stream = self._stream("/api/chat", self._chat_body(conversation, generation), generation)
        return with_salvage(stream, offers_tools=bool(conversation.tools))

    async def _continue(self, conversation: Conversation, generation: Generation) -> Stream:
        """Go on from the turn so far on the raw route, since on the chat route a template may close the message."""
        if conversation.tools and generation.json_schema is None and await self._lost_markers(generation):
            # A call that has lost its markers may read as another call. The chat route keeps them for its parser.
            no_thinking = {**conversation.template_kwargs, **thinking_variables(False)}
            again = replace(conversation, continue_final=False, output_so_far=None, reasoning_effort=None)
            return self.chat(replace(again, template_kwargs=no_thinking), generation)
        if conversation.continue_final:
            *history, last = conversation.messages
            conversation = replace(conversation, messages=history, output_so_far=last["content"])
        prompt = await self.render(generation.model, conversation, generation.headers)
        images = [image for message in _native_messages(conversation.messages) for image in message.get("images", ())]
        body = self._body(generation) | without_none(
            prompt=f"{prompt}{conversation.output_so_far}", raw=True, images=images or None
        )
        return self._stream("/api/generate", body, generation)

    def complete(self, prompt: Sequence[int] | str, generation: Generation) -> Stream:
        if not isinstance(prompt, str):
            raise unsupported_field("prompt ids", self.name)

        async def start() -> Stream:
            if lost := await self._lost_markers(generation):
                raise EngineError(400, f"This Ollama drops {min(lost)} from raw output. Use --mode chat.")
            vocabulary = await self._vocabulary(generation)
            body: Json = self._body(generation) | {"prompt": prompt.removeprefix(vocabulary.added_bos), "raw": True}
            body["options"].setdefault("stop", [])  # The model's own stop strings often include its markers.
            return self._stream("/api/generate", body, generation)

        return deferred_stream(start)

    async def render(self, model: ModelCard, conversation: Conversation, headers: Headers) -> list[int] | str:
        if model.renders_tools is False:
            conversation = replace(conversation, tools=())
        body = self._chat_body(conversation, Generation(model))
        body |= {"stream": False, "_debug_render_only": True}
        body["options"]["num_predict"] = 1  # A version that lacks `_debug_render_only` generates instead.
        answer = await self.transport.ask("/api/chat", headers, body)
        prompt = (answer.get("_debug_info") or {}).get("rendered_template")
        if not isinstance(prompt, str):
            raise EngineError(501, "This version of Ollama does not show its prompts.")
        return prompt

    def _stream(self, path: str, body: Json, generation: Generation) -> Stream:
        reader = _OllamaReader(generation.sampling.logprobs, generation.reply_info)
        return self.transport.stream(path, body, generation.headers, reader)

    def _body(self, generation: Generation) -> Json:
        own_options, top = generation.extra.get("options"), generation.sampling.logprobs
        options = own_options if isinstance(own_options, dict) else {}
        return {**generation.extra} | without_none(
            model=generation.model.id,
            stream=True,
            truncate=False,
            shift=None if self._runs_llama_server else False,
            options=options | self.sampling_fields(generation.sampling) | without_none(num_ctx=self.context_length),
            format="json" if generation.json_schema == {} else generation.json_schema,
            logprobs=None if top is None else True,
            top_logprobs=top or None,
        )

    def _chat_body(self, conversation: Conversation, generation: Generation) -> Json:
        think = _think_field(conversation)
        return self._body(generation) | without_none(
            messages=_native_messages(conversation.messages),
            tools=conversation.tools or None,
            think=think if self._thinks.get(generation.model.id) else None,
        )

    async def _lost_markers(self, generation: Generation) -> frozenset[str]:
        """The format's markers that the raw route would drop from the output."""
        if not self._runs_llama_server:
            return frozenset()
        return (await self._vocabulary(generation)).control.intersection(generation.markers)

    async def _vocabulary(self, generation: Generation) -> _GgufTokens:
        """The server's answer has megabytes, so it is fetched only for the raw route, and once for each model."""
        model, headers = generation.model.id, generation.headers
        if model not in self._vocabularies:
            shown = await self.transport.ask("/api/show", headers, {"model": model, "verbose": True})
            self._vocabularies[model] = _read_vocabulary(shown.get("model_info") or {})
        return self._vocabularies[model]


class OllamaCatalog(Catalog):
    """Ollama's model names."""

    async def look_up(self, name: str, entries: list[Json], headers: Headers) -> Json | None:
        """Ollama takes a name in any case or with its registry, and does not list the models that it runs remotely."""
        try:
            await self.engine.transport.fetch("/api/show", headers, {"model": name})
        except EngineError as error:
            if error.is_outage:
                raise
            return None
        return listed_entry(name.lower(), entries) or {"id": name.lower()}


def _read_vocabulary(model_info: Json) -> _GgufTokens:
    facts = {key.removeprefix("tokenizer.ggml."): value for key, value in model_info.items()}
    tokens, kinds = facts.get("tokens") or [], facts.get("token_type") or []
    adds_bos = tokens and "bos_token_id" in facts and facts.get("add_bos_token", True)
    ends = {facts.get("eos_token_id"), *(facts.get("eos_token_ids") or ())}
    control = frozenset(tokens[id] for id, kind in enumerate(kinds) if kind == _CONTROL_TOKEN and id not in ends)
    return _GgufTokens(tokens[facts["bos_token_id"]] if adds_bos else "", control)


def _native_messages(messages: Sequence[Json]) -> list[Json]:
    """OpenAI's messages in Ollama's shape."""
    names = {call.get("id"): call["function"]["name"] for m in messages for call in m.get("tool_calls") or ()}
    return [_native_message(message, names) for message in messages]


def _native_message(message: Json, call_names: dict[str, str]) -> Json:
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    call_id = message.get("tool_call_id")
    return without_none(
        role="system" if message["role"] == "developer" else message["role"],
        content="\n".join(part["text"] for part in parts if part.get("type") == "text"),
        images=[_media_data(part) for part in parts if part.get("type") != "text"] or None,
        thinking=message.get("reasoning_content") or message.get("reasoning"),
        tool_calls=[_native_call(call) for call in message.get("tool_calls") or ()] or None,
        tool_call_id=call_id,
        tool_name=call_names.get(call_id) if call_id else None,
    )


def _media_data(part: Json) -> str:
    """A media part's base64 data. Audio goes among the images, and Ollama tells them apart by their bytes."""
    if isinstance(audio := part.get("input_audio"), dict) and isinstance(data := audio.get("data"), str):
        return data
    if part.get("type") != "image_url":
        raise EngineError(400, f"Ollama cannot take this part of type {part.get('type')!r}.", param="messages")
    image = part.get("image_url")
    header, found, data = str(image.get("url") if isinstance(image, dict) else image).partition(";base64,")
    if not (found and header.startswith("data:")):
        raise EngineError(400, "Ollama takes an image only as a base64 `data:` URL.", param="messages")
    return data


def _native_call(call: Json) -> Json:
    """Ollama takes arguments only as an object. Others are wrapped in one, so that an old call fails no request."""
    arguments = written = call["function"].get("arguments") or {}
    if isinstance(written, str):
        try:
            arguments = loads_exactly(as_utf8(written))
        except ValueError:
            arguments = None
    arguments = arguments if isinstance(arguments, dict) else {"arguments": written}
    return without_none(id=call.get("id"), function={"name": call["function"]["name"], "arguments": arguments})


def _think_field(conversation: Conversation) -> bool | str | None:
    """Ollama's `think`, which is the only variable that its templates take."""
    variables = conversation.template_kwargs
    if others := variables.keys() - {*_THINKING_SWITCHES, "reasoning_effort"}:
        raise unsupported_field(f"chat_template_kwargs.{min(others)}", "Ollama")
    switch = next((bool(variables[name]) for name in _THINKING_SWITCHES if name in variables), None)
    effort = conversation.reasoning_effort or variables.get("reasoning_effort")
    return _LEVELS.get(str(effort), "high") if effort and switch is not False else switch


class _OllamaReader(EventReader):
    """Reads the events of `/api/chat` and `/api/generate`."""

    __slots__ = ("_calls",)

    def __init__(self, top: int | None, reply_info: ReplyInfo) -> None:
        super().__init__(top, reply_info)
        self._calls = 0

    def read(self, payload: bytes) -> Step | None:
        event = loads(payload)
        if "error" in event:
            raise error_from_json(event)
        message = event.get("message") or event
        step = Step(text_of(message.get("content") or event.get("response")))
        step.reasoning = text_of(message.get("thinking"))
        step.parsed = "message" in event or bool(step.reasoning)
        if message.get("tool_calls"):
            # Parse again, to keep large integers in the arguments exact.
            calls = loads_exactly(payload.decode(errors="replace"))["message"]["tool_calls"]
            step.calls = [self._numbered(piece) for piece in call_pieces(calls)]
        if logprobs := event.get("logprobs"):
            step.logprobs = self.logprobs(logprobs)
        if event.get("done"):
            self.finish(event.get("done_reason"))
            self.usage = event.get("prompt_eval_count"), event.get("eval_count"), None
            self.done = True
        return step if step.text or step.reasoning or step.calls or step.logprobs else None

    def _numbered(self, call: CallPiece) -> CallPiece:
        """Ollama sends each call whole, so every piece is a new call, whatever its own index says."""
        call.index, call.whole = self._calls, True
        self._calls += 1
        return call

    def end(self) -> End:
        if self.reason is None:
            raise upstream_error("Ollama ended the stream unfinished, as it does when a token repeats about 30 times.")
        return super().end()
