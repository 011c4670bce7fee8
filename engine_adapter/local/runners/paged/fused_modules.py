"""Faster versions of a model's own modules. Each computes the same in fewer operations, given the module's pattern.

They define `__call__` and not `forward`: on a CPU, torch's machinery for hooks between the two takes 2% of a step.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from engine_adapter.local.runners.paged.batch import Batch
from engine_adapter.local.runners.paged.compute_backend import Activation, ComputeBackend, Rotary
from engine_adapter.local.runners.paged.linear import LinearFactory

Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of each token's angles."""


@dataclass(frozen=True)
class NormPattern:
    """An RMS norm that scales by its weights plus `offset`."""

    eps: float
    offset: float

    def weight(self, stock: Any) -> Tensor:
        weight: Tensor = stock.weight.data.float() + self.offset
        return weight


@dataclass(frozen=True)
class MlpPattern:
    """The names of a gated MLP's projections, and its activation."""

    gate_up: tuple[str, ...]
    down: str
    activation: Activation


@dataclass(frozen=True)
class AttentionPattern:
    """What an attention module does to its queries and keys."""

    QKV: ClassVar = ("q_proj", "k_proj", "v_proj")

    half: int
    """The same as `Rotary.half`. It is zero in a layer with no position encoding."""
    norm: NormPattern | None


@dataclass(frozen=True)
class DecoderLayerPattern:
    """The name of a decoder layer's MLP, and the factor that scales what attention and the MLP add to the residual."""

    PARTS: ClassVar = ("input_layernorm", "self_attn", "post_attention_layernorm")

    mlp: str
    scale: float


class FusedDecoderLayer(nn.Module):
    """A decoder layer with a norm before its attention and another before its MLP."""

    def __init__(self, stock: Any, pattern: DecoderLayerPattern) -> None:
        super().__init__()
        self.parts = nn.Sequential(*(getattr(stock, name) for name in (*pattern.PARTS, pattern.mlp)))
        self._scale = pattern.scale

    def __call__(self, x: Tensor, *_: Any, position_embeddings: Rotation | None, batch: Batch, **__: Any) -> Tensor:
        first_norm, attention, second_norm, mlp = self.parts
        x = x.add(attention(first_norm(x), position_embeddings=position_embeddings, batch=batch)[0], alpha=self._scale)
        return x.add_(mlp(second_norm(x)), alpha=self._scale)


class FusedNorm(nn.Module):
    """An RMS norm."""

    scale: Tensor

    def __init__(self, stock: Any, pattern: NormPattern, backend: ComputeBackend) -> None:
        super().__init__()
        self.weight = stock.weight  # Some layers cast their input to the dtype of `weight`, so it stays as it was.
        self.register_buffer("scale", pattern.weight(stock))
        self._eps, self._backend = pattern.eps, backend

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.norm(x, self.scale, self._eps)


class FusedMlp(nn.Module):
    """A gated MLP with one product for the gate and the up projection."""

    def __init__(self, stock: Any, pattern: MlpPattern, backend: ComputeBackend, make_linear: LinearFactory) -> None:
        super().__init__()
        self.gate_up = make_linear([getattr(stock, name) for name in pattern.gate_up])
        self.down = make_linear([getattr(stock, pattern.down)])
        self._activation, self._backend = pattern.activation, backend

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(self._backend.gate(self.gate_up(x), self._activation))
        return output


class FusedAttention(nn.Module):
    """Attention with one product for queries, keys and values, and one operation from there to the cache."""

    norm: Tensor | None

    def __init__(
        self, stock: Any, pattern: AttentionPattern, head_size: int, backend: ComputeBackend, make_linear: LinearFactory
    ) -> None:
        super().__init__()
        norm = None
        if pattern.norm:
            pairs = (stock.q_norm, stock.q_proj), (stock.k_norm, stock.k_proj)
            norm = torch.cat([pattern.norm.weight(n).expand(p.out_features // head_size, -1) for n, p in pairs])
        self.register_buffer("norm", norm)
        self.qkv = make_linear([getattr(stock, name) for name in pattern.QKV])
        self.out = make_linear([stock.o_proj])
        self._half, self._backend = pattern.half, backend
        self._eps = pattern.norm.eps if pattern.norm else 0.0

    def __call__(
        self, hidden_states: Tensor, *_: Any, position_embeddings: Rotation | None = None, batch: Batch, **__: Any
    ) -> tuple[Tensor, None]:
        layer, tokens, half = batch.layers[self], batch.shape.tokens, self._half
        qkv = self.qkv(hidden_states).view(tokens, -1, layer.head_size)
        if not half or position_embeddings is None:
            half, position_embeddings = 1, _no_rotation(qkv, batch)
        rotary = Rotary(half, self.norm, self._eps)
        queries = self._backend.rotate_and_store(qkv, *position_embeddings, rotary, layer, batch)
        return self.out(self._backend.attend(queries, layer, batch).reshape(1, tokens, -1)), None


def _no_rotation(qkv: Tensor, batch: Batch) -> Rotation:
    """One angle of zero for each token, made once a step."""
    if _no_rotation not in batch.memo:
        batch.memo[_no_rotation] = qkv.new_ones(1, len(qkv), 1), qkv.new_zeros(1, len(qkv), 1)
    rotation: Rotation = batch.memo[_no_rotation]
    return rotation
