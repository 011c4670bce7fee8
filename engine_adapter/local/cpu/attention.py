"""Attention over the paged cache. Whatever the cache's precision, no score that matters is rounded to 16 bits.

Each class prepares one `TileGroup` once in a step, and is then called with each layer's queries.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_adapter.local.cpu.tile_groups import TileGroup
from engine_adapter.local.runners.paged.layers import AttentionLayer

MIN_SCORES_FOR_MATMUL = 1 << 15
"""From this many scores for each head, the speed of a matrix product outweighs the cost of calling it."""
MAX_SCORES_AT_ONCE = 1 << 21
"""About this many scores stay in the processor's cache."""
MAX_KEYS_AT_ONCE = 8192
"""About this many keys, converted to float32, stay in the processor's cache."""


class SingleTokenAttention:
    """Attention for decoding. Keys are copied out of their pages, and values are summed there by `embedding_bag`."""

    def __init__(self, group: TileGroup) -> None:
        keys, values = group.places[0], group.places[-1]
        tiles, kv_heads, self._length = keys.shape
        self._heads, self._heads_at_once = tiles * kv_heads, max(MAX_KEYS_AT_ONCE // self._length, 1)
        bias = group.bias.float().repeat_interleave(kv_heads, 0)[:, 0]
        self._keys = keys.flatten().split(self._heads_at_once * self._length)
        self._bias = bias.split(self._heads_at_once)
        self._values = values.repeat_interleave(group.bias.shape[2], 1).flatten()
        self._starts = torch.arange(0, len(self._values), self._length, dtype=torch.int32)

    def __call__(self, queries: Tensor, layer: AttentionLayer) -> Tensor:
        stored = layer.cache.view(-1, layer.head_size)
        folded = queries.float().reshape(self._heads, -1, layer.head_size)
        if len(self._keys) == 1:
            scores = self._score(0, folded, stored, layer)
        else:
            parts = enumerate(folded.split(self._heads_at_once))
            scores = torch.cat([self._score(index, part, stored, layer) for index, part in parts])
        weights = _weights(scores, layer).view(-1)
        return torch.embedding_bag(stored, self._values, self._starts, per_sample_weights=weights)[0].view_as(queries)

    def _score(self, part: int, queries: Tensor, stored: Tensor, layer: AttentionLayer) -> Tensor:
        keys = stored.index_select(0, self._keys[part]).float().view(-1, self._length, layer.head_size)
        return _scores(queries, keys, self._bias[part], layer)


class MultiTokenAttention:
    """Attention for prompts and drafts. Heads that share a key head count as more tokens, so each key is read once."""

    def __init__(self, group: TileGroup) -> None:
        self._places, self._bias = group.places, group.bias

    def __call__(self, queries: Tensor, layer: AttentionLayer) -> Tensor:
        size, (_, tiles, kv_heads, _) = layer.head_size, self._places.shape
        stored = F.embedding(self._places, layer.cache.view(-1, size))
        folded = queries.view(tiles, -1, kv_heads, layer.heads // kv_heads, size).transpose(1, 2)
        mixed = self._mix(folded.flatten(2, 3), stored[0], stored[-1], layer)
        return mixed.view(folded.shape).transpose(1, 2).reshape(queries.shape)

    def _mix(self, queries: Tensor, keys: Tensor, values: Tensor, layer: AttentionLayer) -> Tensor:
        tiles = zip(queries, keys, values, self._bias, strict=True)
        if layer.sinks is not None or layer.softcap is not None:
            return torch.cat(
                [_weights(_scores(q.float(), k.float(), bias.float(), layer), layer) @ v for q, k, v, bias in tiles]
            )
        if (
            queries.dtype == torch.bfloat16
            and self._bias[0].numel() >= MIN_SCORES_FOR_MATMUL
            and _flash_is_slow_in_bfloat16()
        ):
            return torch.cat([heads for tile in tiles for heads in _mix_in_bfloat16(*tile, layer.scale)])
        return F.scaled_dot_product_attention(queries, keys, values, self._bias, scale=layer.scale)


def _scores(queries: Tensor, keys: Tensor, bias: Tensor, layer: AttentionLayer) -> Tensor:
    """Takes float32 tensors of [tile and key head, query or context, …]."""
    if layer.softcap is None:
        return torch.baddbmm(bias, queries, keys.mT, alpha=layer.scale)
    return (queries @ keys.mT).mul_(layer.scale / layer.softcap).tanh_().mul_(layer.softcap).add_(bias)


def _weights(scores: Tensor, layer: AttentionLayer) -> Tensor:
    """The softmax of the scores, allowing for sinks, in the cache's precision."""
    weights = scores.softmax(-1)
    if layer.sinks is not None:
        sinks = layer.sinks.view(layer.kv_heads, -1, 1)
        sinks = sinks.repeat(len(scores) // sinks.shape[0], scores.shape[1] // sinks.shape[1], 1)
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return weights.type_as(layer.cache)


@cache
def _flash_is_slow_in_bfloat16() -> bool:
    """torch's flash attention gains from AMX, but not from the bfloat16 instructions that plain products use."""
    abilities = torch.cpu.get_capabilities()
    return bool(abilities.get("avx512_bf16") and not abilities.get("amx_bf16"))


def _mix_in_bfloat16(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> list[Tensor]:
    """Attention for one tile, a few heads at a time.

    A matrix product adds up in float32 and rounds only its result. So the scores are computed twice, the second time
    minus each query's highest score. The scores that carry weight are then near zero, where bfloat16 is precise.
    """
    heads, parts = max(MAX_SCORES_AT_ONCE // bias.numel(), 1), []
    for query, key, value in zip(queries.split(heads), keys.mT.split(heads), values.split(heads), strict=True):
        scores = torch.baddbmm(bias, query, key, alpha=scale)
        torch.sub(bias, scores.amax(-1, keepdim=True), out=scores).baddbmm_(query, key, alpha=scale)
        parts.append(torch.softmax(scores, -1, out=scores) @ value)
    return parts
