"""Drafts the tokens that a constraint leaves no choice about, so that they take one step and not one each."""

from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.sequence import Sequence


class GrammarDrafter(Drafter):
    """Drafts what a sequence's guide forces."""

    name = "grammar"
    prior = 1.0

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: sequence.guide.forced()[:count] for sequence, count in wanted.items() if sequence.guide}
