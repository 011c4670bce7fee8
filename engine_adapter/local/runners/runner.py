"""The contract of a runner: chunks of tokens in, logits out."""

import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine_adapter.local.pages import PAGE, Ids, Pages, Table

UNSTATED_CONTEXT = 32768
"""For a model with no limit of its own, such as a recurrent one."""
TOLERANCE = {4: 0.005, 2: 0.15}
"""By bytes in a weight. 16-bit rounding moves logits by a few per cent, and a fault by about their own size."""


class Chunk(NamedTuple):
    """Tokens of one sequence. They replace whatever its cache holds from `start` on."""

    table: Table
    start: int
    tokens: Ids
    rows: int
    """Logits are wanted for this many of the last tokens."""
    drafted: int = 0
    """This many of the last tokens may be replaced by a later chunk. A recurrent state needs to know."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def split(self, position: int) -> tuple["Chunk", "Chunk"]:
        count, later_rows = position - self.start, min(self.rows, self.end - position)
        return (
            Chunk(self.table, self.start, self.tokens[:count], self.rows - later_rows),
            Chunk(self.table, position, self.tokens[count:], later_rows),
        )


class Output(NamedTuple):
    """Valid until the runner's next run."""

    logits: Tensor
    hidden: Tensor | None = None
    """The last hidden state of every token, from a paged runner."""


class Pace(NamedTuple):
    """What a step costs on a runner."""

    prefill_tokens: int
    """The most prompt tokens in a step."""
    free_rows: int
    """About how many rows double the time of a step."""
    most_rows: int
    """Drafts do not take a step past this many rows."""

    @property
    def overrun(self) -> int:
        """The last few tokens of a prompt go over the budget, since a step of their own would cost more."""
        return self.prefill_tokens // 8

    @property
    def longest_chunk(self) -> int:
        return self.prefill_tokens + self.overrun


class Runner(ABC):
    paged: bool
    """Whether the cache lives in the tables' pages, so that sequences can share them."""
    rewinds: bool
    """Whether a chunk may start before the end of the last one, as it does after a rejected draft."""
    pace: Pace
    token_bytes: int
    """Memory that one token takes in the cache."""
    longest_draft = sys.maxsize

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config(decoder=True)
        self.device: torch.device = model.device
        self.weights: int = model.num_parameters()
        self.tolerance = TOLERANCE[model.dtype.itemsize]
        self.width: int = config.vocab_size
        self.context_length: int = max(getattr(config, "max_position_embeddings", None) or 0, 0) or UNSTATED_CONTEXT

    def cache_bytes(self, pages: int, streams: int) -> int:
        """The memory that `allocate` takes."""
        return pages * PAGE * self.token_bytes

    def allocate(self, pages: int, max_batch: int, streams: int | None = None) -> None:  # noqa: B027
        """Make the cache, with windows and states for `streams` sequences. By default that is `max_batch`."""

    def new_pages(self, count: int) -> Pages:
        """Holders for the cache that was made, all free."""
        return Pages(count, share=self.paged)

    def warm_up(self) -> None:  # noqa: B027
        """Do now what would otherwise slow the first requests."""

    def resume(self, table: Table, tokens: Ids) -> None:  # noqa: B027
        """For a runner with no pages to share: start a new table from a prefix of `tokens` that it has kept."""

    def keep_within(self, tokens: int) -> None:  # noqa: B027
        """Drop kept prefixes until they take no more memory than this many tokens."""

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> Output:
        """The rows of logits come in the order of the chunks."""


def difference(logits: Tensor, expected: Tensor) -> float:
    """That of the median row, because rounding alone can send a token to another expert."""
    return ((logits.float() - expected.float()).std(-1) / expected.float().std(-1).clamp(min=1e-6)).median().item()
