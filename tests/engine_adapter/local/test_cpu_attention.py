"""Each way that a CPU attends, against the formula in float64."""

from array import array

import pytest
import torch

from engine_adapter.local.cpu import attention
from engine_adapter.local.cpu.backend import CpuBackend
from engine_adapter.local.pages import PAGE, Table, pages_for
from engine_adapter.local.runners.batch import Batch, Layer, lay_out
from engine_adapter.local.runners.runner import Chunk

HEADS, KV_HEADS, SIZE = 6, 2, 32
# Decoding beside a short draft, far apart, a long draft, prompts of one size, and a late chunk of a prompt.
SPANS = [(0, 1), (30, 3), (45, 1), (700, 1), (690, 1), (500, 5), (0, 40), (16, 40), (300, 100)]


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


def error(dtype, offset=0.0, **settings):
    """The largest one over all spans. Slots that no one wrote hold NaN, as an uncleared cache may."""
    torch.manual_seed(0)
    order = torch.randperm(sum(pages_for(sum(span)) for span in SPANS)).tolist()
    cache = torch.full((2 * KV_HEADS, len(order) * PAGE, SIZE), torch.nan, dtype=dtype)
    layer, chunks, queries, expected = Layer(HEADS, KV_HEADS, SIZE, 0.2, cache=cache, **settings), [], [], []
    for start, count in SPANS:
        table = Table(pages=array("q", [order.pop() for _ in range(pages_for(start + count))]))
        chunks.append(Chunk(table, start, array("q", [0] * count), 1))
        stored, query = torch.randn(2 * KV_HEADS, start + count, SIZE).to(dtype), torch.randn(count, HEADS, SIZE)
        stored[:KV_HEADS, :, 0] = query[..., 0] = offset
        cache[:, [table.pages[at // PAGE] * PAGE + at % PAGE for at in range(start + count)]] = stored
        queries.append(query.to(dtype))
        expected.append(formula(queries[-1], stored, start, layer))
    backend = CpuBackend()
    layout, shape = lay_out(chunks, backend.tile_tokens)
    actual = backend.attend(torch.cat(queries), layer, Batch(torch.from_numpy(layout), shape, {}, backend, None))
    return (actual - torch.cat(expected)).abs().max().item()


@pytest.mark.parametrize(
    "settings", [{}, {"window": 21}, {"softcap": 2.0}, {"sinks": torch.arange(6.0), "window": 70}], ids=str
)
def test_attention_follows_the_formula(settings):
    assert error(torch.float32, **settings) < 1e-5


@pytest.mark.parametrize("flash_is_slow", [False, True])
def test_large_scores_are_not_rounded_to_bfloat16(monkeypatch, flash_is_slow):
    """A bias in the keys, as Qwen 2 has, lifts all scores to where bfloat16 counts in whole numbers."""
    monkeypatch.setattr(attention, "_flash_is_slow_in_bfloat16", lambda: flash_is_slow)
    monkeypatch.setattr(attention, "MOST_SCORES", 1)
    assert error(torch.bfloat16, offset=30.0) < 0.02
