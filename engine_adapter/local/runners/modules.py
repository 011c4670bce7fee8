"""Stand-ins for a model's own modules. Each computes the same thing in fewer operations.

They define `__call__` and not `forward`: on a CPU, the machinery for hooks between the two takes 2% of a step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from engine_adapter.local.runners.backend import Activation, Backend, Rotary
from engine_adapter.local.runners.batch import Batch
from engine_adapter.local.runners.linear import Join


class Block(nn.Module):
    """A decoder layer with a norm before each of its two parts."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.parts = nn.Sequential(stock.input_layernorm, stock.self_attn, stock.post_attention_layernorm, stock.mlp)

    def __call__(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor], batch: Batch, **_: Any) -> Tensor:
        first_norm, attention, second_norm, mlp = self.parts
        x = x.add(attention(first_norm(x), position_embeddings, batch)[0])
        return x.add_(mlp(second_norm(x)))


class Norm(nn.Module):
    weight: Tensor

    def __init__(self, stock: Any, backend: Backend) -> None:
        super().__init__()
        weight, self._eps = _norm_of(stock)
        self.register_buffer("weight", weight)
        self._backend = backend

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.norm(x, self.weight, self._eps)


class GatedMlp(nn.Module):
    def __init__(self, stock: Any, activation: Activation, backend: Backend, join: Join) -> None:
        super().__init__()
        self.gate_up, self.down = join([stock.gate_proj, stock.up_proj]), join([stock.down_proj])
        self._activation, self._backend = activation, backend

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(self._backend.gate(self.gate_up(x), self._activation))
        return output


class Attention(nn.Module):
    norm: Tensor | None

    def __init__(self, stock: Any, join: Join) -> None:
        super().__init__()
        self.qkv, self.out = join([stock.q_proj, stock.k_proj, stock.v_proj]), join([stock.o_proj])
        self._half = int(stock.head_dim * stock.config.rope_parameters.get("partial_rotary_factor", 1)) // 2
        norm, self._eps = None, 0.0
        if hasattr(stock, "q_norm"):
            (for_queries, self._eps), (for_keys, _) = _norm_of(stock.q_norm), _norm_of(stock.k_norm)
            heads, kv_heads = stock.config.num_attention_heads, stock.config.num_key_value_heads
            norm = torch.cat([for_queries.expand(heads, -1), for_keys.expand(kv_heads, -1)])
        self.register_buffer("norm", norm)

    def __call__(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], batch: Batch, **_: Any
    ) -> tuple[Tensor, None]:
        layer, tokens = batch.layers[self], batch.shape.tokens
        qkv = self.qkv(hidden_states).view(tokens, -1, layer.head_size)
        rotary = Rotary(self._half, self.norm, self._eps)
        queries = batch.backend.rotate_and_store(qkv, *position_embeddings, rotary, layer, batch)
        return self.out(batch.backend.attend(queries, layer, batch).reshape(1, tokens, -1)), None


def _norm_of(stock: Any) -> tuple[Tensor, float]:
    weight = stock.weight.data.float()
    if type(stock).__name__.startswith("Gemma"):
        return weight + 1, stock.eps
    return weight, stock.variance_epsilon
