"""The backend for a CPU, in plain torch. Next to the matrix products, the cost is the number of calls, so they are few.

Attention reads only slots that its own sequence has written, so the cache needs no clearing.
"""

import sys
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_adapter.local.pages import PAGE
from engine_adapter.local.runners.backend import Activation, Backend, Rotary
from engine_adapter.local.runners.batch import TILE_FIELDS, Batch, Layer
from engine_adapter.local.runners.runner import Pace

PADDING = 128
"""Chunks attend together if their contexts differ by no more than this; beyond it, a call of their own is cheaper."""


class Group(NamedTuple):
    """Neighbouring chunks with the same number of tokens."""

    rows: slice
    size: int
    slots: Tensor
    """The slots of each chunk's context, end to end, padded to one length."""
    bias: Tensor | None
    """[chunk, 1, token and sharing head, context]: minus infinity where a token may not look."""


class CpuBackend(Backend):
    pace = Pace(prefill_tokens=256, free_rows=12, most_rows=64)
    tile_tokens = sys.maxsize  # So a tile is a whole chunk.

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _normalised(x, eps).mul_(weight).to(x.dtype)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")).mul_(up)

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary, layer: Layer, batch: Batch
    ) -> Tensor:
        half, turning = rotary.half, qkv[:, : layer.heads + layer.kv_heads]
        if rotary.norm is not None:
            turning.copy_(_normalised(turning, rotary.eps).mul_(rotary.norm))
        if id(cos) not in batch.memo:
            cosines, sines = cos[0, :, None, :half], sin[0, :, None, :half]
            batch.memo[id(cos)] = torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1), cos
        cosines, sines, _ = batch.memo[id(cos)]
        if 2 * half < layer.head_size:
            turning = turning[..., : 2 * half]
        torch.addcmul(turning * cosines, turning.roll(half, -1), sines, out=turning)
        layer.cache.index_copy_(0, batch.slots, qkv[:, layer.heads :])
        return qkv[:, : layer.heads]

    def attend(self, queries: Tensor, layer: Layer, batch: Batch) -> Tensor:
        if (key := (layer.window, layer.heads // layer.kv_heads)) not in batch.memo:
            batch.memo[key] = _groups(batch, *key, queries.dtype)
        parts = [_attend(queries[group.rows], layer, group) for group in batch.memo[key]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _normalised(x: Tensor, eps: float) -> Tensor:
    """In float32. `F.rms_norm` is not fused on a CPU, and takes twice as many operations as this."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return x * torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[-1]).rsqrt_()


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value)


def _attend(queries: Tensor, layer: Layer, group: Group) -> Tensor:
    """The heads that share a key head are taken as more tokens, so each key is read once, in a real matrix product."""
    size, kv_heads, head_size = group.size, layer.kv_heads, layer.head_size
    context = layer.cache.index_select(0, group.slots).view(size, -1, 2 * kv_heads, head_size)
    keys, values = context.transpose(1, 2).chunk(2, 1)
    shape = size, -1, kv_heads, layer.heads // kv_heads, head_size
    folded = queries.view(shape).transpose(1, 2)
    rows = folded.flatten(2, 3)
    if layer.sinks is None and layer.softcap is None:
        mixed = F.scaled_dot_product_attention(rows, keys, values, group.bias, scale=layer.scale)
    else:
        mixed = _attend_by_hand(rows, keys, values, layer, group.bias)
    return mixed.view(folded.shape).transpose(1, 2).reshape(queries.shape)


def _attend_by_hand(rows: Tensor, keys: Tensor, values: Tensor, layer: Layer, bias: Tensor | None) -> Tensor:
    scores = (rows @ keys.mT).float() * layer.scale
    if layer.softcap is not None:
        scores = (scores / layer.softcap).tanh_() * layer.softcap
    if bias is not None:
        scores += bias
    weights = scores.softmax(-1)
    if layer.sinks is not None:
        sinks = layer.sinks.view(layer.kv_heads, -1, 1).repeat(1, rows.shape[2] * layer.kv_heads // layer.heads, 1)
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return weights.to(values.dtype) @ values


def _groups(batch: Batch, window: int | None, sharing: int, dtype: torch.dtype) -> list[Group]:
    runs: list[list[list[int]]] = []
    for tile in batch.tiles.view(-1, TILE_FIELDS).tolist():
        _, count, position, _ = tile
        if runs and count == runs[-1][0][1] and abs(position - runs[-1][0][2]) <= PADDING:
            runs[-1].append(tile)
        else:
            runs.append([tile])
    return [_group(run, batch.pages, window or sys.maxsize, sharing, dtype) for run in runs]


def _group(tiles: list[list[int]], pages: Tensor, window: int, sharing: int, dtype: torch.dtype) -> Group:
    first_row, count = tiles[0][:2]
    _, _, starts, page_lists = torch.tensor(tiles).T[:, :, None]
    oldest = (starts - window + 1).clamp(min=0)
    context = oldest + torch.arange(int((starts + count - oldest).max()))
    written = context.minimum(starts + count - 1)
    slots = pages[page_lists + written // PAGE] * PAGE + written % PAGE
    distance = (starts + torch.arange(count * sharing) // sharing)[:, None, :, None] - context[:, None, None, :]
    hidden = (distance < 0) | (distance >= window)
    bias = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf) if hidden.any() else None
    return Group(slice(first_row, first_row + count * len(tiles)), len(tiles), slots.view(-1), bias)
