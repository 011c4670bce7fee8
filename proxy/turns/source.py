"""Where a turn gets its generations from. A source knows how to reach the model; the turn knows when to."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from engine_adapter.contract import Constraint, Generation, Headers, Json, Step, Stream
from parsers import Session
from parsers.draft import IsLive
from parsers.events import Call, Event
from parsers.forcing import Forcing, force_call
from parsers.layout import WrittenCall
from proxy.json_text import loads_utf8
from proxy.model import Model
from proxy.prompting.shield import Shield, shield_json
from proxy.reply import Attempt
from proxy.request import Request
from proxy.settings import Settings
from proxy.turns.policy import Policy


@dataclass(frozen=True)
class Goal:
    """What a further generation is for."""

    kind: Literal["call", "repair", "answer", "words"]
    """`repair` writes one call again. `answer` closes reasoning, and then leaves the model to the request's rules.
    `words` is an answer that cannot begin as a call does, which takes an engine with a constraint."""
    name: str | None = None
    start: int = 0
    """For a repair: where the call's run began in the output, and the sound calls before it there."""
    earlier: Sequence[Call] = ()
    second_try: bool = False

    def written(self, shield: Shield) -> list[WrittenCall]:
        return [(shield(call.name), shield_json(loads_utf8(call.arguments), shield)) for call in self.earlier]


@dataclass(frozen=True)
class Allowance:
    """What one generation may use."""

    index: int
    max_tokens: int | None
    is_live: IsLive


class Leg(ABC):
    """One generation, being read."""

    stream: Stream
    session: Session
    record: Attempt
    constrained = False
    """A grammar or a schema holds the model to what the request demands."""
    tokens = 0
    """As far as they can be counted: without ids, a step counts as one."""
    counts_ids = False
    stopped = False
    """A stop token came."""

    @abstractmethod
    def read(self, step: Step) -> Iterator[list[Event]]:
        """The events of each token in turn."""

    @abstractmethod
    def finalize(self, finish: str) -> list[Event]: ...

    @property
    def in_reasoning(self) -> bool:
        return self.session.in_reasoning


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

    def generation(
        self,
        allowance: Allowance,
        constraint: Constraint | None = None,
        json_schema: Json | None = None,
        tries: int = 0,
    ) -> Generation:
        sampling, seed = self.request.sampling, self.request.sampling.seed
        # Each choice, and each further try, needs a seed of its own to say something else.
        seed = (
            seed if seed is None or not (allowance.index or tries) else (seed + allowance.index + 1000 * tries) % 2**31
        )
        return Generation(
            self.model.card,
            replace(sampling, max_tokens=allowance.max_tokens, seed=seed),
            stop_ids=self.model.codec.vocabulary.stop_ids,
            markers=self.model.kept_markers,
            constraint=constraint,
            json_schema=json_schema,
            extra=self.request.extra,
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
