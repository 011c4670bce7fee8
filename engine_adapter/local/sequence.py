"""One choice being generated. Once submitted it belongs to the engine's thread; others may only set `cancelled`."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine_adapter.errors import EngineError
from engine_adapter.local.guide import Guide
from engine_adapter.local.outline import Outline
from engine_adapter.local.pages import Table

Finish = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Settings:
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


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Sequence:
    def __init__(
        self, prompt: Iterable[int], settings: Settings, guide: Guide | None = None, salt: bytes = b""
    ) -> None:
        self.tokens = array("q", prompt)
        self.prompt_length = len(self.tokens)
        self.settings, self.guide, self.table = settings, guide, Table(salt)
        self.cached_tokens: int | None = None
        """How much of the prompt was found in the cache, once that is known."""
        self.cancelled = False

    @property
    def remaining(self) -> int:
        return self.prompt_length + self.settings.max_tokens - len(self.tokens)


@dataclass(slots=True)
class Update:
    """What one step gave one sequence."""

    sequence: Sequence
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish: Finish | None = None
    error: EngineError | None = None
