"""One generation, being read. A turn has one leg, or more when the model has to be made to go on."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass

from engine_adapter.contract import Generation, Step, Stream
from parsers import Session
from parsers.draft import IsLive
from parsers.events import Event
from proxy.reply import Attempt
from proxy.turns.delivery import Delivery


@dataclass(frozen=True)
class Allowance:
    """What one generation may use, and where its events go."""

    index: int
    max_tokens: int | None
    reasoning_budget: int | None
    is_live: IsLive
    delivery: Delivery


class Leg(ABC):
    session: Session

    def __init__(self, stream: Stream, generation: Generation, allowance: Allowance, prompt: str) -> None:
        self.stream, self.record = stream, Attempt(prompt)
        self.constrained = generation.constraint is not None or generation.json_schema is not None
        """A grammar or a schema holds the model to what the request demands."""
        self.tokens = self.reasoning_tokens = 0
        """Without ids, a step counts as one."""
        self.counts_ids = False
        self.stopped = False
        """A stop token came."""
        self._delivery, self._is_live = allowance.delivery, allowance.is_live
        self._budget = sys.maxsize if allowance.reasoning_budget is None else allowance.reasoning_budget
        self.over_budget = False

    @abstractmethod
    def read(self, step: Step) -> None:
        """Hand each token's events to the delivery, until a token stops the turn or the delivery halts it."""

    @abstractmethod
    def finalize(self, finish: str) -> list[Event]: ...

    def _count_reasoning(self) -> None:
        self.reasoning_tokens += 1
        if self.reasoning_tokens >= self._budget:
            self.over_budget = self._delivery.halted = True
