"""The operations that the paged runner needs of a device. `cpu` does them in torch, and `kernels` in Triton."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from engine_adapter.local.runners.base import StepLimits
from engine_adapter.local.runners.paged.batch import Batch
from engine_adapter.local.runners.paged.layers import AttentionLayer, Convolution, Recurrence

Activation = Literal["silu", "gelu_pytorch_tanh"]


class Rotary(NamedTuple):
    """How queries and keys are normalised and rotated before attention."""

    half: int
    """Element `i` of a head rotates with element `i + half`. Elements past `2 * half` do not rotate."""
    norm: Tensor | None
    """The RMS norm that comes first: float32 weights for each query and key head."""
    eps: float


class ComputeBackend(ABC):
    """The arithmetic of the paged runner, for one kind of device."""

    limits: StepLimits
    tile_tokens: int
    """The tile size for a large batch."""

    def tile_size(self, tokens: int, longest_chunk: int) -> int:
        """The tokens in a tile, for a batch of this size."""
        return self.tile_tokens

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMS norm over the last dimension, computed in float32."""

    @abstractmethod
    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """The activation of the first half of the last dimension, times the second half."""

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary, layer: AttentionLayer, batch: Batch
    ) -> Tensor:
        """Take [token, query + key + value heads, head size], cache its keys and values, and return its queries."""

    @abstractmethod
    def attend(self, queries: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
        """Causal attention of [token, head, head size] over the cache, which holds these tokens too."""

    @abstractmethod
    def convolve(self, inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
        """Takes and returns [token, channel]. The layer's `recent` does not hold these tokens yet."""

    @abstractmethod
    def scan(self, queries: Tensor, inputs: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        """Take [token, key head, key size] and [token, input], update the states, and return [token, head, value]."""

    def new_cache(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Uninitialised memory for one layer's cache."""
        return torch.empty(shape, dtype=dtype, device=device)

    def experts(self, stock: nn.Module) -> nn.Module:
        """The module to run in place of a layer's mixture of experts."""
        return stock
