"""Building one request's prompt: shield its strings, shape its history, render, and tokenise."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine_adapter.contract import Conversation, Headers, Json
from parsers.layout import answer_span, reasoning_span
from parsers.lexicon import lexicon
from proxy.body import without_stalling
from proxy.errors import ApiError
from proxy.model import Model
from proxy.prompting.codec import Codec, Tokens
from proxy.prompting.history import chat_messages
from proxy.prompting.shield import SEAL, Shield, shield_json
from proxy.request import Request
from proxy.settings import Settings

_RESERVED = {
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "tokenize",
    "documents",
}
_ENDING_TOKENS = 48
_COST_OF_A_MESSAGE = 1024


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    text: str
    """All of it, or at least its end, which says how the turn begins."""
    shield: Shield


def has_media(request: Request, model: Model) -> bool:
    if all(isinstance(message.content, str) for message in request.messages):
        return False
    if not model.engine.abilities.chat:
        raise ApiError(400, "The bundled engine takes only text, not images, audio or files.", param="messages")
    return True


async def build_conversation(
    model: Model,
    request: Request,
    tools: Sequence[Json],
    settings: Settings,
    headers: Headers,
    codec: Codec | None = None,
) -> tuple[Conversation, Shield]:
    """Only text that a `codec` will encode can be shielded."""
    if reserved := sorted(_RESERVED & request.template_kwargs.keys()):
        message = f"chat_template_kwargs holds template variables, and may not set {', '.join(reserved)}."
        raise ApiError(400, message, param="chat_template_kwargs")
    variables = dict(request.template_kwargs)
    if request.thinking is not None:
        variables = {"enable_thinking": request.thinking, "thinking": request.thinking} | variables

    def shaped(shield: Shield) -> Conversation:
        shielded = shield_json(list(tools), shield)
        return Conversation(
            chat_messages(request.messages, shielded, model.format, model.habits, shield),
            shielded if model.habits.shows_tools else (),
            template_kwargs={**settings.chat_template_kwargs, **shield_json(variables, shield)},
            reasoning_effort=request.reasoning_effort and shield(request.reasoning_effort),
            continue_final=request.prefill,
        )

    size = sum(len(message.content) + _COST_OF_A_MESSAGE for message in request.messages) + len(tools) * 4096
    shield = await (codec or Codec()).shield_for(lambda shield: without_stalling(size, lambda: shaped(shield)), headers)
    return await without_stalling(size, lambda: shaped(shield)), shield


async def build_prompt(
    model: Model, request: Request, tools: Sequence[Json], settings: Settings, headers: Headers
) -> Prompt:
    codec, renderer = model.codec, model.renderer
    assert renderer
    conversation, shield = await build_conversation(model, request, tools, settings, headers, codec)
    prefill = ""
    if request.prefill:
        *earlier, last = conversation.messages
        prefill = last["content"]
        conversation = replace(conversation, messages=earlier, continue_final=False)
    rendered = await renderer.render(conversation, headers)
    if not isinstance(rendered, str):
        if not (prefill or settings.capture or _is_sealed(conversation)):
            return Prompt(rendered, await codec.decode(rendered[-_ENDING_TOKENS:], headers), shield)
        text = await codec.decode(rendered, headers)
        if not prefill and SEAL not in text:
            return Prompt(rendered, text, shield)
        rendered = text
    if prefill:
        rendered += _way_into_the_answer(model, rendered) + prefill
    return Prompt(await codec.encode(rendered, headers), rendered, shield)


def _is_sealed(conversation: Conversation) -> bool:
    parts = [conversation.messages, conversation.tools, conversation.template_kwargs, conversation.reasoning_effort]
    return SEAL in json.dumps(parts)


def leaves_reasoning_open(model: Model, prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(lexicon(model.format).reasoning_openers))


def _way_into_the_answer(model: Model, prompt: str) -> str:
    span, opener = reasoning_span(model.format), answer_span(model.format).opener
    closer = span.closer if span and leaves_reasoning_open(model, prompt) else ""
    return closer + ("" if prompt.endswith(opener) else opener)
