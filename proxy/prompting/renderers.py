"""The two sources of a prompt: the server's own renderer, and a Jinja template that we hold."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engine_adapter.contract import Conversation, Engine, EngineError, Headers, ModelCard
from parsers.detection.probes import PROBES, TOOLS, Rendered, Style, probe_template
from parsers.detection.template import TemplateRefusal, render_template
from proxy.errors import ApiError
from proxy.offload import offloaded
from proxy.prompting.codec import Tokens


@dataclass(frozen=True)
class LocalRenderer:
    template: str
    template_without_tools: str
    variables: Mapping[str, Any]
    style: Style
    probes: Rendered
    name = "the local template"

    @classmethod
    def study(cls, template: str, without_tools: str | None, variables: Mapping[str, Any]) -> "LocalRenderer":
        try:
            render_template(template, PROBES["question"], TOOLS, variables)
        except TemplateRefusal as refusal:
            raise ApiError(500, f"The chat template cannot render a simple question: {refusal}") from refusal
        return cls(template, without_tools or template, variables, *probe_template(template, variables))

    async def render(self, conversation: Conversation, headers: Headers) -> Tokens:
        variables = {**self.variables, **conversation.variables}
        template = self.template if conversation.tools else self.template_without_tools

        def render() -> str:
            messages = [self.style.apply(message) for message in conversation.messages]
            if not conversation.tools:
                # No tools is None to transformers, but a template made for tools may loop over it regardless.
                with suppress(TemplateRefusal):
                    return render_template(template, messages, None, variables)
            return render_template(template, messages, conversation.tools, variables)

        try:
            return await offloaded(render, messages=len(conversation.messages), tools=len(conversation.tools))
        except TemplateRefusal as refusal:
            raise ApiError(
                400, f"The model's chat template refused this request: {refusal}", param="messages"
            ) from None


@dataclass(frozen=True)
class ServerRenderer:
    engine: Engine
    card: ModelCard
    probes: Rendered
    name = "the server's own template"

    @classmethod
    async def study(
        cls, engine: Engine, card: ModelCard, variables: Mapping[str, Any], headers: Headers
    ) -> "ServerRenderer | None":
        async def probe(name: str) -> str:
            tools = () if card.renders_tools is False else TOOLS
            try:
                prompt = await engine.render(
                    card, Conversation(PROBES[name], tools, template_kwargs=variables), headers
                )
                return prompt if isinstance(prompt, str) else await engine.detokenize(card, prompt, headers)
            except EngineError as error:
                # An outage must not be remembered as the template's refusal.
                if error.is_outage:
                    raise
                return ""

        if not await probe("question"):
            return None
        prompts = await asyncio.gather(*map(probe, PROBES))
        return cls(engine, card, {name: prompt for name, prompt in zip(PROBES, prompts, strict=True) if prompt})

    async def render(self, conversation: Conversation, headers: Headers) -> Tokens:
        return await self.engine.render(self.card, conversation, headers)


Renderer = LocalRenderer | ServerRenderer
