"""A turn drives one choice: it reads a generation, generates again where the policy is unmet, and ends it."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import replace
from time import monotonic

from engine_adapter.contract import End, EngineError
from parsers.events import Reasoning
from proxy.errors import (
    CONTEXT_LENGTH_EXCEEDED,
    INVALID_CALL,
    INVALID_OUTPUT,
    REQUIRED_CALL_MISSING,
    ApiError,
    TurnFailure,
)
from proxy.reply import Emit, Finished, FinishReason, Logprobs, Report
from proxy.turns.delivery import Delivery
from proxy.turns.goal import Goal
from proxy.turns.leg import Allowance, Leg
from proxy.turns.source import Source
from proxy.turns.stops import Stops

MOST_FORCED_CALLS = 2
MOST_REPAIRS = 4
_WAIT_FOR_THE_END = 0.25
"""Seconds after a stop token. An engine that stops there too sends its counts, and keeps its connection."""


class Turn:
    def __init__(self, source: Source, index: int, report: Report, emit: Emit) -> None:
        self._source, self._policy, self._index, self._report, self._emit = source, source.policy, index, report, emit
        stop = source.request.stop
        self._delivery = Delivery(self._policy, Stops(stop) if stop else None, report)
        self._usage = report.usage
        self._usage.prompt_tokens = source.prompt_tokens
        self._budget = None if source.enforces_budget else source.budget
        self._out_of_tokens = False

    async def run(self) -> None:
        delivery, policy = self._delivery, self._policy
        leg = await self._source.first(self._allowance())
        await self._read(leg)
        if leg.over_budget and not policy.required:
            leg = await self._generate(leg, Goal("answer"), "reasoning_budget") or leg
        if delivery.only_tried_to_call and self._source.model.engine.abilities.constraint:
            await self._generate(leg, Goal("words"), "forbidden_call")
        faults, delivery.faults = delivery.faults, []
        for fault in faults[:MOST_REPAIRS]:
            if policy.parallel or not delivery.calls:
                await self._generate(leg, fault.goal, "damaged_call")
            delivery.resume(fault)
        for fault in faults[MOST_REPAIRS:]:
            delivery.resume(fault)
        if policy.required and not faults:
            await self._force_call(leg)
        if policy.check_answer and not faults:
            await self._settle_answer(leg)
        if not (delivery.calls or self._cut_short) and (faults or policy.required):
            if faults:
                raise TurnFailure(INVALID_CALL, faults[0].description)
            raise TurnFailure(
                REQUIRED_CALL_MISSING, "The request requires a tool call, and the model would not make one."
            )
        await self._finish()

    @property
    def _cut_short(self) -> bool:
        return self._out_of_tokens or (self._delivery.stop_string is not None and not self._policy.required)

    async def _force_call(self, leg: Leg) -> None:
        delivery, goal = self._delivery, Goal("call")
        for _ in range(MOST_FORCED_CALLS):
            if not delivery.calls:
                await self._generate(leg, goal, "reasoning_budget" if leg.over_budget else "missing_call")
                faults, delivery.faults = delivery.faults, []
                for fault in faults:
                    delivery.resume(fault)
                goal = Goal("call", faults[0].goal.name if faults else None, second_try=True)

    async def _settle_answer(self, leg: Leg) -> None:
        delivery, check = self._delivery, self._policy.check_answer
        assert check
        if delivery.calls or self._cut_short:
            return
        fault = check("".join(delivery.answer))
        if fault and (delivery.holds_answer or not delivery.answer):
            self._report.dropped["prose"] += bool(delivery.answer)
            delivery.answer.clear()
            await self._generate(leg, Goal("answer"), "structured_output")
            fault = check("".join(delivery.answer))
        if fault and not (delivery.calls or self._cut_short):
            message = f"The model's answer does not fit the output format ({fault}): {''.join(delivery.answer)[:2000]}"
            raise TurnFailure(INVALID_OUTPUT, message)

    async def _finish(self) -> None:
        delivery = self._delivery
        delivery.release_answer()
        delivery.finish()
        reason: FinishReason = "length" if self._out_of_tokens else "tool_calls" if delivery.calls else "stop"
        self._report.finish = reason
        delivery.out.append(Finished(reason, self._usage, delivery.stop_string))
        await self._emit(self._index, delivery.out)

    async def _generate(self, after: Leg, goal: Goal, cause: str) -> Leg | None:
        allowance, delivery = self._allowance(), self._delivery
        self._out_of_tokens |= allowance.max_tokens is not None and allowance.max_tokens <= 0
        if self._cut_short:
            return None
        self._report.recoveries[cause] += 1
        self._budget, delivery.halted = None, False
        delivery.only_calls, delivery.repairing, delivery.mutes_reasoning = (
            goal.kind in ("call", "repair"),
            goal.kind == "repair",
            True,
        )
        try:
            leg = await self._source.again(after, goal, allowance)
            await self._read(leg)
        except EngineError as error:
            if error.code != CONTEXT_LENGTH_EXCEEDED:
                raise
            self._out_of_tokens = True
            return None
        return leg

    def _allowance(self) -> Allowance:
        request, settings = self._source.request, self._source.settings
        limit, live = request.sampling.max_tokens, request.stream and settings.stream_arguments
        return Allowance(
            self._index,
            limit and limit - self._usage.completion_tokens,
            self._budget,
            lambda name: live and self._delivery.may_stream(name),
            self._delivery,
        )

    async def _read(self, leg: Leg) -> None:
        self._delivery.constrained = leg.constrained
        self._delivery.holds_answer = self._policy.check_answer is not None and not leg.constrained
        try:
            async with aclosing(leg.stream):
                end = await self._pump(leg)
                if leg.stopped and end is None:
                    with suppress(TimeoutError, EngineError, StopAsyncIteration):
                        last = (await asyncio.wait_for(anext(leg.stream), _WAIT_FOR_THE_END))[-1]
                        end = last if isinstance(last, End) else None
        except BaseException:
            self._account(leg, None)
            leg.finalize("length")
            leg.record.finish = None
            raise
        self._end(leg, end)

    async def _pump(self, leg: Leg) -> End | None:
        """Whatever one read brought leaves in one write."""
        delivery, report, end = self._delivery, self._report, None
        held, most_held = 0, self._source.settings.max_held_chars
        async for steps in leg.stream:
            for step in steps:
                if isinstance(step, End):
                    end = step
                elif not (leg.stopped or delivery.halted):
                    before = leg.tokens
                    leg.read(step)
                    held += len(step.text) or sum(len(piece.arguments) for piece in step.calls)
                    if step.logprobs:
                        delivery.out.append(Logprobs(step.logprobs[: leg.tokens - before if step.ids else None]))
            if delivery.out or report.first_token_at is None:
                report.first_token_at = report.first_token_at or monotonic()
                out, delivery.out, held = delivery.out, [], 0
                await self._emit(self._index, out)
            elif held > most_held:
                message = f"The model wrote more than {most_held} characters that we could not pass on yet."
                raise ApiError(502, message, code="output_too_large")
            if leg.stopped or delivery.halted:
                break
        return end

    def _end(self, leg: Leg, end: End | None) -> None:
        delivery = self._delivery
        if delivery.halted:
            # We cut this generation short. Of what the session still holds, only reasoning is owed to the client.
            held = [event for event in leg.finalize("length") if isinstance(event, Reasoning)]
            delivery.out += held if leg.over_budget and not delivery.mutes_reasoning else []
            self._account(leg, end and replace(end, completion_tokens=None))
            return
        assert leg.stopped or end, "a stream ends with End, or raises"
        finish = "stop" if leg.stopped or end is None else end.reason
        self._out_of_tokens |= finish == "length"
        self._account(leg, end)
        delivery.take(leg.finalize(finish))
        self._out_of_tokens &= delivery.stop_string is None

    def _account(self, leg: Leg, end: End | None) -> None:
        usage, counted = self._usage, end and not leg.counts_ids and end.completion_tokens
        if end and not usage.completion_tokens:
            usage.prompt_tokens = usage.prompt_tokens or end.prompt_tokens or 0
            usage.cached_tokens = end.cached_tokens or 0
        usage.completion_tokens += counted or leg.tokens
        usage.reasoning_tokens = min(usage.reasoning_tokens + leg.reasoning_tokens, usage.completion_tokens)
        if self._source.settings.capture:
            self._report.attempts.append(leg.record)
