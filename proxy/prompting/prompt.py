"""Building one request's prompt: shield its strings, shape its history, render, and tokenise."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine_adapter import Conversation, Headers, Json, dumps, thinking_variables
from parsers import THINK_TAGS, Position, answer_opener, closed_reasoning, position_after, still_to_write
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError, too_long
from proxy.model import Model
from proxy.offload import offloaded
from proxy.prompting.codec import Codec, EncodedPrompt, PackedPrompt, packed
from proxy.prompting.efforts import Effort
from proxy.prompting.history import chat_messages, leading_systems
from proxy.prompting.renderers import unless_refused
from proxy.prompting.schema_prompt import response_format_of, schema_prompt
from proxy.prompting.shield import SEAL, Shield, shield_json
from proxy.prompting.tool_list import tool_list
from proxy.request import Request
from proxy.settings import Settings

_RESERVED = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}
_ENDING_TOKENS, _ENDING_CHARACTERS = 48, 2048


@dataclass(frozen=True)
class Prompt:
    tokens: PackedPrompt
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

    effort = model.efforts.get(request.reasoning_effort or "", Effort(request.reasoning_effort))
    if codec is None and not model.engine.abilities.renders:
        effort = Effort(effort.level)  # Such a chat route may refuse every field that OpenAI lacks.
    traits = model.traits
    may_hide = tools and traits.shows_tools and model.format_is_known and model.format.calls
    if may_hide and model.switches and await model.switches.hide(tools, request.messages, headers):
        traits = replace(traits, shows_tools=False)

    def shaped(shield: Shield) -> Conversation:
        shielded = shield_json(tool_list(tools, traits), shield)
        response_format = shield_json(response_format_of(request), shield)
        note = response_format and schema_prompt(model.format, response_format)
        asked = replace(effort, level=effort.level and shield(effort.level))
        return Conversation(
            chat_messages(request.messages, shielded, model.format, traits, shield, note, request.prefill),
            shielded if traits.shows_tools else (),
            template_kwargs=asked.over(settings.chat_template_kwargs) | shield_json(variables, shield),
            reasoning_effort=asked.level,
            continue_final=request.prefill,
            response_format=None if note else response_format,
        )

    size = sum(message.size for message in request.messages) + len(dumps(variables))
    counts = {"messages": len(request.messages), "tools": len(tools), "values": request.values_in_calls}

    async def shape(shield: Shield) -> Conversation:
        return await offloaded(lambda: shaped(shield), size=size, **counts)

    codec = codec or Codec()
    conversation, shield = await codec.shielded(shape, headers)
    if traits.thought_in_content and any(message.reasoning for message in request.messages):
        # With thinking off, such a template gives each past turn empty reasoning of its own.
        ending = await prompt_ending(model, _before_prefill(conversation), headers)
        if not model.may_reason_after(ending):
            traits = replace(traits, thought_in_content=False)
            return await codec.shielded(shape, headers)
    return conversation, shield


async def build_prompt(
    model: Model, request: Request, tools: Sequence[Json], settings: Settings, headers: Headers, most: int | None = None
) -> Prompt:
    """A prompt of more than `most` tokens is refused."""
    try:
        prompt = await _build(model, request, tools, settings, headers, most)
    except ApiError as error:
        refused = error.status in (400, 500) and error.code != CONTEXT_LENGTH_EXCEEDED
        if not (refused and tools and model.traits.shows_tools and model.format.calls):
            raise
        # Templates that spell schemas out in a language of their own trip over some valid ones. Ours takes any.
        try:
            plainer = replace(model, traits=replace(model.traits, shows_tools=False))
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
    if request.prefill:
        rendered = await _prefilled(model, conversation, headers)
    else:
        rendered = await (model.mirror or renderer).render(conversation, headers)
    needs_all_text = request.prefill or settings.capture
    if not isinstance(rendered, str):
        if not (needs_all_text or _is_sealed(conversation)):
            return Prompt(packed(rendered), await codec.decode(rendered[-_ENDING_TOKENS:], headers), shield)
        text = await codec.decode(rendered, headers)
    else:
        text = rendered
    is_ours = isinstance(rendered, str) or SEAL in text
    tokens = await codec.pack(text, headers, most) if is_ours else packed(rendered)
    return Prompt(tokens, text if needs_all_text else text[-_ENDING_CHARACTERS:], shield)


async def _prefilled(model: Model, conversation: Conversation, headers: Headers) -> EncodedPrompt:
    """The renderer's own continuation, unless it would lose part of the message or take the answer for reasoning."""
    renderer, format, last = model.renderer, model.format, conversation.messages[-1]
    assert renderer
    content, reasoning = _text_of(last["content"]), last.get("reasoning_content", "")

    async def as_text(prompt: EncodedPrompt) -> str:
        return prompt if isinstance(prompt, str) else await model.codec.decode(prompt, headers)

    if own := await unless_refused(renderer.render(conversation, headers)):
        text = (await as_text(own)).rstrip()
        # A template may lay out the content's own think tags anew.
        kept = (content if text.endswith(content.strip()) else content.rpartition(THINK_TAGS[1])[2]).strip()
        before = text.removesuffix(kept)
        is_whole = text.endswith(kept) and reasoning.strip() in before
        if is_whole and position_after(format, before) is not Position.REASONING:
            return own
    text = await as_text(await renderer.render(_before_prefill(conversation), headers))
    if model.traits.thinks_in_tags and content.lstrip().startswith(THINK_TAGS[0]):
        is_open = position_after(format, text) is Position.REASONING
        return text + (content.partition(THINK_TAGS[0])[2].lstrip("\n") if is_open else content)
    text += still_to_write(format, text, closed_reasoning(format, text, reasoning))
    return text + still_to_write(format, text, answer_opener(format, text)) + content


def _before_prefill(conversation: Conversation) -> Conversation:
    if not conversation.continue_final:
        return conversation
    earlier = conversation.messages[:-1] or [{"role": "user", "content": ""}]
    return replace(conversation, messages=earlier, continue_final=False)


def _is_sealed(conversation: Conversation) -> bool:
    return SEAL in json.dumps([conversation.messages, conversation.tools, conversation.variables])


async def prompt_ending(model: Model, conversation: Conversation, headers: Headers) -> str:
    """The end of the prompt that a chat route will render, if we can tell and it can matter."""
    if not (model.renderer and model.can_reason):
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
    leading = leading_systems(messages)
    return [each for at, each in enumerate(messages) if at < leading or at == question or at >= since]


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
