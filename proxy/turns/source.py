"""Where a turn gets its generations from. A source knows how to reach the model; the turn knows when to."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from engine_adapter.contract import Generation, Headers, Json, Stream
from parsers.writing.forcing import Forcing, force_call
from parsers.writing.layout import WrittenCall
from parsers.writing.schemas import expressible
from proxy.json_text import loads_utf8
from proxy.model import Model
from proxy.prompting.shield import Shield, shield_json
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.filter import Leeway
from proxy.turns.output import Output, Start
from proxy.turns.policy import Policy
from proxy.turns.retry import Retry

_CONSTRAINTS = {"structured_outputs", "grammar", "json_schema", "regex", "ebnf"}
"""A client's own, in the servers' words. A server takes one constraint at a time."""
_FOR_ONE_GENERATION = {"min_tokens", "rid", "kv_transfer_params"}


class Source(ABC):
    """Starts the generations of one request, for all of its choices."""

    prompt_tokens = 0
    enforces_budget = False

    def __init__(self, model: Model, request: Request, policy: Policy, settings: Settings, headers: Headers) -> None:
        self.model, self.request, self.policy, self.settings, self.headers = model, request, policy, settings, headers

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
        return Leeway(holds, self.resumes_under_schema, policy.preamble_tokens)

    def generation(self, index: int, max_tokens: int | None, retry: Retry | None) -> Generation:
        """A free one."""
        request, policy, seed = self.request, self.policy, self.request.sampling.seed
        tries = 1 + retry.is_second_try if retry and retry.forces_a_call else 0
        # Each choice, and each further try, needs a seed of its own to say something else.
        if seed is not None and (index or tries):
            seed = (seed + index + 1000 * tries) % 2**31
        may_be_cut_short = request.stop or not policy.takes_any_text or request.reasoning_budget is not None
        return Generation(
            self.model.card,
            replace(request.sampling, max_tokens=max_tokens, seed=seed),
            stop_ids=self.model.codec.vocabulary.stop_ids,
            markers=self.model.kept_markers,
            streams=bool(request.stream or may_be_cut_short),
            extra=_without(request.extra, _FOR_ONE_GENERATION) if retry else request.extra,
            headers=self.headers,
        )

    async def under_answer_schema(self, generation: Generation) -> Generation:
        assert self.policy.answer_schema is not None
        return _bound(generation, await asyncio.to_thread(expressible, self.policy.answer_schema), None)

    async def forced(self, retry: Retry, shield: Shield, generation: Generation) -> tuple[Forcing, Generation]:
        """The opening of a call, and the generation that holds the model to the rest of it as far as the server can."""
        abilities, tools = self.model.engine.abilities, self.candidates(retry)
        if len(tools) == 1:
            tools = {shield(name): schema for name, schema in tools.items()}
        takes = (retry.is_constrained and ability for ability in (abilities.json_schema, abilities.grammar))
        forcing = await asyncio.to_thread(force_call, self.model.format, tools, written(retry, shield), *takes)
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
    return replace(generation, json_schema=schema, grammar=grammar, extra=_without(generation.extra, _CONSTRAINTS))


def _without(fields: Mapping[str, Any], names: set[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
