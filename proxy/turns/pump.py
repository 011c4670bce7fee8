"""Pumping one generation from the engine to the client, and keeping count of what it used."""

import asyncio
from contextlib import aclosing, suppress
from time import monotonic

from engine_adapter.contract import End, EngineError, Step
from parsers.events import Reasoning
from proxy.errors import ApiError
from proxy.reply import Emit, Logprobs, Report
from proxy.settings import Settings
from proxy.turns.delivery import Delivery
from proxy.turns.leg import Leg

_WAIT_FOR_THE_END = 0.25
"""Seconds after a stop token. An engine that stops there too sends its counts, and keeps its connection."""


class Pump:
    def __init__(self, delivery: Delivery, index: int, report: Report, emit: Emit, settings: Settings) -> None:
        self._delivery, self._index, self._report, self._emit, self._settings = delivery, index, report, emit, settings

    async def run(self, leg: Leg) -> bool:
        """Whether the generation ran into the token limit."""
        delivery, end = self._delivery, None
        try:
            async with aclosing(leg.stream):
                end = await self._read(leg)
                if leg.stopped and end is None:
                    end = await _end_after_stop(leg)
        except BaseException:
            leg.finalize("length")
            leg.record.finish = None
            raise
        finally:
            self._account(leg, end)
        if delivery.halted:
            # We cut this generation short. Of what the session still holds, only reasoning is owed to the client.
            held = [event for event in leg.finalize("length") if isinstance(event, Reasoning)]
            delivery.out += held if leg.over_budget else []
            return False
        assert leg.stopped or end, "a stream ends with End, or raises"
        finish = "stop" if leg.stopped or end is None else end.reason
        delivery.take(leg.finalize(finish))
        return finish == "length" and delivery.stop_string is None

    async def _read(self, leg: Leg) -> End | None:
        """Whatever one read brought leaves in one write."""
        delivery, report, end = self._delivery, self._report, None
        held, most_held = 0, self._settings.max_held_chars
        async for steps in leg.stream:
            for step in steps:
                if isinstance(step, End):
                    end = step
                elif not (leg.stopped or delivery.halted):
                    tokens_before, events_before = leg.tokens, len(delivery.out)
                    leg.read(step)
                    held = 0 if len(delivery.out) > events_before else held + _characters(step)
                    if step.logprobs:
                        # The token at which we halted was not passed on.
                        count = leg.tokens - tokens_before if step.ids else len(step.logprobs)
                        delivery.out.append(Logprobs(step.logprobs[: count - delivery.halted]))
            if delivery.out or report.first_token_at is None:
                report.first_token_at = report.first_token_at or monotonic()
                out, delivery.out = delivery.out, []
                await self._emit(self._index, out)
            if held > most_held:
                message = f"The model wrote more than {most_held} characters that we could not pass on yet."
                raise ApiError(502, message, code="output_too_large")
            if leg.stopped or delivery.halted:
                break
        return end

    def _account(self, leg: Leg, end: End | None) -> None:
        usage = self._report.usage
        if end and not usage.completion_tokens:
            usage.prompt_tokens = usage.prompt_tokens or end.prompt_tokens or 0
            usage.cached_tokens = end.cached_tokens or 0
        # Without ids our count is an estimate. The server's is better, unless it includes tokens that we dropped.
        if end and end.completion_tokens and not (leg.counts_ids or self._delivery.halted):
            usage.completion_tokens += end.completion_tokens
        else:
            usage.completion_tokens += leg.tokens
        usage.reasoning_tokens = min(usage.reasoning_tokens + leg.reasoning_tokens, usage.completion_tokens)
        if self._settings.capture:
            self._report.attempts.append(leg.record)


def _characters(step: Step) -> int:
    return len(step.text) or len(step.reasoning) + sum(len(piece.arguments) for piece in step.calls)


async def _end_after_stop(leg: Leg) -> End | None:
    with suppress(TimeoutError, EngineError, StopAsyncIteration):
        last = (await asyncio.wait_for(anext(leg.stream), _WAIT_FOR_THE_END))[-1]
        return last if isinstance(last, End) else None
    return None
