"""A turn drives one choice: generate, parse, filter, emit, and decide whether to retry. All its I/O is here."""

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
from proxy.turns.answer import AnswerBuffer
from proxy.turns.filter import PolicyFilter, ReplyEvents
from proxy.turns.generation_span import generation_span, record_result
from proxy.turns.mode import Mode, RequestContext
from proxy.turns.outbox import Outbox
from proxy.turns.output import GenerationOutput
from proxy.turns.retry import Progress, Retry, next_retry
from proxy.validation.validator import off_the_loop

_TOKENS_PER_SAMPLE = 32
_BYTES_PER_TOKEN = 64
"""A turn keeps each token's id and text, for a retry to continue from."""
_BYTES_PER_BUFFERED_TOKEN, _BYTES_PER_BUFFERED_LOGPROB = 192, 768
"""The further memory of a reply that is kept until it is complete."""
_END_WAIT_SECONDS = 0.25
"""How long to wait for the stream's end after a stop token. It brings the usage, and keeps the connection reusable."""


class Turn:
    """One choice of a reply. It takes one generation, or more where the first leaves the policy unmet."""

    def __init__(self, mode: Mode, index: int, report: Report, emit: Emit) -> None:
        self._mode, self._index, self._report, self._emit = mode, index, report, emit
        self._context = context = mode.context
        answer = AnswerBuffer(context.request.stop, context.extensions.keeps_stop)
        self._filter = PolicyFilter(context.policy, mode.filter_rules, answer, report)
        self._outbox = Outbox(context, mode.prompt_ending)
        self._retries: list[Retry] = []
        self._unforced_output: GenerationOutput
        """The latest output that is not a forced call. Retries continue from it."""
        delays_stop = context.model.engine.abilities.min_tokens_delays_stop
        self._min_tokens = context.extensions.min_tokens if delays_stop else 0
        self._held_characters = 0
        self._last_sample = (0.0, 0)
        """The time and the count of tokens at the last call of `_sample`."""
        self._bytes_per_token = _bytes_per_token(context)
        self._answer_error: str | None = None
        self._out_of_tokens = False
        self._cut_off_by: str | None = None
        report.usage.prompt_tokens = mode.prompt_tokens

    async def run(self) -> None:
        await self._generate(None)
        while retry := await self._choose_retry():
            self._retries.append(retry)
            self._report.recoveries[retry.cause] += 1
            await self._retry(retry)
        await self._finish()

    async def _generate(self, retry: Retry | None) -> None:
        with generation_span(self._context, self._index, self._tokens_left(), retry) as trace:
            await self._run_generation(retry, trace)

    async def _run_generation(self, retry: Retry | None, trace: Trace) -> None:
        mode, context, filter = self._mode, self._context, self._filter
        generation = mode.generation(self._index, self._tokens_left(), self._retries)
        if retry:
            stream, start = await mode.start_retry(self._unforced_output, retry, generation)
        else:
            stream, start = await mode.start_first(generation)
        budget = None if retry or mode.engine_enforces_budget else mode.reasoning_budget
        streams_calls = (context.request.stream and context.settings.stream_arguments) or self._only_reasons
        is_live = filter.may_stream if streams_calls else never_live
        output = GenerationOutput(context.model, context.extensions, context.policy, start, budget, is_live)
        output.ends_with_reasoning = self._only_reasons
        filter.begin(retry, start.is_constrained)
        self._forget_stop_reason()
        if not (retry and retry.forces_a_call):
            self._unforced_output = output
        try:
            with context.model.pacer.running():
                await self._read_stream(stream, output, server_has_stops=bool(generation.stop))
            if output.end and output.end.stopped_at in generation.stop and not (filter.halted or output.is_over):
                await self._continue_past_stop(output, output.end)
            await self._finalize(output, retry)
        finally:
            self._add_usage(output)
            record_result(trace, output)

    async def _read_stream(self, stream: Stream, output: GenerationOutput, server_has_stops: bool) -> None:
        """Leaving this early closes the stream, which cancels the generation."""
        filter, next_sample = self._filter, 0
        async with aclosing(stream):
            async for steps in stream:
                await self._read_steps(output, steps)
                if output.tokens >= next_sample:
                    self._sample(output, is_first=not next_sample)
                    next_sample = output.tokens + _TOKENS_PER_SAMPLE
                if self._outbox.events or self._report.first_token_at is None:
                    self._report.first_token_at = self._report.first_token_at or monotonic()
                    await self._emit(self._index, self._outbox.take())
                if output.is_over or filter.halted:
                    break
            server_stops_too = output.stopped or (server_has_stops and filter.answer.stop_string is not None)
            if server_stops_too and output.end is None:
                output.end = await _wait_for_end(stream)

    async def _read_steps(self, output: GenerationOutput, steps: list[Step | End]) -> None:
        """Parse and filter the steps of one network read. Their events then leave in one write."""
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
                        filter.answer.is_below_min_tokens = self._tokens_spent + output.tokens <= self._min_tokens
                        unsent += await self._apply_filter(events)
                        if filter.halted:
                            break
                self._held_characters = 0 if len(unsent) > events_before else self._held_characters + _size(step)
                if step.logprobs or self._outbox.reports_tokens:
                    self._report_tokens(output, step, output.tokens - tokens_before)
        if self._held_characters > (limit := self._context.settings.max_held_chars):
            message = f"The model wrote more than {limit} characters that we could not pass on yet."
            raise ApiError(502, message, code="output_too_large")

    async def _apply_filter(self, events: list[Event]) -> ReplyEvents:
        filter = self._filter
        return filter.apply(events) if filter.is_quick(events) else await off_the_loop(lambda: filter.apply(events))

    def _sample(self, output: GenerationOutput, is_first: bool) -> None:
        """Every few tokens, tell the pacer how fast they came, and reserve the memory that they take."""
        then, tokens_then = self._last_sample
        self._last_sample = monotonic(), output.tokens
        if not is_first:
            tokens = output.tokens - tokens_then
            self._context.model.pacer.observe((monotonic() - then) / tokens)
            reserve(tokens * self._bytes_per_token, is_running=True)

    def _report_tokens(self, output: GenerationOutput, step: Step, count: int) -> None:
        """Queue the logprobs and ids of the step's first `count` tokens, and the usage so far."""
        usage, filter = self._report.usage, self._filter
        so_far = replace(
            usage,
            completion_tokens=self._tokens_spent + output.tokens - self._uncounted_tokens,
            reasoning_tokens=usage.reasoning_tokens + output.reasoning_tokens,
        )
        scored = count if step.ids else len(step.logprobs)
        if filter.halted:
            scored -= 1  # The client does not get the text of the token at which we halted.
            if not filter.sent_calls and filter.answer.stop_string is None:
                count -= 1  # A retry writes another token in its place.
        self._outbox.add_tokens(step, scored, count, so_far)

    async def _continue_past_stop(self, output: GenerationOutput, end: End) -> None:
        """The server stopped at a stop string that is not in the answer: in reasoning, a call or a special token."""
        context = self._context
        is_answering = self._filter.answer.has_begun and not (output.in_reasoning or context.policy.tools)
        if is_answering and server_stops.is_in_the_text(str(end.stopped_at), output):
            return  # The match is in the answer after all, among whitespace that the session still holds.
        rest = await server_stops.rest_of_last_token(output, context.model.codec, context.headers)
        await self._read_steps(output, [Step(rest)])
        left = self._tokens_left(output.tokens)
        if left == 0:
            self._forget_stop_reason()
            output.end = replace(end, reason="length", stopped_at=None)
            return
        generation = self._mode.generation(self._index, left, self._retries)
        if stream := server_stops.continue_without_stops(output, generation, context.model):
            self._report.recoveries["early_stop_string"] += 1
            self._forget_stop_reason()
            output.end = None
            await self._read_stream(stream, output, server_has_stops=False)
            last = output.end or End("stop")
            output.end = replace(last, prompt_tokens=end.prompt_tokens, cached_tokens=end.cached_tokens)

    def _forget_stop_reason(self) -> None:
        """The server's own fields on a choice, such as `stop_reason`, must not describe an earlier generation."""
        reply_info = self._report.reply_info
        reply_info.choice = dict.fromkeys(reply_info.choice)

    async def _finalize(self, output: GenerationOutput, retry: Retry | None) -> None:
        """Pass on what the session still holds. If we ended the generation early, pass on at most its reasoning."""
        if self._filter.halted:
            output.finalize("length")
        elif output.over_budget:
            self._outbox.events += [event for event in output.finalize("length") if isinstance(event, Reasoning)]
        else:
            finish = "stop" if output.is_over or output.end is None else output.end.reason
            self._filter.stop_interrupting()
            self._outbox.events += await self._apply_filter(output.finalize(finish))
            # Restarting under a schema costs a token, so a complete answer may lack only its end-of-turn token.
            is_complete = retry is not None and retry.goal == "json" and self._filter.answer.is_closed_json
            if finish == "length" and not is_complete:
                self._cut_off_by = output.end.cut_off_by if output.end else None
                self._run_out_of_tokens(retry)

    async def _choose_retry(self) -> Retry | None:
        filter = self._filter
        is_over = self._out_of_tokens or filter.answer.stop_string is not None
        self._outbox.events += filter.drain_queue(may_repair=not is_over)
        self._answer_error = await self._validate_answer()
        # The content that waited in the queue may have held a stop string.
        if is_over or filter.answer.stop_string is not None:
            return None
        progress = Progress(
            self._retries,
            repair=filter.repair,
            attempted_a_call=bool(filter.sent_calls or filter.first_refusal),
            last_refused_tool=filter.last_refused_tool,
            has_content=filter.answer.has_begun,
            in_reasoning=self._unforced_output.in_reasoning and not self._met_a_client_stop,
            over_budget=self._unforced_output.over_budget,
            lacks_json=filter.answer_is_unsent and self._answer_error is not None,
            lacks_prose=filter.lacks_prose and self._context.model.engine.abilities.constraint,
            lacks_grammar=self._only_reasons and not self._met_a_client_stop,
        )
        return next_retry(self._context.policy, progress)

    async def _validate_answer(self) -> str | None:
        """Why the answer does not fit the output schema, if there is one and it does not."""
        validator, filter = self._context.policy.answer_validator, self._filter
        if validator is None or filter.sent_calls:
            return None
        if filter.halted and filter.answer.is_held:
            return "it was interrupted"
        answer = filter.answer.recorded_text
        return validator(answer) if validator.is_quick(answer) else await off_the_loop(lambda: validator(answer))

    async def _retry(self, retry: Retry) -> None:
        if 0 in (self._tokens_left(), self._context.request.extra.get("max_tokens")):
            self._run_out_of_tokens(retry)
            return
        spent = self._tokens_spent
        try:
            await self._generate(retry)
        except EngineError as error:
            was_refused = not error.is_outage and self._tokens_spent == spent
            if error.code == CONTEXT_LENGTH_EXCEEDED:
                self._run_out_of_tokens(retry)
            elif was_refused and retry.forces_a_call and retry.is_constrained:
                # The server may not take this grammar. The call is validated either way.
                await self._retry(replace(retry, is_constrained=False))
            elif retry.goal == "repair" and self._filter.has_a_call_to_deliver:
                return  # A failed repair must not cost the turn its other calls.
            elif not (was_refused and retry.cause == "unclosed_reasoning"):
                raise

    async def _finish(self) -> None:
        filter, usage, reply_info = self._filter, self._report.usage, self._report.reply_info
        is_cut_off = self._out_of_tokens and filter.answer.stop_string is None
        if not is_cut_off and (failure := filter.failure(self._answer_error)):
            raise failure
        self._outbox.events += filter.answer.release()
        usage.prompt_tokens = usage.prompt_tokens or await self._mode.count_prompt_tokens()
        reason: FinishReason = "tool_calls" if filter.sent_calls else "stop"
        if is_cut_off:
            reason = "length"
        self._report.finish = reason
        stop_string = filter.answer.stop_string
        if stop_string is not None and (key := self._context.model.engine.abilities.stop_key):
            reply_info.choice[key] = stop_string
        self._outbox.events.append(
            Finished(reason, usage, stop_string, self._cut_off_by if is_cut_off else None, reply_info)
        )
        events = self._outbox.take()
        self._report.leak = self._outbox.leaks.finish()
        await self._emit(self._index, events)

    @property
    def _tokens_spent(self) -> int:
        """The tokens of the generations that have ended."""
        return self._report.usage.completion_tokens

    @property
    def _only_reasons(self) -> bool:
        return self._mode.filter_rules.reasons_first and not self._retries

    @property
    def _uncounted_tokens(self) -> int:
        """We discard the token at which we halt a generation that was only to reason, so it is not counted."""
        return 1 if self._filter.halted and self._only_reasons else 0

    @property
    def _met_a_client_stop(self) -> bool:
        """Whether the client's own stop token or pattern ended the generation. Those end even reasoning."""
        output = self._unforced_output
        at = output.end and output.end.stopped_at
        return isinstance(at, str) or not {at, output.stop_id}.isdisjoint(self._context.extensions.stop_token_ids)

    def _tokens_left(self, running: int = 0) -> int | None:
        """Of the client's `max_tokens`, once the `running` generation's tokens are counted too."""
        limit = self._context.request.sampling.max_tokens
        return limit and max(limit - self._tokens_spent - running, 0)

    def _run_out_of_tokens(self, retry: Retry | None) -> None:
        """The turn ends in `length`, unless only an optional repair was cut off."""
        self._out_of_tokens |= not (retry and retry.fallback)

    def _add_usage(self, output: GenerationOutput) -> None:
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
            usage.completion_tokens += output.tokens - self._uncounted_tokens
        usage.reasoning_tokens = min(usage.reasoning_tokens + output.reasoning_tokens, usage.completion_tokens)
        if self._context.settings.capture:
            self._report.generations.append(output.for_capture())


def _bytes_per_token(context: RequestContext) -> int:
    request = context.request
    if request.stream and not (request.ends_with_whole_reply or context.settings.capture):
        return _BYTES_PER_TOKEN
    logprobs = 0 if request.sampling.logprobs is None else 1 + request.sampling.logprobs
    return _BYTES_PER_TOKEN + _BYTES_PER_BUFFERED_TOKEN + logprobs * _BYTES_PER_BUFFERED_LOGPROB


def _size(step: Step) -> int:
    return len(step.text) or len(step.reasoning) + sum(len(piece.arguments) for piece in step.calls) or len(step.ids)


async def _wait_for_end(stream: Stream) -> End | None:
    with suppress(TimeoutError, EngineError, StopAsyncIteration):
        last = (await asyncio.wait_for(anext(stream), _END_WAIT_SECONDS))[-1]
        return last if isinstance(last, End) else None
    return None
