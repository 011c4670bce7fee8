"""Building one request's prompt: shield its strings, shape its history, render, and tokenise."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine_adapter.contract import Conversation, Headers, Json, thinking_variables
from parsers import Format, Position, position_after
from parsers.writing.layout import answer_span, reasoning_span
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError, too_long
from proxy.model import Model
from proxy.offload import offloaded
from proxy.prompting.codec import Codec, Tokens
from proxy.prompting.history import chat_messages
from proxy.prompting.schema_prompt import response_format_of, schema_prompt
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
        variables = thinking_variables(request.thinking) | variables

    def shaped(shield: Shield) -> Conversation:
        shielded = shield_json(list(tools), shield)
        response_format = shield_json(response_format_of(request), shield)
        note = response_format and schema_prompt(model.format, response_format)
        return Conversation(
            chat_messages(request.messages, shielded, model.format, model.habits, shield, note),
            shielded if model.habits.shows_tools else (),
            template_kwargs={**settings.chat_template_kwargs, **shield_json(variables, shield)},
            reasoning_effort=request.reasoning_effort and shield(request.reasoning_effort),
            continue_final=request.prefill,
            response_format=None if note else response_format,
        )

    async def shape(shield: Shield) -> Conversation:
        size = sum(len(message.content) for message in request.messages)
        return await offloaded(lambda: shaped(shield), size=size, messages=len(request.messages), tools=len(tools))

    return await (codec or Codec()).shielded(shape, headers)


async def build_prompt(
    model: Model, request: Request, tools: Sequence[Json], settings: Settings, headers: Headers, most: int | None = None
) -> Prompt:
    """A prompt of more than `most` tokens is refused."""
    try:
        prompt = await _build(model, request, tools, settings, headers, most)
    except ApiError as error:
        refused = error.status in (400, 500) and error.code != CONTEXT_LENGTH_EXCEEDED
        if not (refused and tools and model.habits.shows_tools and model.format.calls):
            raise
        # Templates that spell schemas out in a language of their own trip over some valid ones. Ours takes any.
        try:
            plainer = replace(model, habits=replace(model.habits, shows_tools=False))
            prompt = await _build(plainer, request, tools, settings, headers, most)
        except ApiError:
            raise error from None
    if most is not None and not isinstance(prompt.tokens, str) and len(prompt.tokens) > most:
        raise too_long(len(prompt.tokens), most)
    return prompt


async def _build(
    model: Model, request: Request, tools: Sequence[Json], settings: Settings, headers: Headers, most: int | None
) -> Prompt:
    codec, renderer = model.codec, model.renderer
    assert renderer
    conversation, shield = await build_conversation(model, request, tools, settings, headers, codec)
    last: Json = {}
    if request.prefill:
        *earlier, last = conversation.messages
        conversation = replace(
            conversation, messages=earlier or [{"role": "user", "content": ""}], continue_final=False
        )
    rendered = await renderer.render(conversation, headers)
    if not isinstance(rendered, str):
        if not (last or settings.capture or _is_sealed(conversation)):
            return Prompt(rendered, await codec.decode(rendered[-_ENDING_TOKENS:], headers), shield)
        text = await codec.decode(rendered, headers)
        if not last and SEAL not in text:
            return Prompt(rendered, text, shield)
        rendered = text
    if last:
        rendered += closed_reasoning(model.format, rendered, last.get("reasoning_content", ""))
        rendered += answer_opener(model.format, rendered) + last["content"]
    return Prompt(await codec.encode(rendered, headers, most=most), rendered, shield)


def _is_sealed(conversation: Conversation) -> bool:
    return SEAL in json.dumps([conversation.messages, conversation.tools, conversation.variables])


def closed_reasoning(format: Format, prompt: str, reasoning: str) -> str:
    """What to put after a prompt so that the model has reasoned this, and reasons no more."""
    span, is_open = reasoning_span(format), position_after(format, prompt) is Position.REASONING
    return f"{'' if is_open else span.opener}{reasoning}{span.closer}" if span and (reasoning or is_open) else ""


def answer_opener(format: Format, prompt: str) -> str:
    """What to put after a prompt so that the model's next token is the answer's."""
    return "" if position_after(format, prompt) is Position.ANSWER else answer_span(format).opener


def empty_answer(format: Format, prompt: str) -> str:
    """What to put after a prompt so that a call can follow, in a format whose calls come only after an answer."""
    is_due = format.always_answers and position_after(format, prompt) is not Position.AFTER_ANSWER
    return answer_opener(format, prompt) + answer_span(format).closer if is_due else ""


async def prompt_ending(model: Model, conversation: Conversation, headers: Headers) -> str:
    """The end of the prompt that a chat route will render, if we can tell and it can matter."""
    if not (model.renderer and model.reasons):
        return ""
    messages = [message | {"content": _text_of(message["content"])} for message in _deciding(conversation.messages)]
    try:
        short = replace(conversation, messages=messages, tools=conversation.tools[:1], tool_choice="auto")
        prompt = await model.renderer.render(short, headers)
        if isinstance(prompt, str):
            return prompt
        if model.codec.exact:
            return await model.codec.decode(prompt[-_ENDING_TOKENS:], headers)
        return await model.engine.detokenize(model.card, prompt[-_ENDING_TOKENS:], headers)
    except ApiError:
        # The chat route may still take the request, and most prompts end as a simple question's does.
        return model.renderer.probes.get("question", "")


def _deciding(messages: Sequence[Json]) -> list[Json]:
    """The messages that can change how a prompt ends: the system's, the last question, and the last step since."""
    last = {message["role"]: at for at, message in enumerate(messages)}
    question = last.get("user", 0)
    since = max(last.get("assistant", 0), question)
    return [
        each for at, each in enumerate(messages) if at == question or at >= since or (at, each["role"]) == (0, "system")
    ]


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
