"""Raw mode: we send the prompt and read tokens. A retry sends the prompt again, with the kept output after it."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from engine_adapter import Constraint, Generation, Json, ReplyInfo, as_utf8
from parsers import GrammarSpec, answer_opener, build_outline, empty_answer, reasoning_span, still_to_write, write_calls
from proxy.prompting.codec import packed
from proxy.prompting.prompt import Prompt
from proxy.turns.constraint import constraint_for, first_grammar_spec
from proxy.turns.mode import Mode, RequestContext, StartedGeneration, earlier_calls
from proxy.turns.output import GenerationOutput, GenerationStart
from proxy.turns.retry import Retry


class RawMode(Mode):
    """Starts generations on the engine's completions route.

    The bundled engine is constrained from the start. Any other server runs free, and only a retry is constrained.
    """

    def __init__(self, context: RequestContext, prompt: Prompt) -> None:
        super().__init__(context)
        model, policy = context.model, context.policy
        self._abilities = model.engine.abilities
        self._first_start, self._shield = GenerationStart(prompt.text, prompt.tokens), prompt.shield
        self.prompt_ending = prompt.text
        if not isinstance(prompt.tokens, str):
            self.prompt_tokens = len(prompt.tokens)
        self._may_reason = model.may_reason_after(prompt.text) and not context.request.prefill
        self._first_spec = first_grammar_spec(policy, model.format) if self._abilities.constraint else None
        self._first_constraint: Constraint | None = None
        self._outline: Json | None = None
        if self._abilities.outline and policy.permitted and model.format.calls:
            self._outline = build_outline(model.format, {name: policy.schemas[name] for name in policy.permitted})

    @property
    def resumes_under_schema(self) -> bool:
        return self._abilities.json_schema or self._abilities.constraint

    @property
    def may_reason(self) -> bool:
        return self._may_reason

    def attach_reply_infos(self, reply_infos: Sequence[ReplyInfo]) -> None:
        super().attach_reply_infos(reply_infos)
        if self.context.extensions.return_token_ids and self.model.engine.returns_ids(self.model.card):
            for reply_info in reply_infos:
                reply_info.reply["prompt_token_ids"] = list(self._first_start.tokens)

    async def prepare(self) -> None:
        if self._first_spec:
            self._first_constraint = await constraint_for(
                self.model, self._first_spec, self.prompt_ending, self._may_reason, self.reasoning_budget
            )
            self.engine_enforces_budget = True

    async def start_first(self, generation: Generation) -> StartedGeneration:
        constraint, only_json = self._first_constraint, self.policy.answers_only_in_json
        # A schema from the first token on is right only where the model can neither call nor reason.
        if only_json and not (self._may_reason or constraint):
            return await self._start_json(self._first_start, generation)
        start = replace(self._first_start, is_json=only_json and constraint is not None)
        return self._complete(start, replace(generation, constraint=constraint))

    async def start_retry(self, after: GenerationOutput, retry: Retry, generation: Generation) -> StartedGeneration:
        start = await self._prompt_with_kept_output(after, retry)
        if retry.forces_a_call:
            return await self._start_forced_call(start, retry, generation)
        if retry.goal == "json":
            return await self._start_json(start, generation)
        if retry.goal == "grammar":
            return self._complete(await self._open_answer(start), generation)
        if spec := GrammarSpec(prose=True) if retry.goal == "prose" else self._first_spec:
            return await self._start_constrained(spec, start, generation)
        return self._complete(start, generation)

    async def _start_forced_call(
        self, start: GenerationStart, retry: Retry, generation: Generation
    ) -> StartedGeneration:
        format = self.model.format
        start = await self._append(start, empty_answer(format, start.text))
        if self._abilities.constraint and retry.is_constrained:
            if retry.earlier:
                start = await self._append(start, write_calls(format, earlier_calls(retry, self._shield)) + "\n")
            spec = GrammarSpec(self.offered_tools(retry), parallel=self.policy.parallel and retry.goal == "call")
            return await self._start_constrained(spec, start, generation)
        prefix, generation = await self.with_call_prefix(retry, self._shield, generation)
        tokens = (await self._append(start, prefix.lead)).tokens
        return self._complete(replace(start, tokens=tokens, call_prefix=prefix), generation)

    async def _start_json(self, start: GenerationStart, generation: Generation) -> StartedGeneration:
        if self._abilities.constraint:
            spec = GrammarSpec(answer_schema=self.policy.answer_schema)
            return await self._start_constrained(spec, replace(start, is_json=True), generation)
        start = await self._open_answer(start)
        if not self._abilities.json_schema:
            return self._complete(start, generation)
        return self._complete(replace(start, is_json=True), await self.with_answer_schema(generation))

    async def _start_constrained(
        self, spec: GrammarSpec, start: GenerationStart, generation: Generation
    ) -> StartedGeneration:
        constraint = await constraint_for(self.model, spec, start.text, may_reason=False, budget=None)
        return self._complete(start, replace(generation, constraint=constraint))

    def _complete(self, start: GenerationStart, generation: Generation) -> StartedGeneration:
        stream = self.model.engine.complete(start.tokens, replace(generation, outline=self._outline))
        return stream, replace(start, is_constrained=generation.has_our_constraint)

    async def _open_answer(self, start: GenerationStart) -> GenerationStart:
        """Extend the prompt up to the answer, so that the server applies a grammar from the next token."""
        span = reasoning_span(self.model.format)
        if span and self._abilities.waits_for_reasoning and self.model.may_reason_after(start.text):
            start = await self._append(start, span.opener + span.closer)
        return await self._append(start, answer_opener(self.model.format, start.text))

    async def _prompt_with_kept_output(self, output: GenerationOutput, retry: Retry) -> GenerationStart:
        """A repair keeps the output before the section with the bad call. Other retries keep only the reasoning."""
        text, span = "".join(output.pieces), reasoning_span(self.model.format)
        end = len(text) if output.in_reasoning else output.session.reasoning_end
        if span is None or end is None or (retry.goal == "repair" and retry.start > end):
            kept, closer = text[: max(retry.start, 0)], ""
        elif text.startswith(marker := span.closer.strip(), end := max(end, 0)):
            # The model closed its reasoning itself, so only the whitespace after the marker is ours to write.
            kept, closer = text[: end + len(marker)], span.closer.partition(marker)[2]
        else:
            kept, closer = text[:end].rstrip(), span.closer
        if not self._abilities.constraint:
            closer = retry.trim_closer(closer)
        start, length = self._prompt_with_output_ids(output, len(kept))
        return await self._append(start, self._shield_output(output, length, len(kept)) + closer)

    def _prompt_with_output_ids(self, output: GenerationOutput, max_length: int) -> tuple[GenerationStart, int]:
        """The prompt and as many output tokens as fit in `max_length` characters, and the length of those tokens.

        Reusing the model's own ids keeps the server's cache valid, and keeps a spelled-out marker in ordinary tokens.
        """
        text, tokens = output.start.text, output.start.tokens
        if isinstance(tokens, str) or not (output.ids and self.model.codec.has_tokenizer):
            return GenerationStart(text, tokens), 0
        length = count = 0
        for seen, piece in enumerate(output.pieces, 1):
            if length + len(piece) > max_length:
                break
            if piece:  # An id with no text yet is part of a character, and is kept only with the rest of it.
                length, count = length + len(piece), seen
        return GenerationStart(text + "".join(output.pieces[:count]), tokens + array("I", output.ids[:count])), length

    def _shield_output(self, output: GenerationOutput, start: int, end: int) -> str:
        """Part of the output, ready to be tokenised again. A control token that the model only spelled stays text."""
        markers = set(self.model.codec.vocabulary.markers.values())
        offset, parts = 0, []
        for is_marker, pieces in groupby(output.pieces, markers.__contains__):
            text = "".join(pieces)
            if part := text[max(start - offset, 0) : max(end - offset, 0)]:
                parts.append(part if is_marker else self._shield(part))
            offset += len(text)
        return "".join(parts)

    async def _append(self, start: GenerationStart, text: str) -> GenerationStart:
        if not (text := still_to_write(self.model.format, start.text, text)):
            return start
        more = packed(await self.model.codec.encode(as_utf8(text), self.context.headers, continues=True))
        return GenerationStart(start.text + text, start.tokens + more)  # type: ignore[operator]  # Both are text, or ids.
