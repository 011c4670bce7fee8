"""One choice being generated. Once submitted it belongs to the engine's thread; others may only set `cancelled`."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine_adapter.errors import EngineError
from engine_adapter.local.cache.pages import PageTable
from engine_adapter.local.constraints.guide import Guide
from engine_adapter.local.drafters.outline_cursor import Outline

Finish = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one sequence is sampled, with every default filled in."""

    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    outline: Outline | None = None


class SampleLogprobs(NamedTuple):
    """The logprob of a sampled token, and the likeliest tokens with theirs."""

    chosen: float
    top: list[tuple[int, float]]


class Sequence:
    """One choice's tokens so far, prompt included, with its sampling params, constraint and page table."""

    def __init__(
        self, prompt: Iterable[int], params: SamplingParams, guide: Guide | None = None, salt: bytes = b""
    ) -> None:
        self.tokens = array("q", prompt)
        self.prompt_length = len(self.tokens)
        self.params, self.guide, self.table = params, guide, PageTable(salt)
        self.cached_tokens: int | None = None
        """How many prompt tokens were found in the cache. It is None until the sequence first runs."""
        self.cancelled = False

    @property
    def remaining(self) -> int:
        """How many more tokens may be generated."""
        return self.prompt_length + self.params.max_tokens - len(self.tokens)


@dataclass(slots=True)
class SequenceUpdate:
    """What one step gave one sequence."""

    sequence: Sequence
    tokens: list[int] = field(default_factory=list)
    logprobs: list[SampleLogprobs] = field(default_factory=list)
    finish: Finish | None = None
    error: EngineError | None = None
