"""The kinds of layer that have a cache, as `layer_discovery` describes them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

RECENT_TOKENS = 16
"""A state slot keeps the inputs of this many tokens, each at its position modulo this number."""
MAX_CONVOLUTION_TAPS = 4
MAX_HYBRID_DRAFT_TOKENS = RECENT_TOKENS - MAX_CONVOLUTION_TAPS
"""A longer draft, if rejected, would have overwritten recent inputs that the convolution needs again."""


class UnsupportedModelError(Exception):
    """The paged runner does not cover this model, so the general runner serves it. Nothing is broken."""


def _unallocated() -> Tensor:
    return torch.empty(0)


@dataclass(slots=True)
class AttentionLayer:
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
    """[tap, channel]. The first tap multiplies the oldest input."""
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

    The stored state never includes a draft. Accepted draft tokens are replayed from `recent` in the next step.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta: bool
    """Whether it is the delta rule, which also scales keys to length 1 and queries to length 1/sqrt(key size)."""
    states: Tensor = field(default_factory=_unallocated)
    """[slot, head, key size, value size] in float32."""
    recent: Tensor = field(default_factory=_unallocated)
    """[slot and position, input] in float32."""

    @property
    def input_sizes(self) -> list[int]:
        """A token's input is its keys, values, decays and rates, side by side."""
        return [self.key_heads * self.key_size, self.heads * self.value_size, self.heads, self.heads]

    def unpack(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The inputs as views of keys, values, decays and rates, each [token, head, …]."""
        keys, values, decays, rates = inputs.split_with_sizes(self.input_sizes, 1)
        return keys.unflatten(1, (self.key_heads, -1)), values.unflatten(1, (self.heads, -1)), decays, rates
