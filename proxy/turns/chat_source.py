"""Chat mode: the server renders the prompt, and may parse the output first. We check and repair what it passes on."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import replace

from engine_adapter.contract import Conversation, End, Generation, Headers, Json, Sampling, Step
from parsers import open_session
from parsers.events import Event, Reasoning
from parsers.forcing import is_whole_json
from parsers.layout import reasoning_span
from parsers.lexicon import lexicon
from parsers.probes import PROBES
from parsers.schemas import expressible
from proxy.errors import ApiError
from proxy.model import Model
from proxy.prompting.prompt import build_conversation, leaves_reasoning_open
from proxy.prompting.shield import unshielded
from proxy.reply import Attempt
from proxy.turns.parsed_calls import ParsedCalls
from proxy.turns.source import Allowance, Goal, Leg, Source


class ChatLeg(Leg):
    """Reasoning that the server split off, and content, each go through a session. Parsed calls come last."""

    def __init__(
        self,
        source: "ChatSource",
        conversation: Conversation,
        generation: Generation,
        allowance: Allowance,
        written: str = "",
    ) -> None:
        self._model, self._tools, self._allowance = source.model, source.policy.tools, allowance
        self.stream = self._model.engine.chat(conversation, generation)
        self.constrained = generation.json_schema is not None
        self.closing = ""
        self.reasoning: list[str] = []
        self._written, self._content = written, list[str]()
        self._calls = ParsedCalls(self._model.format, self._tools)
        self.record = Attempt("")
        self._span = span = reasoning_span(self._model.format)
        self._thought = open_session(self._model.format, self._tools, self._opened) if span else None
        self._thinking = False
        # Where the prompt opens reasoning, text is reasoning unless the server has split that off already.
        self._unsettled: list[str] | None = None
        if source.opens_reasoning and not written and self._model.server_splits_reasoning is not True:
            self._unsettled = []
        self.session = open_session(self._model.format, self._tools, is_live=allowance.is_live)
        self._early = self.session.feed(written)

    @property
    def _opened(self) -> str:
        messages = self._model.format.messages
        return (messages.start if messages else "") + (self._span.opener if self._span else "")

    @property
    def in_reasoning(self) -> bool:
        return self._thinking or bool(self._unsettled) or self.session.in_reasoning

    def read(self, step: Step) -> Iterator[list[Event]]:
        events, self._early = self._early, []
        # What follows our own opening is the call, wherever a server's parser files it.
        reasoning, text = ("", step.reasoning + step.text) if self._written else (step.reasoning, step.text)
        if reasoning:
            self._model.server_splits_reasoning = self._thinking = True
            events += self._settle(False)
            self.reasoning.append(reasoning)
            events += self._thought.feed(reasoning) if self._thought else [Reasoning(reasoning)]
        if (text.strip() or step.calls) and self._thinking:
            events += self._end_thought("length")
        if text and not self._thinking:
            events += self._read_content(text)
        if step.calls:
            events += self._settle(False)
            self._calls.add(step.calls)
        if reasoning or text or step.calls:
            self.tokens += 1
            yield events

    def finalize(self, finish: str) -> list[Event]:
        events = self._early + self._settle(finish == "length") + self._end_thought(finish)
        if self.closing and finish == "stop" and is_whole_json("".join(self._content)):
            events += self.session.feed(self.closing)
        span, thought = self._span, "".join(self.reasoning)
        marked = [span.opener, *self.reasoning, span.closer] if span and thought else []
        self.record.pieces, self.record.finish = [*marked, self._written, *self._content], finish
        own = self.session.finalize(finish)
        # A server may take our opening as its own, and send the whole call parsed.
        if self._written and self._calls and not "".join(self._content).strip():
            events = own = []
        return events + own + self._calls.finalize(finish)

    def _read_content(self, text: str) -> list[Event]:
        self._content.append(text)
        if self._unsettled is None:
            return self.session.feed(text)
        self._unsettled.append(text)
        recent = "".join(self._unsettled[-32:])
        closed = any(closer in recent for closer in lexicon(self._model.format).reasoning_closers)
        if closed:
            self._model.server_splits_reasoning = False
        return self._settle(True) if self._model.server_splits_reasoning is False else []

    def _settle(self, is_reasoning: bool) -> list[Event]:
        held, self._unsettled = self._unsettled, None
        if held and is_reasoning:
            self.session = open_session(self._model.format, self._tools, self._opened, is_live=self._allowance.is_live)
        return self.session.feed("".join(held)) if held else []

    def _end_thought(self, finish: str) -> list[Event]:
        """A call left in reasoning counts only if the turn stops there, which `finish` says."""
        if not (self._thinking and self._thought):
            self._thinking = False
            return []
        events, self._thinking = self._thought.finalize(finish), False
        self._thought = open_session(self._model.format, self._tools, self._opened)
        return events


class ChatSource(Source):
    opens_reasoning = False

    async def prepare(self) -> None:
        model = self.model
        self._conversation, _ = await build_conversation(
            model, self.request, self.policy.shown_tools, self.settings, self.headers
        )
        if self.request.prefill and not model.engine.abilities.continues_chat:
            raise ApiError(400, f"{model.engine.name} cannot continue an assistant's message.", param="messages")
        if model.renderer and model.reasons and not self.request.prefill and model.server_splits_reasoning is not True:
            question = replace(self._conversation, messages=PROBES["question"], tools=())
            prompt = await model.renderer.render(question, self.headers)
            ending = (
                prompt if isinstance(prompt, str) else await model.engine.detokenize(model.card, prompt, self.headers)
            )
            self.opens_reasoning = leaves_reasoning_open(model, ending)

    @staticmethod
    async def count(model: Model, conversation: Conversation, headers: Headers) -> int:
        """Only a generation makes a chat route say how long its prompt is."""
        generation = Generation(model.card, Sampling(max_tokens=1), headers=headers)
        async with aclosing(model.engine.chat(conversation, generation)) as stream:
            async for steps in stream:
                if isinstance(steps[-1], End) and steps[-1].prompt_tokens is not None:
                    return steps[-1].prompt_tokens
        raise ApiError(501, f"{model.engine.name} does not say how many tokens a prompt has.")

    async def first(self, allowance: Allowance) -> Leg:
        # With tools or reasoning, a schema from the first token on would shut those out.
        at_once = not self.policy.permitted and not self.model.reasons
        return ChatLeg(self, self._conversation, await self._answering(allowance, at_once), allowance)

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
            return ChatLeg(self, conversation, await self._answering(allowance, True), allowance)
        can_continue = model.engine.abilities.continues_chat and model.format_is_known and not model.format.messages
        if can_continue and not self.request.prefill and not (goal.second_try and conversation.tools):
            forcing = await asyncio.to_thread(self.forcing, goal, unshielded, with_schema=not conversation.tools)
            message: Json = {"role": "assistant", "content": forcing.lead}
            if after.reasoning:
                message["reasoning_content"] = "".join(after.reasoning)
            conversation = replace(conversation, messages=[*conversation.messages, message], continue_final=True)
            generation = self.generation(allowance, json_schema=forcing.schema, tries=tries)
            leg = ChatLeg(self, conversation, generation, allowance, forcing.alone)
            leg.closing = forcing.closing
            return leg
        names = list(self.candidates(goal))
        choice: str | Json = {"type": "function", "function": {"name": names[0]}} if len(names) == 1 else "required"
        return ChatLeg(
            self, replace(conversation, tool_choice=choice), self.generation(allowance, tries=tries), allowance
        )

    async def _answering(self, allowance: Allowance, with_schema: bool) -> Generation:
        schema = self.policy.answer_schema if with_schema else None
        return self.generation(allowance, json_schema=schema and await asyncio.to_thread(expressible, schema))
