"""Who drafts for each sequence, and how far.

A token is drafted only while its chance of being accepted is worth the row that it adds to everyone's step. Chances are
learnt for each sequence and drafter, and drift back to the prior, so a drafter that was dropped is tried again. No
clock is read: the same requests give the same steps.
"""

import math
from array import array
from dataclasses import dataclass
from itertools import takewhile

from engine_adapter.local.drafters.drafter import Drafter
from engine_adapter.local.metrics import Metrics
from engine_adapter.local.pages import Ids, Pages
from engine_adapter.local.runners.runner import Chunk, Output, Pace
from engine_adapter.local.sequence import Sequence, Update

MEMORY = 0.97
"""How much of its weight an observation keeps after each step."""
PRIOR_WEIGHT = 2


@dataclass(slots=True)
class Record:
    hits: float = 0.0
    trials: float = 0.0


class Pacer:
    def __init__(self, drafters: list[Drafter], longest: int, pace: Pace, pages: Pages, metrics: Metrics) -> None:
        """Drafters are asked in order, and the first draft stands."""
        self.drafters, self._longest, self._pace, self._pages, self._metrics = drafters, longest, pace, pages, metrics
        self._records: dict[Drafter, dict[Sequence, Record]] = {drafter: {} for drafter in drafters}
        self._drafts: dict[Sequence, tuple[Drafter, Ids]] = {}

    def draft(self, sequences: list[Sequence]) -> dict[Sequence, Ids]:
        """A draft, perhaps empty, for each sequence, in order."""
        self._drafts = {}
        load = len(sequences) / self._pace.free_rows
        longest = min(self._longest, self._pace.most_rows // max(len(sequences), 1) - 1)
        for drafter in self.drafters:
            wanted = {}
            for sequence in sequences:
                count = min(self._worthwhile(drafter, sequence, load), longest, sequence.remaining - 1)
                if count > 0 and sequence not in self._drafts and self._reserve(sequence, count):
                    wanted[sequence] = count
            for sequence, tokens in drafter.propose(wanted).items():
                if draft := _before_stop(tokens, sequence.settings.stop_ids):
                    self._drafts[sequence] = drafter, draft
        return {each: self._drafts[each][1] if each in self._drafts else array("q") for each in sequences}

    def observe(self, chunks: dict[Sequence, Chunk], output: Output, updates: list[Update]) -> None:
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

    def _worthwhile(self, drafter: Drafter, sequence: Sequence, load: float) -> int:
        """A plain step takes `1 + load`, and one more token for each sequence adds `load + cost` to that."""
        record = self._records[drafter].setdefault(sequence, Record())
        record.hits *= MEMORY
        record.trials *= MEMORY
        chance = (record.hits + drafter.prior * PRIOR_WEIGHT) / (record.trials + PRIOR_WEIGHT)
        price = (load + drafter.cost) / (1 + load)
        return self._longest if chance >= 1 else int(math.log(price) / math.log(chance))

    def _reserve(self, sequence: Sequence, count: int) -> bool:
        """Only from free pages: no one is preempted to make room for a draft."""
        return self._pages.grow(sequence.table, len(sequence.tokens) + count)


def _before_stop(tokens: list[int], stop_ids: frozenset[int]) -> Ids:
    """The bonus row can give the stop id itself, and rows after it would be thrown away."""
    return array("q", takewhile(lambda token: token not in stop_ids, tokens))
