"""The two ways to render a conversation as a prompt: the server's own renderer, and a Jinja template that we have."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from engine_adapter import Conversation, EngineAdapter, EngineError, Headers, Json, ModelCard
from parsers import (
    PROBE_TOOLS,
    PROBE_VARIABLES,
    PROBES,
    MessageStyle,
    RenderedProbes,
    TemplateRefusal,
    probe_template,
    tools_of_probe,
    with_reasoning,
)
from proxy.errors import ApiError, OverBudget
from proxy.offload import cancellation_point, offloaded
from proxy.prompting.codec import EncodedPrompt, T
from proxy.prompting.shield import SEAL

_END_OF_PREFILL = f"{SEAL}Cut "
"""Appended to a message that the model is to continue, to find where it ends in the prompt.

If the last space is gone from the prompt, the template trims messages.
"""


async def unless_refused(rendering: Awaitable[T]) -> T | None:
    """The result of a rendering, or None if the template or the server refuses that conversation."""
    try:
        return await rendering
    except ApiError as error:
        # An outage must not be remembered as the template's refusal.
        if isinstance(error, OverBudget) or (isinstance(error, EngineError) and error.is_outage):
            raise
        return None


@dataclass(frozen=True)
class LocalRenderer:
    """Renders with a Jinja template, in this process."""

    template: str
    template_without_tools: str
    """For a model that ships one template for tools and one for plain chat. Otherwise it is `template`."""
    variables: Mapping[str, Any]
    style: MessageStyle
    probes: RenderedProbes
    name = "the local template"

    @classmethod
    def probe(cls, template: str, without_tools: str | None, variables: Mapping[str, Any]) -> "LocalRenderer":
        """Make a renderer, and render the probes with it. Raises if the template fails on a simple question."""
        style, probes = probe_template(template, variables)
        try:
            style.render(template, PROBES["question"], PROBE_TOOLS, variables)
        except TemplateRefusal as refusal:
            raise ApiError(500, f"The chat template cannot render a simple question: {refusal}") from refusal
        return cls(template, without_tools or template, variables, style, probes)

    async def render(self, conversation: Conversation, headers: Headers) -> str:
        variables = {**self.variables, **conversation.variables}
        template = self.template if conversation.tools else self.template_without_tools

        def whole(messages: Sequence[Json]) -> str:
            opens_turn = not conversation.continue_final
            if not conversation.tools:
                # transformers passes None for no tools. A template that loops over that fails, and gets an empty list.
                with suppress(TemplateRefusal):
                    return self.style.render(template, messages, None, variables, opens_turn, cancellation_point)
            return self.style.render(template, messages, conversation.tools, variables, opens_turn, cancellation_point)

        def render() -> str:
            if not conversation.continue_final:
                return whole(conversation.messages)
            *earlier, last = conversation.messages
            text, found, rest = whole([*earlier, last | {"content": last["content"] + _END_OF_PREFILL}]).rpartition(
                _END_OF_PREFILL.strip()
            )
            if not found:
                raise TemplateRefusal("it leaves out the message that is to be continued")
            return text if rest.startswith(" ") else text.rstrip()

        try:
            return await offloaded(render, messages=len(conversation.messages), tools=len(conversation.tools))
        except TemplateRefusal as refusal:
            raise ApiError(
                400, f"The model's chat template refused this request: {refusal}", param="messages"
            ) from None

    render_text = render


@dataclass(frozen=True)
class ServerRenderer:
    """Asks the server for the prompt that its chat route would use."""

    engine: EngineAdapter
    card: ModelCard
    probes: RenderedProbes
    needs_reasoning: bool = False
    """The template refuses an assistant message that has no reasoning field."""
    name = "the server's own template"

    @classmethod
    async def probe(
        cls, engine: EngineAdapter, card: ModelCard, variables: Mapping[str, Any], headers: Headers
    ) -> "ServerRenderer | None":
        """Make a renderer, and have the server render the probes. None if it cannot render a simple question."""

        async def render_probe(name: str, needs_reasoning: bool = False) -> str | None:
            tools = () if card.renders_tools is False else tools_of_probe(name)
            conversation = Conversation(
                PROBES[name], tools, template_kwargs={**variables, **PROBE_VARIABLES.get(name, {})}
            )
            return await unless_refused(cls(engine, card, {}, needs_reasoning).render_text(conversation, headers))

        if not await render_probe("question"):
            return None
        needs_reasoning = not await render_probe("answer") and bool(await render_probe("answer", needs_reasoning=True))
        prompts = await asyncio.gather(*(render_probe(name, needs_reasoning) for name in PROBES))
        probes = {name: prompt for name, prompt in zip(PROBES, prompts, strict=True) if prompt}
        return cls(engine, card, probes, needs_reasoning)

    async def render(self, conversation: Conversation, headers: Headers) -> EncodedPrompt:
        if self.needs_reasoning:
            conversation = replace(conversation, messages=list(map(with_reasoning, conversation.messages)))
        return await self.engine.render(self.card, conversation, headers)

    async def render_text(self, conversation: Conversation, headers: Headers) -> str:
        prompt = await self.render(conversation, headers)
        return prompt if isinstance(prompt, str) else await self.engine.detokenize(self.card, prompt, headers)


Renderer = LocalRenderer | ServerRenderer
