"""Building one request's prompt: shield its strings, shape its history, render it, and tokenise it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine_adapter import Conversation, Headers, Json, dumps, thinking_variables
from parsers import THINK_TAGS, Format, Position, answer_opener, closed_reasoning, position_after, still_to_write
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError, too_long
from proxy.model import Model
from proxy.offload import offloaded
from proxy.prompting.codec import Codec, EncodedPrompt, PackedPrompt, packed
from proxy.prompting.efforts import Effort
from proxy.prompting.history import chat_messages, leading_systems
from proxy.prompting.renderers import unless_refused
from proxy.prompting.shield import SEAL, Shield, shield_json
from proxy.prompting.tool_list import tool_list
from proxy.request import Request
from proxy.settings import Settings

_RESERVED_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "tokenize",
}
"""Arguments of the renderer itself, which a client must not set through `chat_template_kwargs`."""
_ENDING_TOKENS = 48
_ENDING_CHARACTERS = 2048
"""This much of a prompt's end is enough to show where it leaves the model."""


@dataclass(frozen=True)
class Prompt:
    """A request's prompt, ready for raw mode."""

    tokens: PackedPrompt
    text: str
    """The prompt as text, or at least its end, which says where it leaves the model."""
    shield: Shield
    """The shield that the prompt was built with. Request text that a retry appends must pass through it too."""


def has_media(request: Request, model: Model) -> bool:
    """Whether the request has an image, audio or a file. Raises if the engine has no chat route to take it."""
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
    """The request's messages, tools and variables as the template should get them, and the shield that was used.

    Without a `codec`, as in chat mode, nothing is shielded, since nobody would remove the seals.
    """
    if reserved := sorted(_RESERVED_VARIABLES & request.template_kwargs.keys()):
        message = f"chat_template_kwargs holds template variables, and may not set {', '.join(reserved)}."
        raise ApiError(400, message, param="chat_template_kwargs")
    variables = dict(request.template_kwargs)
    if request.thinking is not None:
        variables = thinking_variables(request.thinking) | variables

    effort = model.efforts.get(request.reasoning_effort or "", Effort(request.reasoning_effort))
    if codec is None and not model.engine.abilities.renders:
        effort = Effort(effort.level)  # This server's chat route may refuse template variables.
    traits = model.traits
    # If a command in the system message hides the template's list of tools, our own tools prompt replaces it.
    may_hide = tools and traits.shows_tools and model.format_is_known and model.format.calls
    if may_hide and model.slash_commands and await model.slash_commands.would_hide(tools, request.messages, headers):
        traits = replace(traits, shows_tools=False)

    def conversation_with(shield: Shield) -> Conversation:
        shielded = shield_json(tool_list(tools, traits), shield)
        response_format = shield_json(_response_format(request), shield)
        schema_prompt = response_format and _schema_prompt(model.format, response_format)
        asked = replace(effort, level=effort.level and shield(effort.level))
        return Conversation(
            chat_messages(request.messages, shielded, model.format, traits, shield, schema_prompt, request.prefill),
            shielded if traits.shows_tools else (),
            template_kwargs=asked.template_variables(settings.chat_template_kwargs) | shield_json(variables, shield),
            reasoning_effort=asked.level,
            continue_final=request.prefill,
            response_format=None if schema_prompt else response_format,
        )

    size = sum(message.size for message in request.messages) + len(dumps(variables))
    counts = {"messages": len(request.messages), "tools": len(tools), "values": request.values_in_calls}

    async def build(shield: Shield) -> Conversation:
        return await offloaded(lambda: conversation_with(shield), size=size, **counts)

    codec = codec or Codec()
    conversation, shield = await codec.shielded(build, headers)
    if traits.thought_in_content and any(message.reasoning for message in request.messages):
        # With thinking off, such a template gives each past turn empty reasoning, which ours would contradict.
        ending = await prompt_ending(model, _before_prefill(conversation), headers)
        if not model.may_reason_after(ending):
            traits = replace(traits, thought_in_content=False)
            return await codec.shielded(build, headers)
    return conversation, shield


def _response_format(request: Request) -> Json | None:
    """The request's output schema in the shape of OpenAI Chat, which is the one that templates read."""
    if request.output_schema is None or request.tool_choice.mode == "required":
        return None
    if request.output_schema == {"type": "object"} and not request.output_label:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "json_schema": {"name": "output", **request.output_label, "schema": request.output_schema},
    }


def _schema_prompt(format: Format, response_format: Json) -> str | None:
    """Text that shows the schema in the system message, for a format whose maker does so outside the template."""
    if not (format.schema_prompt and (given := response_format.get("json_schema"))):
        return None
    schema = {"description": given["description"], **given["schema"]} if "description" in given else given["schema"]
    holes = {"name": given["name"], "schema": json.dumps(schema, ensure_ascii=False)}
    return re.sub(r"\{(name|schema)\}", lambda hole: str(holes[hole[1]]), format.schema_prompt)


