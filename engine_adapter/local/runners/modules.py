"""Stand-ins for a model's own modules. Each computes the same thing in fewer operations, given the module's form.

They define `__call__` and not `forward`: on a CPU, the machinery for hooks between the two takes 2% of a step.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from engine_adapter.local.runners.backend import Activation, Backend, Rotary
from engine_adapter.local.runners.batch import Batch
from engine_adapter.local.runners.linear import Join

Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of each token's angles."""


@dataclass(frozen=True)
class NormForm:
    """An RMS norm that scales by its weights plus `offset`."""

    eps: float
    offset: float

    def weight(self, stock: Any) -> Tensor:
        weight: Tensor = stock.weight.data.float() + self.offset
        return weight


@dataclass(frozen=True)
class MlpForm:
    """The names of a gated MLP's projections, and its activation."""

    gate_up: tuple[str, ...]
    down: str
    activation: Activation


@dataclass(frozen=True)
class AttentionForm:
    """What an attention module does to its queries and keys."""

    QKV: ClassVar = ("q_proj", "k_proj", "v_proj")

    half: int
    """As in `Rotary`. It is zero in a layer with no position encoding."""
    norm: NormForm | None


@dataclass(frozen=True)
class BlockForm:
    """The name of a decoder layer's MLP, and the factor on what each of its two parts adds."""

    PARTS: ClassVar = ("input_layernorm", "self_attn", "post_attention_layernorm")

    mlp: str
    scale: float


class Block(nn.Module):
    """A decoder layer with a norm before each of its two parts."""

    def __init__(self, stock: Any, form: BlockForm) -> None:
        super().__init__()
        self.parts = nn.Sequential(*(getattr(stock, name) for name in (*form.PARTS, form.mlp)))
        self._scale = form.scale

    def __call__(self, x: Tensor, *_: Any, position_embeddings: Rotation | None, batch: Batch, **__: Any) -> Tensor:
        first_norm, attention, second_norm, mlp = self.parts
        x = x.add(attention(first_norm(x), position_embeddings=position_embeddings, batch=batch)[0], alpha=self._scale)
        return x.add_(mlp(second_norm(x)), alpha=self._scale)


class Norm(nn.Module):
    """An RMS norm."""

    scale: Tensor

    def __init__(self, stock: Any, form: NormForm, backend: Backend) -> None:
        super().__init__()
        self.weight = stock.weight  # Some layers cast their input to its dtype, so it stays as it was.
        self.register_buffer("scale", form.weight(stock))
        self._eps, self._backend = form.eps, backend

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.norm(x, self.scale, self._eps)


class GatedMlp(nn.Module):
    """A gated MLP with one product for the gate and the up projection."""

    def __init__(self, stock: Any, form: MlpForm, backend: Backend, join: Join) -> None:
        super().__init__()
        self.gate_up = join([getattr(stock, name) for name in form.gate_up])
        self.down = join([getattr(stock, form.down)])
        self._activation, self._backend = form.activation, backend

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(self._backend.gate(self.gate_up(x), self._activation))
        return output


class Attention(nn.Module):
    """Attention with one product for queries, keys and values, and one operation from there to the cache."""

    norm: Tensor | None

    def __init__(self, stock: Any, form: AttentionForm, head_size: int, join: Join) -> None:
        super().__init__()
        norm = None
        if form.norm:
            pairs = (stock.q_norm, stock.q_proj), (stock.k_norm, stock.k_proj)
            norm = torch.cat([form.norm.weight(n).expand(p.out_features // head_size, -1) for n, p in pairs])
        self.register_buffer("norm", norm)
        self.qkv, self.out = join([getattr(stock, name) for name in form.QKV]), join([stock.o_proj])
        self._half, self._eps = form.half, form.norm.eps if form.norm else 0.0

    def __call__(
        self, hidden_states: Tensor, *_: Any, position_embeddings: Rotation | None = None, batch: Batch, **__: Any
    ) -> tuple[Tensor, None]:
        layer, tokens, half = batch.layers[self], batch.shape.tokens, self._half
        qkv = self.qkv(hidden_states).view(tokens, -1, layer.head_size)
        if not half or position_embeddings is None:
            half, position_embeddings = 1, _no_rotation(qkv, batch)
        rotary = Rotary(half, self.norm, self._eps)
        queries = batch.backend.rotate_and_store(qkv, *position_embeddings, rotary, layer, batch)
        return self.out(batch.backend.attend(queries, layer, batch).reshape(1, tokens, -1)), None


def _no_rotation(qkv: Tensor, batch: Batch) -> Rotation:
    """One angle of zero for each token, made once a step."""
    if _no_rotation not in batch.memo:
        batch.memo[_no_rotation] = qkv.new_ones(1, len(qkv), 1), qkv.new_zeros(1, len(qkv), 1)
    rotation: Rotation = batch.memo[_no_rotation]
    return rotation
