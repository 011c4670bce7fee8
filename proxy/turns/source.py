"""Where a turn gets its generations from. A source knows how to reach the model; the turn knows when to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from engine_adapter import (
    CONSTRAINTS,
    Generation,
    Headers,
    Json,
    ReplyInfo,
    Stream,
    for_one_generation,
    loads_utf8,
    own_constraint,
    without,
)
from parsers import CallPrefix, WrittenCall, expressible_schema, force_call, reasoning_span
from proxy.extensions import Extensions
from proxy.model import Model
from proxy.offload import in_thread
from proxy.prompting.shield import Shield, shield_json
from proxy.request import Request
from proxy.settings import Settings
from proxy.tracing import propagated
from proxy.turns.filter import Leeway
from proxy.turns.output import Output, Start
from proxy.turns.policy import Policy
from proxy.turns.retry import Retry
from proxy.turns.server_stops import with_stops


class Source(ABC):
    """Starts the generations of one request, for all of its choices."""

    prompt_tokens = 0
    ending = ""
    """The end of the prompt, which says how the turn begins."""
    enforces_budget = False

    def __init__(
        self,
        model: Model,
        request: Request,
        policy: Policy,
        extensions: Extensions,
        settings: Settings,
        headers: Headers,
    ) -> None:
        self.model, self.request, self.policy, self.extensions = model, request, policy, extensions
        self.settings, self.headers = settings, headers
        self.reply_infos: Sequence[ReplyInfo] = ()

    def attach_reply_infos(self, reply_infos: Sequence[ReplyInfo]) -> None:
        """One for each choice."""
        self.reply_infos = reply_infos

    @abstractmethod
    async def prepare(self) -> None:
        """The work that all choices share."""

    @abstractmethod
    async def first(self, generation: Generation) -> tuple[Stream, Start]: ...

    @abstractmethod
    async def again(self, after: Output, retry: Retry, generation: Generation) -> tuple[Stream, Start]: ...

    @property
    @abstractmethod
    def resumes_under_schema(self) -> bool:
        """Whether `again` can keep the reasoning and bind the output schema after it."""

    @property
    @abstractmethod
    def may_reason(self) -> bool:
        """Whether the first generation may begin with reasoning."""

    async def late_count(self) -> int:
        """The prompt's length, for a turn whose generation we cut short before the server had said it."""
        return 0

    @property
    def budget(self) -> int | None:
        context = self.model.card.context_length
        return self.policy.reasoning_budget(self.request.sampling.max_tokens, context and context - self.prompt_tokens)

    @cached_property
    def leeway(self) -> Leeway:
        policy, server_holds = self.policy, self.model.card.holds_tools
        holds = policy.strict_tools or server_holds == "all" or (server_holds == "required" and policy.required)
        return Leeway(holds, self.resumes_under_schema, policy.preamble_tokens, self._defers_own_constraint())

    def _defers_own_constraint(self) -> bool:
        """No server can be trusted to keep a client's grammar off the reasoning, so it binds a second generation.

        A grammar that spells the end of reasoning, as text or by its id, was written for the whole turn.
        """
        constraint, span = own_constraint(self.request.extra), reasoning_span(self.model.format)
        if not (constraint and span and self.may_reason and self.resumes_under_schema):
            return False
        closer, markers = span.closer.strip(), self.model.codec.vocabulary.markers
        spellings = [closer, *(f"<[{id}]>" for id, text in markers.items() if text == closer)]
        return not any(spelling in str(constraint) for spelling in spellings)

    def generation(self, index: int, max_tokens: int | None, retries: Sequence[Retry]) -> Generation:
        """One with no constraint of ours. It serves the last of `retries`, or is the first."""
        request, policy, seed = self.request, self.policy, self.request.sampling.seed
        retry = retries[-1] if retries else None
        tries = 1 + retry.is_second_try if retry and retry.forces_a_call else 0
        # Each choice, and each further try, needs a seed of its own to say something else.
        if seed is not None and (index or tries):
            seed = (seed + index + 1000 * tries) % 2**31
        extra = self.extensions.for_the_server(for_one_generation(request.extra, index, bool(retry)))
        only_reasons = self.leeway.only_reasons and not retry
        may_be_cut_short = request.stop or not policy.takes_any_text or request.reasoning_budget is not None
        generation = Generation(
            self.model.card,
            replace(request.sampling, max_tokens=max_tokens, seed=seed),
            stop_ids=self.model.codec.vocabulary.stop_ids,
            markers=self.model.kept_markers,
            streams=bool(request.stream or may_be_cut_short or only_reasons),
            interval=1 if may_be_cut_short or only_reasons else self._interval(),
            extra=without(extra, *CONSTRAINTS) if only_reasons else extra,
            headers=propagated(self.headers),
            reply_info=self.reply_infos[index],
        )
        if not request.stop or (retry and retry.forces_a_call):
            return generation
        may_write_more = policy.shown_tools or (self.may_reason and not retry)
        return with_stops(generation, tuple(request.stop), self.model, writes_only_an_answer=not may_write_more)

    def _interval(self) -> int:
        if self.settings.pacing == "off" or self.request.extra.get("stream_interval") is not None:
            return 1
        return self.model.pacer.interval(self.request.stream)

    async def under_answer_schema(self, generation: Generation) -> Generation:
        assert self.policy.answer_schema is not None
        schema, request = await in_thread(partial(expressible_schema, self.policy.answer_schema)), self.request
        may_be_cut_short = generation.streams and (request.stream or request.stop)
        return replace(_bound(generation, schema, None), streams=bool(may_be_cut_short))

    async def forced(self, retry: Retry, shield: Shield, generation: Generation) -> tuple[CallPrefix, Generation]:
        """The opening of a call, and the generation that holds the model to the rest of it as far as the server can."""
        abilities, tools = self.model.engine.abilities, self.candidates(retry)
        if len(tools) == 1:
            tools = {shield(name): schema for name, schema in tools.items()}
        takes = (retry.is_constrained and ability for ability in (abilities.json_schema, abilities.grammar))
        forcing = await in_thread(partial(force_call, self.model.format, tools, written(retry, shield), *takes))
        return forcing, _bound(generation, forcing.schema, forcing.grammar)

    def candidates(self, retry: Retry) -> dict[str, Json]:
        permitted = self.policy.permitted
        names = [retry.tool] if retry.tool is not None and retry.tool in permitted else permitted
        return {name: self.policy.schemas[name] for name in names}


def written(retry: Retry, shield: Shield) -> list[WrittenCall]:
    return [(shield(call.name), shield_json(loads_utf8(call.arguments), shield)) for call in retry.earlier]


def _bound(generation: Generation, schema: Json | None, grammar: str | None) -> Generation:
    if schema is None and grammar is None:
        return generation
    return replace(generation, json_schema=schema, grammar=grammar, extra=without(generation.extra, *CONSTRAINTS))