async def build_prompt(
    model: Model,
    request: Request,
    tools: Sequence[Json],
    settings: Settings,
    headers: Headers,
    max_tokens: int | None = None,
) -> Prompt:
    """Build the prompt for raw mode. One of more than `max_tokens` tokens is refused."""
    try:
        prompt = await _build(model, request, tools, settings, headers, max_tokens)
    except ApiError as error:
        refused = error.status in (400, 500) and error.code != CONTEXT_LENGTH_EXCEEDED
        if not (refused and tools and model.traits.shows_tools and model.format.calls):
            raise
        # A template that rewrites schemas in its own notation fails on some valid ones. Our tools prompt takes any.
        try:
            plainer = replace(model, traits=replace(model.traits, shows_tools=False))
            prompt = await _build(plainer, request, tools, settings, headers, max_tokens)
        except ApiError:
            raise error from None
    if max_tokens is not None and not isinstance(prompt.tokens, str) and len(prompt.tokens) > max_tokens:
        raise too_long(len(prompt.tokens), max_tokens)
    return prompt


async def _build(
    model: Model, request: Request, tools: Sequence[Json], settings: Settings, headers: Headers, max_tokens: int | None
) -> Prompt:
    codec, renderer = model.codec, model.renderer
    assert renderer
    conversation, shield = await build_conversation(model, request, tools, settings, headers, codec)
    if request.prefill:
        rendered = await _render_prefill(model, conversation, headers)
    else:
        rendered = await (model.checked_renderer or renderer).render(conversation, headers)
    needs_all_text = request.prefill or settings.capture
    if isinstance(rendered, str):
        text = rendered
    elif needs_all_text or _has_seal(conversation):
        text = await codec.decode(rendered, headers)
    else:
        return Prompt(packed(rendered), await codec.decode(rendered[-_ENDING_TOKENS:], headers), shield)
    # A server's ids cannot be used if they spell a seal.
    must_encode = isinstance(rendered, str) or SEAL in text
    tokens = await codec.pack(text, headers, max_tokens) if must_encode else packed(rendered)
    return Prompt(tokens, text if needs_all_text else text[-_ENDING_CHARACTERS:], shield)


async def _render_prefill(model: Model, conversation: Conversation, headers: Headers) -> EncodedPrompt:
    """The prompt for a request whose last message the model must continue.

    The renderer's own is used, unless it loses part of the message or leaves the answer inside open reasoning. Then we
    render the earlier messages, and write the last one ourselves.
    """
    renderer, format, last = model.renderer, model.format, conversation.messages[-1]
    assert renderer
    content, reasoning = _text_of(last["content"]), last.get("reasoning_content", "")

    async def as_text(prompt: EncodedPrompt) -> str:
        return prompt if isinstance(prompt, str) else await model.codec.decode(prompt, headers)

    if own := await unless_refused(renderer.render(conversation, headers)):
        text = (await as_text(own)).rstrip()
        # A template may change the whitespace around think tags in the content. Then look only for what follows them.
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
    """The conversation without the last message, if that is one for the model to continue."""
    if not conversation.continue_final:
        return conversation
    earlier = conversation.messages[:-1] or [{"role": "user", "content": ""}]
    return replace(conversation, messages=earlier, continue_final=False)


def _has_seal(conversation: Conversation) -> bool:
    return SEAL in json.dumps([conversation.messages, conversation.tools, conversation.variables])


async def prompt_ending(model: Model, conversation: Conversation, headers: Headers) -> str:
    """The end of the prompt that a chat route will render. Empty if we cannot tell, or the model never reasons."""
    if not (model.renderer and model.can_reason):
        return ""
    messages = [
        message | {"content": _text_of(message["content"])} for message in _messages_for_ending(conversation.messages)
    ]
    try:
        short = replace(conversation, messages=messages, tools=conversation.tools[:1], tool_choice="auto")
        prompt = await model.renderer.render(short, headers)
        if isinstance(prompt, str):
            return prompt
        if model.codec.has_tokenizer:
            return await model.codec.decode(prompt[-_ENDING_TOKENS:], headers)
        return await model.engine.detokenize(model.card, prompt[-_ENDING_TOKENS:], headers)
    except ApiError:
        # The chat route may still take the request, and most prompts end as a simple question's does.
        return model.renderer.probes.get("question", "")


def _messages_for_ending(messages: Sequence[Json]) -> list[Json]:
    """The messages that can change how a prompt ends.

    They are the leading system messages, the last user message, and all from the last assistant message after it.
    """
    last = {message["role"]: at for at, message in enumerate(messages)}
    question = last.get("user", 0)
    since = max(last.get("assistant", 0), question)
    leading = leading_systems(messages)
    return [each for at, each in enumerate(messages) if at < leading or at == question or at >= since]


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
