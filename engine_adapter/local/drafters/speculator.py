"""Chooses which drafter drafts for each sequence, and how many tokens.

A token is drafted only while its chance of being accepted is worth the row that it adds to everyone's step. Chances are
learnt for each sequence and drafter, and drift back to the prior, so a drafter that was dropped is tried again. No
clock is read: the same requests give the same steps.
"""

import math
from array import array
from dataclasses import dataclass
from itertools import takewhile

from engine_adapter.local.cache.pages import Ids, PageManager
from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.metrics import EngineMetrics
from engine_adapter.local.runners.base import Chunk, RunnerOutput, StepLimits
from engine_adapter.local.sequence import Sequence, SequenceUpdate

DECAY_PER_STEP = 0.97
"""How much of its weight an observation keeps after each step."""
PRIOR_WEIGHT = 2
"""A drafter's prior counts as this many observed tokens."""


@dataclass(slots=True)
class AcceptanceRecord:
    """How many of one drafter's tokens were accepted for one sequence, and how many were checked. Both decay."""

    hits: float = 0.0
    trials: float = 0.0


class Speculator:
    """Asks the drafters in order, and takes the first draft that each sequence gets."""

    def __init__(
        self, drafters: list[Drafter], max_tokens: int, limits: StepLimits, pages: PageManager, metrics: EngineMetrics
    ) -> None:
        self.drafters, self._max_tokens = drafters, max_tokens
        self._limits, self._pages, self._metrics = limits, pages, metrics
        self._records: dict[Drafter, dict[Sequence, AcceptanceRecord]] = {drafter: {} for drafter in drafters}
        self._drafts: dict[Sequence, tuple[Drafter, Ids]] = {}

    def draft(self, sequences: list[Sequence]) -> dict[Sequence, Ids]:
        """A draft, perhaps empty, for each sequence, in order."""
        self._drafts = {}
        load = len(sequences) / self._limits.doubling_rows
        max_tokens = min(self._max_tokens, self._limits.max_rows // max(len(sequences), 1) - 1)
        for drafter in self.drafters:
            wanted = {}
            for sequence in sequences:
                count = min(self._worthwhile_tokens(drafter, sequence, load), max_tokens, sequence.remaining - 1)
                if count > 0 and sequence not in self._drafts and self._reserve(sequence, count):
                    wanted[sequence] = count
            for sequence, tokens in drafter.propose(wanted).items():
                if draft := _before_stop(tokens, sequence.params.stop_ids):
                    self._drafts[sequence] = drafter, draft
        return {each: self._drafts[each][1] if each in self._drafts else array("q") for each in sequences}

    def observe(self, chunks: dict[Sequence, Chunk], output: RunnerOutput, updates: list[SequenceUpdate]) -> None:
        """After a step, record how much of each draft was accepted."""
        for update in updates:
            if update.sequence in self._drafts:
                drafter, draft = self._drafts[update.sequence]
                accepted = sum(drafted == token for drafted, token in zip(draft, update.tokens, strict=False))
                record = self._records[drafter][update.sequence]
                record.hits += accepted
                record.trials += min(accepted + 1, len(draft))
                self._metrics.drafted.labels(drafter.name).inc(len(draft))
                self._metrics.accepted.labels(drafter.name).inc(accepted)
        for drafter in self.drafters:
            drafter.observe(chunks, output)

    def forget(self, sequence: Sequence) -> None:
        for drafter, records in self._records.items():
            records.pop(sequence, None)
            drafter.forget(sequence)

    def _worthwhile_tokens(self, drafter: Drafter, sequence: Sequence, load: float) -> int:
        """The longest draft whose last token is still likely enough to pay for its share of the step.

        A plain step takes `1 + load`, and one more token for each sequence adds `load + cost` to that.
        """
        record = self._records[drafter].setdefault(sequence, AcceptanceRecord())
        record.hits *= DECAY_PER_STEP
        record.trials *= DECAY_PER_STEP
        chance = (record.hits + drafter.prior * PRIOR_WEIGHT) / (record.trials + PRIOR_WEIGHT)
        price = (load + drafter.cost) / (1 + load)
        return self._max_tokens if chance >= 1 else int(math.log(price) / math.log(chance))

    def _reserve(self, sequence: Sequence, count: int) -> bool:
        """Get pages for a draft from the free ones. No sequence is preempted to make room for a draft."""
        return self._pages.grow(sequence.table, len(sequence.tokens) + count)


def _before_stop(tokens: list[int], stop_ids: frozenset[int]) -> Ids:
    """Cut a draft before its first stop id. The bonus row can give that id, and later rows would be thrown away."""
    return array("q", takewhile(lambda token: token not in stop_ids, tokens))
