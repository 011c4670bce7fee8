"""Where a turn gets its generations from. A source knows how to reach the model; the turn knows when to."""

from abc import ABC, abstractmethod
from dataclasses import replace

from engine_adapter.contract import Constraint, Generation, Headers, Json
from parsers.writing.forcing import Forcing, force_call
from proxy.model import Model
from proxy.prompting.shield import Shield
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.goal import Goal
from proxy.turns.leg import Allowance, Leg
from proxy.turns.policy import Policy

_CONSTRAINTS = {"structured_outputs", "grammar", "json_schema", "regex", "ebnf"}
"""A client's own, in the servers' words. A server takes one constraint at a time."""


class Source(ABC):
    prompt_tokens = 0
    enforces_budget = False

    def __init__(self, model: Model, request: Request, policy: Policy, settings: Settings, headers: Headers) -> None:
        self.model, self.request, self.policy, self.settings, self.headers = model, request, policy, settings, headers

    @property
    def budget(self) -> int | None:
        context = self.model.card.context_length
        return self.policy.reasoning_budget(self.request.sampling.max_tokens, context and context - self.prompt_tokens)

    @abstractmethod
    async def prepare(self) -> None:
        """The work that all choices share."""

    @abstractmethod
    async def first(self, allowance: Allowance) -> Leg: ...

    @abstractmethod
    async def again(self, after: Leg, goal: Goal, allowance: Allowance) -> Leg:
        """Generate from what `after` wrote."""

    async def late_count(self) -> int:
        """The prompt's length, for a turn whose generation we cut short before the server had said it."""
        return 0

    def generation(
        self,
        allowance: Allowance,
        constraint: Constraint | None = None,
        json_schema: Json | None = None,
        tries: int = 0,
    ) -> Generation:
        sampling, seed, extra = self.request.sampling, self.request.sampling.seed, self.request.extra
        # Each choice, and each further try, needs a seed of its own to say something else.
        if seed is not None and (allowance.index or tries):
            seed = (seed + allowance.index + 1000 * tries) % 2**31
        return Generation(
            self.model.card,
            replace(sampling, max_tokens=allowance.max_tokens, seed=seed),
            stop_ids=self.model.codec.vocabulary.stop_ids,
            markers=self.model.kept_markers,
            constraint=constraint,
            json_schema=json_schema,
            extra=extra if json_schema is None else {key: extra[key] for key in extra.keys() - _CONSTRAINTS},
            headers=self.headers,
        )

    def candidates(self, goal: Goal) -> dict[str, Json]:
        names = [goal.name] if goal.name in self.policy.permitted else self.policy.permitted
        return {name: self.policy.schemas[name] for name in names if name}

    def forcing(self, goal: Goal, shield: Shield, with_schema: bool = True) -> Forcing:
        """The first try leaves the choice of tool to the model."""
        candidates = self.candidates(goal if goal.second_try else replace(goal, name=None))
        if len(candidates) == 1:
            candidates = {shield(name): schema for name, schema in candidates.items()}
        with_schema &= self.model.engine.abilities.json_schema
        return force_call(self.model.format, candidates, goal.written(shield), with_schema)
