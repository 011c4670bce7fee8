"""How a request's generations are started: in raw mode or in chat mode. The turn decides when one is needed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from engine_adapter import (
    CONSTRAINT_FIELDS,
    Generation,
    Headers,
    Json,
    ReplyInfo,
    Stream,
    client_constraint,
    for_one_generation,
    loads_utf8,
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
from proxy.turns.filter import FilterRules
from proxy.turns.output import GenerationOutput, GenerationStart
from proxy.turns.policy import Policy
from proxy.turns.retry import Retry
from proxy.turns.server_stops import with_stops

StartedGeneration = tuple[Stream, GenerationStart]


@dataclass(frozen=True)
class RequestContext:
    """A request, with all that the gateway has worked out for it. Its choices share one."""

    model: Model
    request: Request
    policy: Policy
    extensions: Extensions
    settings: Settings
    headers: Headers


class Mode(ABC):
    """Starts the generations of one request, for all of its choices."""

    prompt_tokens = 0
    """Zero where only the server can count them."""
    prompt_ending = ""
    """The end of the prompt, which shows whether the turn begins inside reasoning."""
    engine_enforces_budget = False

    def __init__(self, context: RequestContext) -> None:
        self.context = context
        self.model, self.request, self.policy = context.model, context.request, context.policy
        self.reply_infos: Sequence[ReplyInfo] = ()

    def attach_reply_infos(self, reply_infos: Sequence[ReplyInfo]) -> None:
        """Take one for each choice, for the adapter to fill in."""
        self.reply_infos = reply_infos

    @abstractmethod
    async def prepare(self) -> None:
        """Do the work that all choices share."""

    @abstractmethod
    async def start_first(self, generation: Generation) -> StartedGeneration: ...

    @abstractmethod
    async def start_retry(self, after: GenerationOutput, retry: Retry, generation: Generation) -> StartedGeneration: ...

    @property
    @abstractmethod
    def resumes_under_schema(self) -> bool:
        """Whether a retry can keep the reasoning and write the answer under the output schema."""

    @property
    @abstractmethod
    def may_reason(self) -> bool:
        """Whether the first generation may begin with reasoning."""

    async def count_prompt_tokens(self) -> int:
        """For a turn whose generation we closed before the server had reported its usage."""
        return 0

    @property
    def reasoning_budget(self) -> int | None:
        context_length = self.model.card.context_length
        room = context_length and context_length - self.prompt_tokens
        return self.policy.reasoning_budget(self.request.sampling.max_tokens, room)

    @cached_property
    def filter_rules(self) -> FilterRules:
        policy, server_enforces = self.policy, self.model.card.enforced_calls
        # A schema that the server's own chat route would enforce is enforced through us too.
        as_directly = server_enforces == "all" or (server_enforces == "required" and policy.required)
        return FilterRules(policy.strict_tools or as_directly, self.resumes_under_schema, self._reasons_first())

    def _reasons_first(self) -> bool:
        """Whether the client's own grammar waits for a second generation. A server might apply it to the reasoning.

        A grammar that spells the end of reasoning, as text or by its id, was written for the whole turn.
        """
        constraint, span = client_constraint(self.request.extra), reasoning_span(self.model.format)
        if not (constraint and span and self.may_reason and self.resumes_under_schema):
            return False
        closer, markers = span.closer.strip(), self.model.codec.vocabulary.markers
        spellings = [closer, *(f"<[{id}]>" for id, text in markers.items() if text == closer)]
        return not any(spelling in str(constraint) for spelling in spellings)

    def generation(self, index: int, max_tokens: int | None, retries: Sequence[Retry]) -> Generation:
        """The parameters of a choice's first generation or of its latest retry, before we add a constraint."""
        request, policy = self.request, self.policy
        retry = retries[-1] if retries else None
        extra = self.context.extensions.for_the_server(for_one_generation(request.extra, index, bool(retry)))
        only_reasons = self.filter_rules.reasons_first and not retry
        # We must see each token as it comes if any of them could make us end the generation.
        may_be_interrupted = (
            request.stop or only_reasons or not policy.accepts_any_text or request.reasoning_budget is not None
        )
        generation = Generation(
            self.model.card,
            replace(request.sampling, max_tokens=max_tokens, seed=_seed_for(request.sampling.seed, index, retry)),
            stop_ids=self.model.codec.vocabulary.stop_ids,
            markers=self.model.kept_markers,
            streams=bool(request.stream or may_be_interrupted),
            interval=1 if may_be_interrupted else self._tokens_per_event(),
            extra=without(extra, *CONSTRAINT_FIELDS) if only_reasons else extra,
            headers=propagated(self.context.headers),
            reply_info=self.reply_infos[index],
        )
        if not request.stop or (retry and retry.forces_a_call):
            return generation
        may_call_or_reason = policy.shown_tools or (self.may_reason and not retry)
        return with_stops(generation, tuple(request.stop), self.model, writes_only_an_answer=not may_call_or_reason)

    def _tokens_per_event(self) -> int:
        if self.context.settings.pacing == "off" or self.request.extra.get("stream_interval") is not None:
            return 1
        return self.model.pacer.interval(self.request.stream)

    async def with_answer_schema(self, generation: Generation) -> Generation:
        assert self.policy.answer_schema is not None
        schema = await in_thread(partial(expressible_schema, self.policy.answer_schema))
        # Under the schema, only a stop string can make us end the generation.
        streams = generation.streams and (self.request.stream or self.request.stop)
        return replace(_constrained(generation, schema, None), streams=bool(streams))

    async def with_call_prefix(
        self, retry: Retry, shield: Shield, generation: Generation
    ) -> tuple[CallPrefix, Generation]:
        """Force a call: write its opening for the model, and constrain the rest as far as the server can."""
        abilities, tools = self.model.engine.abilities, self.offered_tools(retry)
        if len(tools) == 1:  # Its name goes into the prompt.
            tools = {shield(name): schema for name, schema in tools.items()}
        takes_schema = retry.is_constrained and abilities.json_schema
        takes_grammar = retry.is_constrained and abilities.grammar
        earlier = earlier_calls(retry, shield)
        prefix = await in_thread(partial(force_call, self.model.format, tools, earlier, takes_schema, takes_grammar))
        return prefix, _constrained(generation, prefix.schema, prefix.grammar)

    def offered_tools(self, retry: Retry) -> dict[str, Json]:
        """The schema of each tool that a forced call may go to."""
        permitted = self.policy.permitted
        names = [retry.tool] if retry.tool is not None and retry.tool in permitted else permitted
        return {name: self.policy.schemas[name] for name in names}


def earlier_calls(retry: Retry, shield: Shield) -> list[WrittenCall]:
    """The valid calls that go into the prompt before a repaired one."""
    return [(shield(call.name), shield_json(loads_utf8(call.arguments), shield)) for call in retry.earlier]


def _seed_for(seed: int | None, index: int, retry: Retry | None) -> int | None:
    """Each choice and each forced call needs a seed of its own, or it would repeat the output of another."""
    offset = index
    if retry and retry.forces_a_call:
        offset += 2000 if retry.follows_a_failed_force else 1000
    return (seed + offset) % 2**31 if seed is not None and offset else seed


def _constrained(generation: Generation, schema: Json | None, grammar: str | None) -> Generation:
    """A server takes one constraint at a time, so ours replaces the client's."""
    if schema is None and grammar is None:
        return generation
    return replace(generation, json_schema=schema, grammar=grammar, extra=without(generation.extra, *CONSTRAINT_FIELDS))
