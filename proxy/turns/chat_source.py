"""Chat mode: the server renders the prompt, and may parse the output first. We check and repair what it passes on."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import replace
from hashlib import sha256

from engine_adapter.contract import Conversation, End, Generation, Headers, Json, Sampling
from parsers.detection.probes import PROBES, TOOLS
from parsers.writing.schemas import expressible
from proxy.errors import ApiError
from proxy.json_text import dumps
from proxy.model import Model
from proxy.prompting.prompt import build_conversation, leaves_reasoning_open
from proxy.prompting.shield import unshielded
from proxy.turns.chat_leg import ChatLeg
from proxy.turns.goal import Goal
from proxy.turns.leg import Allowance, Leg
from proxy.turns.source import Source


class ChatSource(Source):
    async def prepare(self) -> None:
        model = self.model
        self._conversation, _ = await build_conversation(
            model, self.request, self.policy.shown_tools, self.settings, self.headers
        )
        if self.request.prefill and not model.engine.abilities.continues_chat:
            raise ApiError(400, f"{model.engine.name} cannot continue an assistant's message.", param="messages")

    async def late_count(self) -> int:
        with suppress(ApiError):
            return await self.count(self.model, self._conversation, self.headers)
        return 0

    @staticmethod
    async def count(model: Model, conversation: Conversation, headers: Headers) -> int:
        """Where nothing renders ids, only a generation makes a chat route say how long its prompt is."""
        abilities = model.engine.abilities
        if abilities.renders and abilities.takes_ids and not conversation.has_media:
            return len(await model.engine.render(model.card, conversation, headers))
        generation = Generation(model.card, Sampling(max_tokens=1), headers=headers)
        async with aclosing(model.engine.chat(conversation, generation)) as stream:
            async for steps in stream:
                if isinstance(steps[-1], End) and steps[-1].prompt_tokens is not None:
                    return steps[-1].prompt_tokens
        raise ApiError(501, f"{model.engine.name} does not say how many tokens a prompt has.")

    async def first(self, allowance: Allowance) -> Leg:
        # With tools or reasoning, a schema from the first token on would shut those out.
        at_once = not self.policy.permitted and not self.model.reasons
        return await self._leg(self._conversation, await self._answering(allowance, at_once), allowance)

    async def again(self, after: Leg, goal: Goal, allowance: Allowance) -> Leg:
        assert isinstance(after, ChatLeg)
        model, conversation, tries = self.model, self._conversation, 1 + goal.second_try
        if model.engine.abilities.renders and (after.reasoning or model.reasons):
            # The client has had the reasoning already.
            variables = {**conversation.template_kwargs, "enable_thinking": False, "thinking": False}
            conversation = replace(conversation, template_kwargs=variables, reasoning_effort=None)
        if goal.kind == "answer":
            conversation = replace(
                conversation, tools=() if self.policy.answer_schema is not None else conversation.tools
            )
            return await self._leg(conversation, await self._answering(allowance, True), allowance)
        can_continue = model.engine.abilities.continues_chat and model.format_is_known and not model.format.messages
        if can_continue and not self.request.prefill and not (goal.second_try and conversation.tools):
            forcing = await asyncio.to_thread(self.forcing, goal, unshielded, with_schema=not conversation.tools)
            message: Json = {"role": "assistant", "content": forcing.lead}
            if after.reasoning:
                message["reasoning_content"] = "".join(after.reasoning)
            conversation = replace(conversation, messages=[*conversation.messages, message], continue_final=True)
            generation = self.generation(allowance, json_schema=forcing.schema, tries=tries)
            return ChatLeg(self, conversation, generation, allowance, forcing=forcing)
        names = list(self.candidates(goal))
        choice: str | Json = {"type": "function", "function": {"name": names[0]}} if len(names) == 1 else "required"
        return await self._leg(
            replace(conversation, tool_choice=choice), self.generation(allowance, tries=tries), allowance
        )

    async def _leg(self, conversation: Conversation, generation: Generation, allowance: Allowance) -> Leg:
        # Under a schema the first token is the answer's, whatever the prompt left open.
        may_reason = self.model.reasons and not conversation.continue_final and generation.json_schema is None
        opens_reasoning = may_reason and await self._opens_reasoning(conversation)
        return ChatLeg(self, conversation, generation, allowance, opens_reasoning)

    async def _opens_reasoning(self, conversation: Conversation) -> bool:
        """We never see the prompt, so a short one stands in for it, with the same switches and the same last role."""
        model, renderer = self.model, self.model.renderer
        if renderer is None:
            return False
        probe = "call" if conversation.messages[-1]["role"] == "tool" and "call" in renderer.probes else "question"
        tools = TOOLS if probe == "call" and conversation.tools else ()
        key = sha256(dumps([probe, bool(tools), conversation.template_kwargs, conversation.reasoning_effort])).digest()
        if (opens := model.opens_reasoning.get(key)) is None:
            stand_in = replace(conversation, messages=PROBES[probe], tools=tools, tool_choice="auto")
            prompt = await renderer.render(stand_in, self.headers)
            if not isinstance(prompt, str):
                prompt = await model.engine.detokenize(model.card, prompt, self.headers)
            opens = model.opens_reasoning[key] = leaves_reasoning_open(model, prompt)
        return opens

    async def _answering(self, allowance: Allowance, with_schema: bool) -> Generation:
        schema = self.policy.answer_schema if with_schema else None
        return self.generation(allowance, json_schema=schema and await asyncio.to_thread(expressible, schema))
