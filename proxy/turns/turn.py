"""A turn drives one choice: it generates, generates again where the policy is unmet, and says how it ended."""

from engine_adapter.contract import EngineError
from parsers.events import never_live
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, INVALID_CALL, INVALID_OUTPUT, REQUIRED_CALL_MISSING, TurnFailure
from proxy.reply import Emit, Finished, FinishReason, Report
from proxy.turns.delivery import Delivery, Fault
from proxy.turns.goal import Goal
from proxy.turns.leg import Allowance, Leg
from proxy.turns.pump import Pump
from proxy.turns.source import Source

MOST_FORCED_CALLS = 2
MOST_REPAIRS = 4


class Turn:
    def __init__(self, source: Source, index: int, report: Report, emit: Emit) -> None:
        self._source, self._policy, self._index, self._report, self._emit = source, source.policy, index, report, emit
        self._delivery = Delivery(self._policy, source.request.stop, report)
        self._pump = Pump(self._delivery, index, report, emit, source.settings)
        self._out_of_tokens = False
        self._fault: Fault | None = None
        """The first call that the model wrote of its own accord and that could not be delivered."""
        self._attempted: str | None = None
        """The tool of the latest such call, forced or not."""
        report.usage.prompt_tokens = source.prompt_tokens

    async def run(self) -> None:
        source, policy, delivery = self._source, self._policy, self._delivery
        leg = await source.first(self._allowance(None if source.enforces_budget else source.budget))
        await self._read(leg, None)
        if leg.over_budget and not policy.required:
            leg = await self._go_on(leg, Goal("answer"), "reasoning_budget")
        if delivery.only_tried_to_call and source.model.engine.abilities.constraint:
            await self._go_on(leg, Goal("words"), "forbidden_call")
        if policy.required and not self._fault:
            await self._force_call(leg)
        if self._answer_fault() and (delivery.holds_answer or not delivery.answer):
            delivery.discard_answer()
            await self._go_on(leg, Goal("answer"), "structured_output")
        self._fail_if_unmet()
        await self._finish()

    async def _read(self, leg: Leg, goal: Goal | None) -> None:
        """Read a generation, mend the calls that the model chose to make, and pass on what waited behind them."""
        delivery = self._delivery
        delivery.begin(goal, leg.constrained)
        self._out_of_tokens |= await self._pump.run(leg)
        faults, delivery.faults = delivery.faults, []
        for number, fault in enumerate(faults):
            self._attempted = fault.goal.name
            if not (goal and goal.forces_a_call):
                self._fault = self._fault or fault
                if number < MOST_REPAIRS and (self._policy.parallel or not delivery.calls):
                    await self._go_on(leg, fault.goal, "damaged_call")
            delivery.resume(fault)

    async def _go_on(self, after: Leg, goal: Goal, cause: str) -> Leg:
        allowance = self._allowance(None)
        self._out_of_tokens |= allowance.max_tokens is not None and allowance.max_tokens <= 0
        if self._out_of_tokens or self._delivery.stop_string is not None:
            return after
        self._report.recoveries[cause] += 1
        try:
            leg = await self._source.again(after, goal, allowance)
            await self._read(leg, goal)
        except EngineError as error:
            self._out_of_tokens |= error.code == CONTEXT_LENGTH_EXCEEDED
            # A repair that cannot be had must not cost the turn its sound calls.
            if self._out_of_tokens or (goal.kind == "repair" and self._delivery.sound):
                return after
            raise
        return leg

    async def _force_call(self, leg: Leg) -> None:
        for tries in range(MOST_FORCED_CALLS):
            if not self._delivery.calls:
                goal = Goal("call", self._attempted, second_try=tries > 0)
                await self._go_on(leg, goal, "reasoning_budget" if leg.over_budget else "missing_call")

    def _answer_fault(self) -> str | None:
        check, delivery = self._policy.check_answer, self._delivery
        if check is None or delivery.calls or self._fault or self._out_of_tokens:
            return None
        return check(delivery.whole_answer)

    def _fail_if_unmet(self) -> None:
        if self._delivery.calls or self._out_of_tokens:
            return
        if self._fault:
            raise TurnFailure(INVALID_CALL, self._fault.description)
        if self._policy.required:
            raise TurnFailure(REQUIRED_CALL_MISSING, "The request requires a tool call, and the model made none.")
        if fault := self._answer_fault():
            answer = self._delivery.whole_answer[:2000]
            raise TurnFailure(INVALID_OUTPUT, f"The model's answer does not fit the output format ({fault}): {answer}")

    async def _finish(self) -> None:
        delivery, usage = self._delivery, self._report.usage
        delivery.release()
        usage.prompt_tokens = usage.prompt_tokens or await self._source.late_count()
        reason: FinishReason = "length" if self._out_of_tokens else "tool_calls" if delivery.calls else "stop"
        self._report.finish = reason
        await self._emit(self._index, [*delivery.out, Finished(reason, usage, delivery.stop_string)])

    def _allowance(self, reasoning_budget: int | None) -> Allowance:
        request, delivery = self._source.request, self._delivery
        limit, live = request.sampling.max_tokens, request.stream and self._source.settings.stream_arguments
        left = limit and limit - self._report.usage.completion_tokens
        return Allowance(self._index, left, reasoning_budget, delivery.may_stream if live else never_live, delivery)
