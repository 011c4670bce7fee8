"""Raw mode: we send the prompt and read tokens. A further generation continues from the prompt and the output."""

import asyncio

from engine_adapter.contract import Constraint, Headers
from parsers.writing.grammar import Demand
from parsers.writing.layout import answer_span, reasoning_span, write_calls
from parsers.writing.schemas import expressible
from proxy.json_text import as_utf8
from proxy.model import Model
from proxy.prompting.codec import Tokens
from proxy.prompting.prompt import Prompt, leaves_reasoning_open
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.constraint import constraint_for, demand_of
from proxy.turns.goal import Goal
from proxy.turns.leg import Allowance, Leg
from proxy.turns.policy import Policy
from proxy.turns.raw_leg import RawLeg
from proxy.turns.source import Source


class RawSource(Source):
    def __init__(
        self, model: Model, request: Request, policy: Policy, settings: Settings, headers: Headers, prompt: Prompt
    ) -> None:
        super().__init__(model, request, policy, settings, headers)
        self._prompt = prompt
        self._constraint: Constraint | None = None
        self._may_reason = model.reasons and not request.prefill
        if not isinstance(prompt.tokens, str):
            self.prompt_tokens = len(prompt.tokens)

    async def prepare(self) -> None:
        if self.model.engine.abilities.constraint and (demand := demand_of(self.policy, self.model.format)):
            self._constraint = await constraint_for(
                self.model, demand, self._prompt.text, self._may_reason, self.budget
            )
            self.enforces_budget = True

    async def first(self, allowance: Allowance) -> Leg:
        ending = self._prompt.text
        reasons = leaves_reasoning_open(self.model, ending) or self._may_reason
        if not self._constraint and not reasons and self._takes_answer_schema and not self.policy.permitted:
            return await self._answer(self._prompt.tokens, ending, allowance)
        return RawLeg(self, self._prompt.tokens, ending, self.generation(allowance, self._constraint), allowance)

    async def again(self, after: Leg, goal: Goal, allowance: Allowance) -> Leg:
        assert isinstance(after, RawLeg)
        prompt, ending = await self._kept(after, goal)
        if goal.kind == "answer":
            return await self._answer(prompt, ending, allowance)
        if goal.kind == "words":
            constraint = await constraint_for(self.model, Demand(prose=True), ending, may_reason=False, budget=None)
            return RawLeg(self, prompt, ending, self.generation(allowance, constraint), allowance)
        format, shield = self.model.format, self._prompt.shield
        answer, tries = answer_span(format), 1 + goal.second_try
        if format.always_answers and not ending.endswith(answer.closer):
            prompt, ending = await self._extended(
                prompt, ending, answer.opener * (not ending.endswith(answer.opener)) + answer.closer
            )
        if self.model.engine.abilities.constraint:
            earlier = write_calls(format, goal.written(shield)) + "\n" if goal.earlier else ""
            prompt, ending = await self._extended(prompt, ending, earlier)
            demand = Demand(self.candidates(goal), parallel=self.policy.parallel and goal.kind == "call")
            constraint = await constraint_for(self.model, demand, ending, may_reason=False, budget=None)
            return RawLeg(self, prompt, ending, self.generation(allowance, constraint, tries=tries), allowance)
        forcing = await asyncio.to_thread(self.forcing, goal, shield)
        prompt, _ = await self._extended(prompt, ending, forcing.lead)
        generation = self.generation(allowance, json_schema=forcing.schema, tries=tries)
        return RawLeg(self, prompt, ending, generation, allowance, forcing)

    @property
    def _takes_answer_schema(self) -> bool:
        return self.policy.answer_schema is not None and self.model.engine.abilities.json_schema

    async def _answer(self, prompt: Tokens, ending: str, allowance: Allowance) -> Leg:
        constraint = schema = None
        if self._constraint and (demand := demand_of(self.policy, self.model.format)):
            constraint = await constraint_for(self.model, demand, ending, may_reason=False, budget=None)
        elif self.policy.answer_schema is not None:
            opener = answer_span(self.model.format).opener
            prompt, ending = await self._extended(prompt, ending, "" if ending.endswith(opener) else opener)
            schema = (
                await asyncio.to_thread(expressible, self.policy.answer_schema) if self._takes_answer_schema else None
            )
        return RawLeg(self, prompt, ending, self.generation(allowance, constraint, schema), allowance)

    async def _kept(self, leg: RawLeg, goal: Goal) -> tuple[Tokens, str]:
        """The leg's prompt and as much of its output as stands, with reasoning closed."""
        output, session = "".join(leg.pieces), leg.session
        reasoning_end = len(output) if session.in_reasoning else session.reasoning_end
        closes = reasoning_end is not None and (goal.kind != "repair" or goal.start <= reasoning_end)
        kept = output[: max(reasoning_end or 0, 0)].rstrip() if closes else output[: max(goal.start, 0)]
        prompt, length = leg.prompt, 0
        if not isinstance(prompt, str) and leg.ids and self.model.codec.exact:
            # The model's own ids keep the server's cache, and keep a spelled marker spelled.
            count = 0
            for at, piece in enumerate(leg.pieces):
                if length + len(piece) > len(kept):
                    break
                length, count = length + len(piece), at + 1 if piece else count
            prompt = prompt + leg.ids[:count]
        span = reasoning_span(self.model.format)
        rest = kept[length:] + (span.closer if span and closes else "")
        return await self._extended(prompt, leg.ending + kept[:length], rest)

    async def _extended(self, prompt: Tokens, ending: str, text: str) -> tuple[Tokens, str]:
        if not text:
            return prompt, ending
        more = await self.model.codec.encode(as_utf8(text), self.headers, continues=True)
        return prompt + more, ending + text  # type: ignore[operator]  # A codec gives only text, or only ids.
