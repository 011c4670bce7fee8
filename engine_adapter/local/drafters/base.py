"""The contract of a drafter."""

from abc import ABC, abstractmethod

from engine_adapter.local.runners.base import Chunk, RunnerOutput
from engine_adapter.local.sequence import Sequence


class Drafter(ABC):
    """Guesses the next few tokens of sequences."""

    name: str
    """The drafter's label in metrics and logs."""
    prior = 0.7
    """The assumed chance that a drafted token is accepted, until a sequence's own results outweigh it."""
    cost = 0.0
    """The time to draft one token for the whole batch, as a share of the model's own step."""

    @abstractmethod
    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Draft up to the wanted number of tokens for each sequence. Its table already has pages for them."""

    def observe(self, chunks: dict[Sequence, Chunk], output: RunnerOutput) -> None:  # noqa: B027
        """Called after every step, when the sequences hold their new tokens."""

    def forget(self, sequence: Sequence) -> None:  # noqa: B027
        """Called when the sequence leaves the batch. It comes back if it was only preempted."""
