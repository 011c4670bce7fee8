"""The contract of a runner: chunks of tokens in, logits out."""

import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine_adapter.local.cache.pages import PAGE_TOKENS, Ids, PageManager, PageTable

DEFAULT_CONTEXT_TOKENS = 32768
"""The context length of a model that states no limit, such as a recurrent one."""
TOLERANCE = {4: 0.005, 2: 0.15}
"""The `relative_error` allowed, by bytes in a weight. 16-bit rounding gives a few per cent, and a bug about 100%."""


class Chunk(NamedTuple):
    """The tokens that one sequence computes in a step. They replace whatever its cache holds from `start` on."""

    table: PageTable
    start: int
    tokens: Ids
    rows: int
    """Logits are wanted for this many of the last tokens."""
    drafted: int = 0
    """This many of the last tokens are a draft, which a recurrent state must not commit."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def split(self, position: int) -> tuple["Chunk", "Chunk"]:
        count, later_rows = position - self.start, min(self.rows, self.end - position)
        return (
            Chunk(self.table, self.start, self.tokens[:count], self.rows - later_rows),
            Chunk(self.table, position, self.tokens[count:], later_rows),
        )


class RunnerOutput(NamedTuple):
    """The result of a run. Its tensors are valid only until the runner's next run."""

    logits: Tensor
    hidden: Tensor | None = None
    """The last hidden state of every token, from a paged runner."""


class StepLimits(NamedTuple):
    """How much work suits one step on a runner."""

    prefill_tokens: int
    """The most prompt tokens in a step."""
    doubling_rows: int
    """About how many rows of logits double the time of a step."""
    max_rows: int
    """Drafts do not take a step past this many rows."""

    @property
    def overrun_tokens(self) -> int:
        """A prompt's last few tokens may exceed `prefill_tokens`, since a step of their own would cost more."""
        return self.prefill_tokens // 8

    @property
    def max_chunk_tokens(self) -> int:
        return self.prefill_tokens + self.overrun_tokens


class Runner(ABC):
    """Runs a model over chunks of tokens, and owns the tensors of its cache."""

    paged: bool
    """Whether the cache lives in the tables' pages, so that sequences can share them."""
    can_rewind: bool
    """Whether a chunk may start before the end of the last one, as it does after a rejected draft."""
    limits: StepLimits
    token_bytes: int
    """The memory that one token takes in the cache."""
    max_draft_tokens = sys.maxsize

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config(decoder=True)
        self.device: torch.device = model.device
        self.parameter_count: int = model.num_parameters()
        self.tolerance = TOLERANCE[model.dtype.itemsize]
        self.vocab_size: int = config.vocab_size
        stated = getattr(config, "max_position_embeddings", None) or 0
        self.context_length: int = stated if stated > 0 else DEFAULT_CONTEXT_TOKENS

    def cache_bytes(self, pages: int, streams: int) -> int:
        """The memory that `allocate` takes."""
        return pages * PAGE_TOKENS * self.token_bytes

    def allocate(self, pages: int, max_batch: int, streams: int | None = None) -> None:  # noqa: B027
        """Make the cache, with windows and states for `streams` sequences. By default that is `max_batch`."""

    def new_page_manager(self, count: int) -> PageManager:
        """A manager for the cache that `allocate` made, with every page free."""
        return PageManager(count, share=self.paged)

    def warm_up(self) -> None:  # noqa: B027
        """Do now what would otherwise slow the first requests."""

    def resume(self, table: PageTable, tokens: Ids) -> None:  # noqa: B027
        """For a runner with no pages to share: start a new table from a saved prefix of `tokens`."""

    def trim_saved_prefixes(self, tokens: int) -> None:  # noqa: B027
        """Drop saved prefixes until they fit in the memory of this many tokens."""

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> RunnerOutput:
        """The rows of logits come in the order of the chunks."""


def relative_error(logits: Tensor, expected: Tensor) -> float:
    """The relative error of the median row. The worst would mislead: rounding can send a token to another expert."""
    return ((logits.float() - expected.float()).std(-1) / expected.float().std(-1).clamp(min=1e-6)).median().item()
