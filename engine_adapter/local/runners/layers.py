"""The kinds of layer that have a cache, as a survey of the model finds them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

RECENT = 16
"""A state slot keeps the inputs of this many tokens, each at its position modulo this number."""
WIDEST_CONVOLUTION = 4
LONGEST_DRAFT = RECENT - WIDEST_CONVOLUTION
"""With a longer one, a rejected draft would have written over inputs that the convolution needs again."""


class UnfitError(Exception):
    """The paged runner does not cover this model. That is no fault."""


def _unallocated() -> Tensor:
    return torch.empty(0)


@dataclass(slots=True)
class Layer:
    """One attention layer: how it attends, and its cache."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    cache: Tensor = field(default_factory=_unallocated)
    """[the key heads and then the value heads, slot, head size], so that a head's context is read in long runs."""
    latent: int = 0
    """In latent attention, a value is this many leading elements of its key, and is not stored again."""

    @property
    def stored_heads(self) -> int:
        return self.kv_heads if self.latent else 2 * self.kv_heads


@dataclass(slots=True)
class Convolution:
    """A short causal convolution over each channel. Its whole state is its recent inputs."""

    weight: Tensor
    """[tap, channel], the oldest input's first."""
    bias: Tensor | None
    silu: bool
    recent: Tensor = field(default_factory=_unallocated)
    """[slot and position, channel]"""


@dataclass(slots=True)
class Recurrence:
    """Linear attention. Each head has a matrix S, and for each token:

        S ← exp(decay) S
        S ← S + rate · key ⊗ (value - key S)     by the gated delta rule
        S ← S + rate · key ⊗ value               in Mamba 2
        output = query S

    The stored state takes in no drafted token. Those that are accepted are replayed from `recent` in the next step.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta: bool
    """The delta rule also scales keys to a length of one, and queries to one over the root of their size."""
    states: Tensor = field(default_factory=_unallocated)
    """[slot, head, key size, value size] in float32."""
    recent: Tensor = field(default_factory=_unallocated)
    """[slot and position, input] in float32."""

    @property
    def input_sizes(self) -> list[int]:
        """A token's input is its keys, values, decays and rates, side by side."""
        return [self.key_heads * self.key_size, self.heads * self.value_size, self.heads, self.heads]

    def unpack(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Views of [token, head, …]."""
        keys, values, decays, rates = inputs.split_with_sizes(self.input_sizes, 1)
        return keys.unflatten(1, (self.key_heads, -1)), values.unflatten(1, (self.heads, -1)), decays, rates
