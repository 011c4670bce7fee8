"""The contract of a drafter."""

from abc import ABC, abstractmethod

from engine_adapter.local.runners.runner import Chunk, Output
from engine_adapter.local.sequence import Sequence


class Drafter(ABC):
    name: str
    prior = 0.7
    """The chance that a drafted token is accepted, until a sequence shows better."""
    cost = 0.0
    """The time to draft one token for the whole batch, as a share of the model's own step."""

    @abstractmethod
    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to the wanted number of tokens for each sequence. Its table has pages for them."""

    def observe(self, chunks: dict[Sequence, Chunk], output: Output) -> None:  # noqa: B027
        """Called after every step, when the sequences hold their new tokens."""

    def forget(self, sequence: Sequence) -> None:  # noqa: B027
        """The sequence has left the batch. It may come back."""
