"""A turn drives one choice: generate, read, filter, emit, and decide whether to go on. All its I/O is here."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import replace
from time import monotonic

from engine_adapter import End, EngineError, Step, Stream
from parsers import Event, Reasoning, never_live
from proxy.budget import reserve
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError
from proxy.reply import Emit, Finished, FinishReason, Report
from proxy.tracing import Trace
from proxy.turns import server_stops
from proxy.turns.answer import Answer
from proxy.turns.filter import Events, Filter
from proxy.turns.generation_span import generation_span, note_the_end
from proxy.turns.outbox import Outbox
from proxy.turns.output import Output
from proxy.turns.retry import Progress, Retry, next_retry
from proxy.turns.source import Source
from proxy.validation.validator import off_the_loop

_TOKENS_A_MARK = 32
_BYTES_A_TOKEN = 64
"""Its id and its text, from which a retry goes on."""
_BYTES_A_KEPT_TOKEN, _BYTES_A_KEPT_LOGPROB = 192, 768
"""What a reply may hold for each, until it has been sent whole."""
_WAIT_FOR_THE_END = 0.25
"""Seconds after a stop token. An engine that stops there too sends its counts, and keeps its connection."""


class Turn:
    """One choice of a reply. It takes one generation, or more where the first leaves the policy unmet."""

    def __init__(self, source: Source, index: int, report: Report, emit: Emit) -> None:
        self._source, self._index, self._report, self._emit = source, index, report, emit
        self._extensions = source.extensions
        answer = Answer(source.request.stop, source.extensions.keeps_stop)
        self._filter = Filter(source.policy, source.leeway, answer, report)
        self._retries: list[Retry] = []
        self._own: Output
        """The latest output that is not a forced call. Retries go on from it."""
        self._outbox = Outbox(source)
        self._min_tokens = source.extensions.min_tokens if source.model.engine.abilities.min_tokens_delays_stop else 0
        self._held_characters = 0
        self._last_mark = (0.0, 0)
        scores = 0 if source.request.sampling.logprobs is None else 1 + source.request.sampling.logprobs
        is_kept = not source.request.stream or source.request.ends_with_whole_reply or bool(source.settings.capture)
        self._bytes_a_token = _BYTES_A_TOKEN + is_kept * (_BYTES_A_KEPT_TOKEN + scores * _BYTES_A_KEPT_LOGPROB)
        self._answer_fault: str | None = None
        self._out_of_tokens = False
        self._cut_off_by: str | None = None
        report.usage.prompt_tokens = source.prompt_tokens

    async def run(self) -> None:
        await self._generate(None)
        while retry := await self._decide():
            self._retries.append(retry)
            self._report.recoveries[retry.cause] += 1
            await self._go_on(retry)
        await self._finish()

    async def _generate(self, retry: Retry | None) -> None:
        with generation_span(self._source, self._index, self._tokens_left(), retry) as trace:
            await self._run_generation(retry, trace)

    async def _run_generation(self, retry: Retry | None, trace: Trace) -> None:
        source, filter, reply_info = self._source, self._filter, self._report.reply_info
        generation = source.generation(self._index, self._tokens_left(), self._retries)
        stream, start = await (source.again(self._own, retry, generation) if retry else source.first(generation))
        budget = None if retry or source.enforces_budget else source.budget
        streams_calls = (source.request.stream and source.settings.stream_arguments) or self._only_reasons
        is_live = filter.may_stream if streams_calls else never_live
        output = Output(source.model, source.extensions, source.policy, start, budget, is_live)
        output.only_reasons = self._only_reasons
        filter.begin(retry, start.is_constrained)
        reply_info.choice = dict.fromkeys(reply_info.choice)  # They told how the last generation ended.
        if not (retry and retry.forces_a_call):
            self._own = output
        try:
            with source.model.pacer.running():
                await self._pump(stream, output, bool(generation.stop))
            if output.end and output.end.stopped_at in generation.stop and not (filter.halted or output.is_over):
                await self._pass_stop(output, output.end)
            await self._close(output, retry)
        finally:
            self._account(output)
            note_the_end(trace, output)

    async def _pump(self, stream: Stream, output: Output, server_has_stops: bool) -> None:
        filter, next_mark = self._filter, 0
        async with aclosing(stream):
            async for steps in stream:
                await self._read(output, steps)
                if output.tokens >= next_mark:
                    self._mark(output, is_first=not next_mark)
                    next_mark = output.tokens + _TOKENS_A_MARK
                if self._outbox.events or self._report.first_token_at is None:
                    self._report.first_token_at = self._report.first_token_at or monotonic()
                    await self._emit(self._index, self._outbox.take())
                if output.is_over or filter.halted:
                    break
            server_stops_too = output.stopped or (server_has_stops and filter.answer.stop_string is not None)
            if server_stops_too and output.end is None:
                output.end = await _end_after_stop(stream)

    def _mark(self, output: Output, is_first: bool) -> None:
        """Tell the pacer how fast the latest tokens came, and the budget what they hold."""
        (then, tokens_then), self._last_mark = self._last_mark, (monotonic(), output.tokens)
        if not is_first:
            tokens = output.tokens - tokens_then
            self._source.model.pacer.observe((monotonic() - then) / tokens)
            reserve(tokens * self._bytes_a_token, is_running=True)

    async def _pass_stop(self, output: Output, end: End) -> None:
        """The server has ended on a stop string that we have not met in the answer."""
        source, reply_info = self._source, self._report.reply_info
        is_answering = self._filter.answer.has_begun and not (output.in_reasoning or source.policy.tools)
        if is_answering and server_stops.is_in_the_text(str(end.stopped_at), output):
            return  # It is among whitespace that the session still holds.
        rest = await server_stops.rest_of_last_token(output, source.model.codec, source.headers)
        await self._read(output, [Step(rest)])
        left = self._tokens_left(output.tokens)
        if left == 0:
            reply_info.choice, output.end = (
                dict.fromkeys(reply_info.choice),
                replace(end, reason="length", stopped_at=None),
            )
        elif stream := server_stops.going_on(output, source.generation(self._index, left, self._retries), source.model):
            self._report.recoveries["early_stop_string"] += 1
            reply_info.choice, output.end = dict.fromkeys(reply_info.choice), None
            await self._pump(stream, output, server_has_stops=False)
            last = output.end or End("stop")
            output.end = replace(last, prompt_tokens=end.prompt_tokens, cached_tokens=end.cached_tokens)

    async def _read(self, output: Output, steps: list[Step | End]) -> None:
        """Whatever one read brought leaves in one write."""
        filter, unsent = self._filter, self._outbox.events
        for step in steps:
            if isinstance(step, End):
                output.end = step
            elif not (output.is_over or filter.halted):
                tokens_before, events_before = output.tokens, len(unsent)
                for events in output.read(step):
                    if filter.passes(events):
                        unsent += events  # type: ignore[arg-type]
                    else:
                        filter.answer.is_too_short = self._spent + output.tokens <= self._min_tokens
                        unsent += await self._filtered(events)
                        if filter.halted:
                            break
                self._held_characters = 0 if len(unsent) > events_before else self._held_characters + _size(step)
                if step.logprobs or self._outbox.reports_tokens:
                    self._report_tokens(output, step, output.tokens - tokens_before)
        if self._held_characters > (most := self._source.settings.max_held_chars):
            message = f"The model wrote more than {most} characters that we could not pass on yet."
            raise ApiError(502, message, code="output_too_large")

    def _report_tokens(self, output: Output, step: Step, count: int) -> None:
        """`count` of the step's tokens were read. The one at which we halted was not passed on."""
        usage, halted = self._report.usage, self._filter.halted
        so_far = replace(
            usage,
            completion_tokens=self._spent + output.tokens - self._discarded,
            reasoning_tokens=usage.reasoning_tokens + output.reasoning_tokens,
        )
        scored = (count if step.ids else len(step.logprobs)) - halted
        is_written_again = halted and not self._filter.calls and self._filter.answer.stop_string is None
        self._outbox.add_tokens(step, scored, count - is_written_again, so_far)

    async def _filtered(self, events: list[Event]) -> Events:
        filter = self._filter
        return filter.take(events) if filter.is_quick(events) else await off_the_loop(lambda: filter.take(events))

    async def _close(self, output: Output, retry: Retry | None) -> None:
        """Pass on what the session still holds. Of a generation that we cut short, only reasoning is owed."""
        if self._filter.halted:
            output.finalize("length")
        elif output.over_budget:
            self._outbox.events += [event for event in output.finalize("length") if isinstance(event, Reasoning)]
        else:
            finish = "stop" if output.is_over or output.end is None else output.end.reason
            self._filter.stop_interrupting()
            self._outbox.events += await self._filtered(output.finalize(finish))
            # Going on under a schema costs a token, which may have been the one for the end of the turn.
            is_whole = retry is not None and retry.goal == "json" and self._filter.answer.is_whole_container
            if finish == "length" and not is_whole:
                self._cut_off_by = output.end.cut_off_by if output.end else None
                self._run_out(retry)

    async def _decide(self) -> Retry | None:
        filter = self._filter
        is_over = self._out_of_tokens or filter.answer.stop_string is not None
        self._outbox.events += filter.settle(may_repair=not is_over)
        self._answer_fault = await self._check_answer()
        if is_over or filter.answer.stop_string is not None:
            return None
        progress = Progress(
            self._retries,
            repair=filter.repair,
            has_called=bool(filter.calls or filter.first_refusal),
            last_refused=filter.last_refused,
            has_spoken=filter.answer.has_begun,
            in_reasoning=self._own.in_reasoning and not self._was_stopped_by_the_client,
            over_budget=self._own.over_budget,
            lacks_json=filter.answer_is_unsent and self._answer_fault is not None,
            lacks_prose=filter.lacks_prose and self._source.model.engine.abilities.constraint,
            lacks_grammar=self._only_reasons and not self._was_stopped_by_the_client,
        )
        return next_retry(self._source.policy, progress)

    async def _check_answer(self) -> str | None:
        check, filter = self._source.policy.check_answer, self._filter
        if check is None or filter.calls:
            return None
        if filter.halted and filter.answer.is_held:
            return "it was interrupted"
        answer = filter.answer.whole
        return check(answer) if check.is_quick(answer) else await off_the_loop(lambda: check(answer))

    async def _go_on(self, retry: Retry) -> None:
        if 0 in (self._tokens_left(), self._source.request.extra.get("max_tokens")):
            self._run_out(retry)
            return
        spent = self._spent
        try:
            await self._generate(retry)
        except EngineError as error:
            was_refused = not error.is_outage and self._spent == spent
            if error.code == CONTEXT_LENGTH_EXCEEDED:
                self._run_out(retry)
            elif was_refused and retry.forces_a_call and retry.is_constrained:
                # The server may not take this grammar. The call is checked either way.
                await self._go_on(replace(retry, is_constrained=False))
            elif retry.goal == "repair" and self._filter.has_a_call_to_deliver:
                return  # A repair that cannot be had must not cost the turn its other calls.
            elif not (was_refused and retry.cause == "unclosed_reasoning"):
                raise

    async def _finish(self) -> None:
        filter, usage = self._filter, self._report.usage
        is_cut_off = self._out_of_tokens and filter.answer.stop_string is None
        if not is_cut_off and (failure := filter.failure(self._answer_fault)):
            raise failure
        self._outbox.events += filter.answer.release()
        usage.prompt_tokens = usage.prompt_tokens or await self._source.late_count()
        reason: FinishReason = "length" if is_cut_off else "tool_calls" if filter.calls else "stop"
        self._report.finish = reason
        reply_info, stop_string = self._report.reply_info, filter.answer.stop_string
        if stop_string is not None and (key := self._source.model.engine.abilities.stop_key):
            reply_info.choice[key] = stop_string
        self._outbox.events.append(
            Finished(reason, usage, stop_string, self._cut_off_by if is_cut_off else None, reply_info)
        )
        events = self._outbox.take()
        self._report.leak = self._outbox.leaks.finish()
        await self._emit(self._index, events)

    @property
    def _spent(self) -> int:
        """The tokens of the generations that are over."""
        return self._report.usage.completion_tokens

    @property
    def _only_reasons(self) -> bool:
        return self._source.leeway.only_reasons and not self._retries

    @property
    def _discarded(self) -> int:
        """A token that showed only that the model will not reason must not cost the client its limit."""
        return int(self._filter.halted and self._only_reasons)

    @property
    def _was_stopped_by_the_client(self) -> bool:
        """By a token or a pattern of its own, which end even reasoning."""
        at = self._own.end and self._own.end.stopped_at
        return isinstance(at, str) or not {at, self._own.stop_id}.isdisjoint(self._extensions.stop_token_ids)

    def _tokens_left(self, running: int = 0) -> int | None:
        limit = self._source.request.sampling.max_tokens
        return limit and max(limit - self._spent - running, 0)

    def _run_out(self, retry: Retry | None) -> None:
        """A repair that we can do without must not make a whole turn look cut off."""
        self._out_of_tokens |= not (retry and retry.fallback)

    def _account(self, output: Output) -> None:
        usage, end = self._report.usage, output.end
        if end and not usage.completion_tokens:
            usage.prompt_tokens = usage.prompt_tokens or end.prompt_tokens or 0
            usage.cached_tokens = end.cached_tokens or 0
        # Without ids our count is an estimate. The server's is better, unless it includes tokens that we dropped.
        stopped_alike = end and end.stopped_at is not None and end.stopped_at == self._filter.answer.stop_string
        has_dropped = (output.is_over or self._filter.halted) and not stopped_alike
        if end and end.completion_tokens and not (output.ids or has_dropped):
            usage.completion_tokens += end.completion_tokens
        else:
            usage.completion_tokens += output.tokens - self._discarded
        usage.reasoning_tokens = min(usage.reasoning_tokens + output.reasoning_tokens, usage.completion_tokens)
        if self._source.settings.capture:
            self._report.attempts.append(output.attempt())


def _size(step: Step) -> int:
    return len(step.text) or len(step.reasoning) + sum(len(piece.arguments) for piece in step.calls) or len(step.ids)


async def _end_after_stop(stream: Stream) -> End | None:
    with suppress(TimeoutError, EngineError, StopAsyncIteration):
        last = (await asyncio.wait_for(anext(stream), _WAIT_FOR_THE_END))[-1]
        return last if isinstance(last, End) else None
    return None
