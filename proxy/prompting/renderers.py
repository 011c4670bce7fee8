"""The two sources of a prompt: the server's own renderer, and a Jinja template that we hold."""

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

_CUT = f"{SEAL}Cut "
"""Follows a message that is to be continued. Its space shows whether the template trims."""


async def unless_refused(rendering: Awaitable[T]) -> T | None:
    try:
        return await rendering
    except ApiError as error:
        # An outage must not be remembered as the template's refusal.
        if isinstance(error, OverBudget) or (isinstance(error, EngineError) and error.is_outage):
            raise
        return None


@dataclass(frozen=True)
class LocalRenderer:
    template: str
    template_without_tools: str
    variables: Mapping[str, Any]
    style: MessageStyle
    probes: RenderedProbes
    name = "the local template"

    @classmethod
    def study(cls, template: str, without_tools: str | None, variables: Mapping[str, Any]) -> "LocalRenderer":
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
            prompts = not conversation.continue_final
            if not conversation.tools:
                # No tools is None to transformers, but a template made for tools may loop over it regardless.
                with suppress(TemplateRefusal):
                    return self.style.render(template, messages, None, variables, prompts, cancellation_point)
            return self.style.render(template, messages, conversation.tools, variables, prompts, cancellation_point)

        def render() -> str:
            if not conversation.continue_final:
                return whole(conversation.messages)
            *earlier, last = conversation.messages
            text, found, rest = whole([*earlier, last | {"content": last["content"] + _CUT}]).rpartition(_CUT.strip())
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
    engine: EngineAdapter
    card: ModelCard
    probes: RenderedProbes
    needs_reasoning: bool = False
    name = "the server's own template"

    @classmethod
    async def study(
        cls, engine: EngineAdapter, card: ModelCard, variables: Mapping[str, Any], headers: Headers
    ) -> "ServerRenderer | None":
        async def probe(name: str, needs_reasoning: bool = False) -> str | None:
            tools = () if card.renders_tools is False else tools_of_probe(name)
            conversation = Conversation(
                PROBES[name], tools, template_kwargs={**variables, **PROBE_VARIABLES.get(name, {})}
            )
            return await unless_refused(cls(engine, card, {}, needs_reasoning).render_text(conversation, headers))

        if not await probe("question"):
            return None
        needs_reasoning = not await probe("answer") and bool(await probe("answer", needs_reasoning=True))
        prompts = await asyncio.gather(*(probe(name, needs_reasoning) for name in PROBES))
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
