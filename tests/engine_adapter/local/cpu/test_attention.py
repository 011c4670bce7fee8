"""Each way that a CPU attends, against the formula in float64."""

from array import array

import pytest
import torch

from engine_adapter.local.cache.pages import PAGE_TOKENS, PageTable, pages_for
from engine_adapter.local.cpu import attention
from engine_adapter.local.cpu.backend import CpuBackend
from engine_adapter.local.cpu.tile_groups import group_tiles
from engine_adapter.local.runners.base import Chunk
from engine_adapter.local.runners.paged.batch import Batch, lay_out
from engine_adapter.local.runners.paged.layers import AttentionLayer

HEADS, KV_HEADS, SIZE = 6, 2, 32
# Decoding beside a short draft, far apart, a long draft, prompts of one size, and a late chunk of a prompt.
SPANS = [(0, 1), (30, 3), (45, 1), (700, 1), (690, 1), (500, 5), (0, 40), (16, 40), (300, 100)]
# Four that share a long prefix, the last a little less of it; one that shares too little; and one unrelated.
RELATED, SHARED = [(650, 1), (640, 4), (700, 1), (610, 1), (800, 1), (400, 1)], [0, 40, 40, 38, 25, 0]
BACKEND = CpuBackend()


def formula(queries, stored, start, layer):
    keys, values = stored.double().repeat_interleave(HEADS // KV_HEADS, 0).chunk(2)
    scores = queries.double().transpose(0, 1) @ keys.mT * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    distance = torch.arange(start, keys.shape[1])[:, None] - torch.arange(keys.shape[1])
    scores[:, (distance < 0) | (distance >= (layer.window or 1000))] = -torch.inf
    sinks = torch.full((HEADS,), -torch.inf) if layer.sinks is None else layer.sinks
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], -1).softmax(-1)
    return (weights[..., :-1] @ values).transpose(0, 1)


def step(dtype, spans, shared, offset=0.0, **settings):
    """A layer, a batch, its queries and the right result. Slots that no one wrote hold NaN, as an uncleared cache may.

    Each span starts with as many pages of the one before as `shared` says.
    """
    torch.manual_seed(0)
    order = torch.randperm(sum(pages_for(sum(span)) for span in spans)).tolist()
    cache = torch.full((2 * KV_HEADS, len(order) * PAGE_TOKENS, SIZE), torch.nan, dtype=dtype)
    layer, chunks, queries, expected = AttentionLayer(HEADS, KV_HEADS, SIZE, 0.2, cache=cache, **settings), [], [], []
    pages = []
    for (start, count), kept in zip(spans, shared, strict=True):
        pages = pages[:kept] + [order.pop() for _ in range(pages_for(start + count) - kept)]
        chunks.append(Chunk(PageTable(pages=array("q", pages)), start, array("q", [0] * count), 1))
        slots = [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(start + count)]
        stored, query = torch.randn(2 * KV_HEADS, start + count, SIZE).to(dtype), torch.randn(count, HEADS, SIZE)
        stored[:KV_HEADS, :, 0] = query[..., 0] = offset
        cache[:, slots[kept * PAGE_TOKENS :]] = stored[:, kept * PAGE_TOKENS :]
        queries.append(query.to(dtype))
        expected.append(formula(queries[-1], cache[:, slots], start, layer))
    layout, shape = lay_out(chunks, BACKEND.tile_tokens)
    return layer, Batch(torch.from_numpy(layout), shape, {}, None), torch.cat(queries), torch.cat(expected)


def error(dtype, **settings):
    layer, batch, queries, expected = step(dtype, SPANS + RELATED, [0] * len(SPANS) + SHARED, **settings)
    return (BACKEND.attend(queries, layer, batch) - expected).abs().max().item()


def test_a_shared_prefix_is_read_once():
    layer, batch, *_ = step(torch.float32, RELATED, SHARED)
    assert [group.rows for group in group_tiles(batch, layer)] == [slice(0, 7), slice(7, 8), slice(8, 9)]


@pytest.mark.parametrize(
    "settings", [{}, {"window": 21}, {"softcap": 2.0}, {"sinks": torch.arange(6.0), "window": 70}], ids=str
)
def test_attention_follows_the_formula(settings, monkeypatch):
    monkeypatch.setattr(attention, "MAX_KEYS_AT_ONCE", 2200)  # Three of the four key heads of two long contexts.
    assert error(torch.float32, **settings) < 1e-5


@pytest.mark.parametrize("flash_is_slow", [False, True])
def test_large_scores_are_not_rounded_to_bfloat16(monkeypatch, flash_is_slow):
    """A bias in the keys, as Qwen 2 has, lifts all scores to where bfloat16 counts in whole numbers."""
    monkeypatch.setattr(attention, "_flash_is_slow_in_bfloat16", lambda: flash_is_slow)
    monkeypatch.setattr(attention, "MAX_SCORES_AT_ONCE", 1)
    assert error(torch.bfloat16, offset=30.0) < 0.02
