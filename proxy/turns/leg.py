"""One generation, being read. A turn has one leg, or more when the model has to be made to go on."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass

from engine_adapter.contract import Generation, Step, Stream
from parsers import Session
from parsers.events import Event, IsLive
from proxy.reply import Attempt
from proxy.turns.delivery import Delivery

_USUAL_TOKEN, _LONGEST_TOKEN = 4, 32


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
        """An estimate, where there are neither ids nor a tokenizer."""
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

    def _count_text(self, characters: int, in_reasoning: bool) -> None:
        """A step is one token, unless it is too long to be."""
        tokens = 1 if characters <= _LONGEST_TOKEN else characters // _USUAL_TOKEN
        self.tokens += tokens
        if in_reasoning:
            self._count_reasoning(tokens)

    def _count_reasoning(self, tokens: int = 1) -> None:
        self.reasoning_tokens += tokens
        if self.reasoning_tokens >= self._budget:
            self.over_budget = self._delivery.halted = True
