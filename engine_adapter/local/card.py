"""What the HTTP side knows of the model that is served."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from engine_adapter.local.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    folder: Path
    vocabulary: Vocabulary
    context_length: int
    eos_ids: frozenset[int]
    defaults: Mapping[str, float]
    """The sampling settings of the model's generation config."""
