"""The two sources of a prompt: the server's own renderer, and a Jinja template that we hold."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engine_adapter.contract import Conversation, Engine, EngineError, Headers, Json, ModelCard
from parsers.detection.probes import PROBES, TOOLS, Rendered, Style, probe_template, tools_of
from parsers.detection.template import TemplateRefusal, render_template
from proxy.errors import ApiError
from proxy.offload import offloaded
from proxy.prompting.codec import T, Tokens
from proxy.prompting.shield import SEAL

_CUT = f"{SEAL}Cut "
"""Follows a message that is to be continued. Its space shows whether the template trims."""


async def unless_refused(rendering: Awaitable[T]) -> T | None:
    try:
        return await rendering
    except ApiError as error:
        # An outage must not be remembered as the template's refusal.
        if isinstance(error, EngineError) and error.is_outage:
            raise
        return None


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

    async def render(self, conversation: Conversation, headers: Headers) -> str:
        variables = {**self.variables, **conversation.variables}
        template = self.template if conversation.tools else self.template_without_tools

        def whole(chat: Sequence[Json]) -> str:
            messages, prompts = list(map(self.style.apply, chat)), not conversation.continue_final
            if not conversation.tools:
                # No tools is None to transformers, but a template made for tools may loop over it regardless.
                with suppress(TemplateRefusal):
                    return render_template(template, messages, None, variables, prompts)
            return render_template(template, messages, conversation.tools, variables, prompts)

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
    engine: Engine
    card: ModelCard
    probes: Rendered
    name = "the server's own template"

    @classmethod
    async def study(
        cls, engine: Engine, card: ModelCard, variables: Mapping[str, Any], headers: Headers
    ) -> "ServerRenderer | None":
        unprobed = cls(engine, card, {})

        async def probe(name: str) -> str | None:
            tools = () if card.renders_tools is False else tools_of(name)
            conversation = Conversation(PROBES[name], tools, template_kwargs=variables)
            return await unless_refused(unprobed.render_text(conversation, headers))

        if not await probe("question"):
            return None
        prompts = await asyncio.gather(*map(probe, PROBES))
        return cls(engine, card, {name: prompt for name, prompt in zip(PROBES, prompts, strict=True) if prompt})

    async def render(self, conversation: Conversation, headers: Headers) -> Tokens:
        return await self.engine.render(self.card, conversation, headers)

    async def render_text(self, conversation: Conversation, headers: Headers) -> str:
        prompt = await self.render(conversation, headers)
        return prompt if isinstance(prompt, str) else await self.engine.detokenize(self.card, prompt, headers)


Renderer = LocalRenderer | ServerRenderer
