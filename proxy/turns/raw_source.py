"""Raw mode: we send the prompt and read tokens. A further generation continues from the prompt and the output."""

import asyncio

from engine_adapter.contract import Constraint, Headers
from parsers.writing.grammar import Demand
from parsers.writing.layout import answer_span, reasoning_span, write_calls
from parsers.writing.schemas import expressible
from proxy.json_text import as_utf8
from proxy.model import Model
from proxy.prompting.prompt import Prompt, leaves_reasoning_open
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.constraint import constraint_for, demand_of
from proxy.turns.goal import Goal
from proxy.turns.leg import Allowance, Leg
from proxy.turns.policy import Policy
from proxy.turns.raw_leg import Context, RawLeg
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
        context = Context(self._prompt.tokens, self._prompt.text)
        # With tools or reasoning, a schema from the first token on would shut those out.
        only_answers = not (
            self.policy.permitted or self._may_reason or leaves_reasoning_open(self.model, context.ending)
        )
        if self._takes_answer_schema and not self._constraint and only_answers:
            return await self._answer(context, allowance)
        return RawLeg(self, context, self.generation(allowance, self._constraint), allowance)

    async def again(self, after: Leg, goal: Goal, allowance: Allowance) -> Leg:
        assert isinstance(after, RawLeg)
        context = await self._kept(after, goal)
        if goal.kind == "answer":
            return await self._answer(context, allowance)
        if goal.kind == "words":
            return await self._constrained(context, Demand(prose=True), allowance)
        return await self._call(context, goal, allowance)

    @property
    def _takes_answer_schema(self) -> bool:
        return self.policy.answer_schema is not None and self.model.engine.abilities.json_schema

    async def _call(self, context: Context, goal: Goal, allowance: Allowance) -> Leg:
        format, shield, tries = self.model.format, self._prompt.shield, 1 + goal.second_try
        if format.always_answers and not context.ending.endswith((answer := answer_span(format)).closer):
            context = await self._extended(await self._with_answer_open(context), answer.closer)
        if self.model.engine.abilities.constraint:
            if goal.earlier:
                context = await self._extended(context, write_calls(format, goal.written(shield)) + "\n")
            demand = Demand(self.candidates(goal), parallel=self.policy.parallel and goal.kind == "call")
            return await self._constrained(context, demand, allowance, tries)
        forcing = await asyncio.to_thread(self.forcing, goal, shield)
        # The session reads the forced opening as output, so it is not part of the ending.
        context = Context((await self._extended(context, forcing.lead)).tokens, context.ending)
        return RawLeg(self, context, self.generation(allowance, None, forcing.schema, tries), allowance, forcing)

    async def _answer(self, context: Context, allowance: Allowance) -> Leg:
        if self._constraint and (demand := demand_of(self.policy, self.model.format)):
            return await self._constrained(context, demand, allowance)
        schema = None
        if self.policy.answer_schema is not None:
            context = await self._with_answer_open(context)
            if self._takes_answer_schema:
                schema = await asyncio.to_thread(expressible, self.policy.answer_schema)
        return RawLeg(self, context, self.generation(allowance, json_schema=schema), allowance)

    async def _constrained(self, context: Context, demand: Demand, allowance: Allowance, tries: int = 0) -> Leg:
        constraint = await constraint_for(self.model, demand, context.ending, may_reason=False, budget=None)
        return RawLeg(self, context, self.generation(allowance, constraint, tries=tries), allowance)

    async def _kept(self, leg: RawLeg, goal: Goal) -> Context:
        """The leg's prompt and as much of its output as stands, with reasoning closed."""
        output, session = "".join(leg.pieces), leg.session
        reasoning_end = len(output) if session.in_reasoning else session.reasoning_end
        if reasoning_end is None or (goal.kind == "repair" and goal.start > reasoning_end):
            kept, closer = output[: max(goal.start, 0)], ""
        else:
            span = reasoning_span(self.model.format)
            kept, closer = output[: max(reasoning_end, 0)].rstrip(), span.closer if span else ""
        context, length = leg.context_within(len(kept))
        return await self._extended(context, kept[length:] + closer)

    async def _with_answer_open(self, context: Context) -> Context:
        opener = answer_span(self.model.format).opener
        return context if context.ending.endswith(opener) else await self._extended(context, opener)

    async def _extended(self, context: Context, text: str) -> Context:
        if not text:
            return context
        more = await self.model.codec.encode(as_utf8(text), self.headers, continues=True)
        return Context(context.tokens + more, context.ending + text)  # type: ignore[operator]  # Both are text, or ids.
