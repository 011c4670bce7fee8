"""The operations that the paged runner needs of a device. `cpu` does them in torch, and `kernels` in Triton."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from engine_adapter.local.runners.batch import Batch
from engine_adapter.local.runners.layers import Convolution, Layer, Recurrence
from engine_adapter.local.runners.runner import Pace

Activation = Literal["silu", "gelu_pytorch_tanh"]


class Rotary(NamedTuple):
    """What happens to queries and keys before attention."""

    half: int
    """Element `i` of a head turns with element `i + half`. Those past `2 * half` stay."""
    norm: Tensor | None
    """The RMS norm that comes first: float32 weights for each query and key head."""
    eps: float


class Backend(ABC):
    pace: Pace
    tile_tokens: int
    """The tile size for a large batch."""

    def tile_size(self, tokens: int, longest_chunk: int) -> int:
        return self.tile_tokens

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMS norm over the last dimension, computed in float32."""

    @abstractmethod
    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """The activation of the first half of the last dimension, times the second half."""

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary, layer: Layer, batch: Batch
    ) -> Tensor:
        """Take [token, query + key + value heads, head size], cache its keys and values, and return its queries."""

    @abstractmethod
    def attend(self, queries: Tensor, layer: Layer, batch: Batch) -> Tensor:
        """Causal attention of [token, head, head size] over the cache, which holds these tokens too."""

    @abstractmethod
    def convolve(self, inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
        """Takes and returns [token, channel]. The layer's `recent` does not hold these tokens yet."""

    @abstractmethod
    def scan(self, queries: Tensor, inputs: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        """Take [token, key head, key size] and [token, input], move the states, and give [token, head, value size]."""

    def new_cache(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Memory for one layer's cache. It may hold anything."""
        return torch.empty(shape, dtype=dtype, device=device)

    def experts(self, stock: nn.Module) -> nn.Module:
        """The module to run in place of a layer's mixture of experts."""
        return stock
