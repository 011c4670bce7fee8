"""Raw mode: we send the prompt and read tokens. A further generation continues from the prompt and the output."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from engine_adapter import Constraint, Generation, Headers, Json, ReplyInfo, Stream, as_utf8
from parsers import GrammarSpec, answer_opener, build_outline, empty_answer, reasoning_span, still_to_write, write_calls
from proxy.extensions import Extensions
from proxy.model import Model
from proxy.prompting.codec import packed
from proxy.prompting.prompt import Prompt
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.constraint import constraint_for, first_demand
from proxy.turns.output import Output, Start
from proxy.turns.policy import Policy
from proxy.turns.retry import Retry
from proxy.turns.source import Source, written


class RawSource(Source):
    def __init__(
        self,
        model: Model,
        request: Request,
        policy: Policy,
        extensions: Extensions,
        settings: Settings,
        headers: Headers,
        prompt: Prompt,
    ) -> None:
        super().__init__(model, request, policy, extensions, settings, headers)
        self._start, self._shield = Start(prompt.text, prompt.tokens), prompt.shield
        self._abilities, self.ending = model.engine.abilities, prompt.text
        self._may_reason = model.may_reason_after(prompt.text) and not request.prefill
        self._demand = first_demand(policy, model.format) if self._abilities.constraint else None
        self._constraint: Constraint | None = None
        self._outline: Json | None = None
        if self._abilities.outline and policy.permitted and model.format.calls:
            self._outline = build_outline(model.format, {name: policy.schemas[name] for name in policy.permitted})
        if not isinstance(prompt.tokens, str):
            self.prompt_tokens = len(prompt.tokens)

    @property
    def resumes_under_schema(self) -> bool:
        return self._abilities.json_schema or self._abilities.constraint

    @property
    def may_reason(self) -> bool:
        return self._may_reason

    def attach_reply_infos(self, reply_infos: Sequence[ReplyInfo]) -> None:
        super().attach_reply_infos(reply_infos)
        if self.extensions.return_token_ids and self.model.engine.returns_ids(self.model.card):
            for reply_info in reply_infos:
                reply_info.reply["prompt_token_ids"] = list(self._start.tokens)

    async def prepare(self) -> None:
        if self._demand:
            text = self._start.text
            self._constraint = await constraint_for(self.model, self._demand, text, self._may_reason, self.budget)
            self.enforces_budget = True

    async def first(self, generation: Generation) -> tuple[Stream, Start]:
        # With tools or reasoning, a schema from the first token on would shut those out.
        if self.policy.takes_only_json and not (self._may_reason or self._constraint):
            return await self._json(self._start, generation)
        start = replace(self._start, is_json=self.policy.takes_only_json and self._constraint is not None)
        return self._complete(start, replace(generation, constraint=self._constraint))

    async def again(self, after: Output, retry: Retry, generation: Generation) -> tuple[Stream, Start]:
        start = await self._kept(after, retry)
        if retry.forces_a_call:
            return await self._call(start, retry, generation)
        if retry.goal == "json":
            return await self._json(start, generation)
        if retry.goal == "grammar":
            return self._complete(await self._at_the_answer(start), generation)
        demand = GrammarSpec(prose=True) if retry.goal == "prose" else self._demand
        return await self._under(demand, start, generation) if demand else self._complete(start, generation)

    async def _call(self, start: Start, retry: Retry, generation: Generation) -> tuple[Stream, Start]:
        format = self.model.format
        start = await self._extended(start, empty_answer(format, start.text))
        if self._abilities.constraint and retry.is_constrained:
            if retry.earlier:
                start = await self._extended(start, write_calls(format, written(retry, self._shield)) + "\n")
            demand = GrammarSpec(self.candidates(retry), parallel=self.policy.parallel and retry.goal == "call")
            return await self._under(demand, start, generation)
        forcing, generation = await self.forced(retry, self._shield, generation)
        tokens = (await self._extended(start, forcing.lead)).tokens
        return self._complete(replace(start, tokens=tokens, forcing=forcing), generation)

    async def _json(self, start: Start, generation: Generation) -> tuple[Stream, Start]:
        if self._abilities.constraint:
            demand = GrammarSpec(answer_schema=self.policy.answer_schema)
            return await self._under(demand, replace(start, is_json=True), generation)
        start = await self._at_the_answer(start)
        if not self._abilities.json_schema:
            return self._complete(start, generation)
        return self._complete(replace(start, is_json=True), await self.under_answer_schema(generation))

    async def _at_the_answer(self, start: Start) -> Start:
        """A prompt after which a server binds a grammar at once."""
        span = reasoning_span(self.model.format)
        if span and self._abilities.waits_for_reasoning and self.model.may_reason_after(start.text):
            start = await self._extended(start, span.opener + span.closer)
        return await self._extended(start, answer_opener(self.model.format, start.text))

    async def _under(self, demand: GrammarSpec, start: Start, generation: Generation) -> tuple[Stream, Start]:
        constraint = await constraint_for(self.model, demand, start.text, may_reason=False, budget=None)
        return self._complete(start, replace(generation, constraint=constraint))

    def _complete(self, start: Start, generation: Generation) -> tuple[Stream, Start]:
        stream = self.model.engine.complete(start.tokens, replace(generation, outline=self._outline))
        return stream, replace(start, is_constrained=generation.has_our_constraint)

    async def _kept(self, output: Output, retry: Retry) -> Start:
        """The output's prompt and as much of the output as stands, with reasoning closed."""
        text, span = "".join(output.pieces), reasoning_span(self.model.format)
        end = len(text) if output.in_reasoning else output.session.reasoning_end
        if span is None or end is None or (retry.goal == "repair" and retry.start > end):
            kept, closer = text[: max(retry.start, 0)], ""
        elif text.startswith(marker := span.closer.strip(), end := max(end, 0)):
            kept, closer = text[: end + len(marker)], span.closer.partition(marker)[2]
        else:
            kept, closer = text[:end].rstrip(), span.closer
        closer = closer if self._abilities.constraint else retry.closer(closer)
        start, length = self._with_own_ids(output, len(kept))
        return await self._extended(start, self._shielded(output, length, len(kept)) + closer)

    def _shielded(self, output: Output, start: int, end: int) -> str:
        """Part of the output, to be tokenised again. Control tokens that the model spelled, as in a quotation of the
        request, stay spelled."""
        markers, offset, parts = set(self.model.codec.vocabulary.markers.values()), 0, []
        for is_marker, pieces in groupby(output.pieces, markers.__contains__):
            run = "".join(pieces)
            if part := run[max(start - offset, 0) : max(end - offset, 0)]:
                parts.append(part if is_marker else self._shield(part))
            offset += len(run)
        return "".join(parts)

    def _with_own_ids(self, output: Output, most: int) -> tuple[Start, int]:
        """The prompt and the whole tokens among the output's first `most` characters, and their length in characters.

        The model's own ids keep the server's cache, and keep a spelled marker spelled.
        """
        text, tokens = output.start.text, output.start.tokens
        if isinstance(tokens, str) or not (output.ids and self.model.codec.exact):
            return Start(text, tokens), 0
        length = count = 0
        for seen, piece in enumerate(output.pieces, 1):
            if length + len(piece) > most:
                break
            if piece:  # An id with no text yet is part of a character, and is kept only with the rest of it.
                length, count = length + len(piece), seen
        return Start(text + "".join(output.pieces[:count]), tokens + array("I", output.ids[:count])), length

    async def _extended(self, start: Start, text: str) -> Start:
        if not (text := still_to_write(self.model.format, start.text, text)):
            return start
        more = await self.model.codec.encode(as_utf8(text), self.headers, continues=True)
        return Start(start.text + text, start.tokens + packed(more))  # type: ignore[operator]  # Both are text, or ids.
