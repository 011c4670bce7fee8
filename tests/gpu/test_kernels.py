"""The Triton kernels against plain torch: on a GPU, or in Triton's interpreter when TRITON_INTERPRET=1."""

import os
from array import array

import pytest
import torch

from engine_adapter.local.cache.pages import PAGE_TOKENS, PageTable, pages_for
from engine_adapter.local.cpu.backend import CpuBackend
from engine_adapter.local.runners.base import Chunk
from engine_adapter.local.runners.paged.batch import Batch, lay_out
from engine_adapter.local.runners.paged.compute_backend import Rotary
from engine_adapter.local.runners.paged.graphs import TILE_TOKENS
from engine_adapter.local.runners.paged.layers import AttentionLayer, Recurrence
from engine_adapter.local.runners.paged.linear import plain_linear
from engine_adapter.local.runners.paged.runner import PagedRunner
from tests.engine_adapter.local import tiny

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip("there is no GPU", allow_module_level=True)

from engine_adapter.local.kernels import attention  # noqa: E402
from engine_adapter.local.kernels.backend import TritonBackend  # noqa: E402

DEVICE = "cpu" if INTERPRETED else "cuda"
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])  # The interpreter has no bfloat16.
TRITON, TORCH = TritonBackend(), CpuBackend()


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    if INTERPRETED:
        monkeypatch.setattr(attention, "MAX_SPLITS", 2)  # Each program takes milliseconds there.


def assert_close(actual, expected):
    tolerance = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}[actual.dtype]
    torch.testing.assert_close(actual.cpu().float(), expected.float(), atol=tolerance, rtol=tolerance)


def scattered(spans):
    """Chunks at (start, count), on pages in random order."""
    pages = iter(torch.randperm(sum(pages_for(start + count) for start, count in spans)).tolist())
    tables = [PageTable(pages=array("q", [next(pages) for _ in range(pages_for(sum(span)))])) for span in spans]
    return [
        Chunk(table, start, array("q", [0] * count), 1) for table, (start, count) in zip(tables, spans, strict=True)
    ]


def batch_of(chunks, device, tile_tokens, fixed=False):
    layout, shape = lay_out(chunks, tile_tokens, fixed=fixed)
    return Batch(torch.from_numpy(layout).to(device), shape, {}, None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("graphed", [True, False], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "softcap", "sinks"),
    [(6, 2, 24, None, None, False), (2, 2, 64, 21, 3.0, False), (20, 1, 16, 70, None, True)],
)
def test_attention(dtype, graphed, heads, kv_heads, size, window, softcap, sinks):
    chunks = scattered([(0, 1), (140, 1), (61, 6)] if graphed else [(0, 40), (140, 1), (45, 33)])
    queries = torch.randn(sum(len(chunk.tokens) for chunk in chunks), heads, size).to(dtype)
    # Slots that no one wrote hold NaN, as an uncleared cache may.
    cache = torch.full((2 * kv_heads, sum(len(chunk.table.pages) for chunk in chunks) * PAGE_TOKENS, size), torch.nan)
    written = batch_of([c._replace(start=0, tokens=array("q", [0] * c.end)) for c in chunks], "cpu", 1).slots
    cache[:, written] = torch.randn(2 * kv_heads, len(written), size).to(dtype).float()
    sink = torch.randn(heads) * 3 if sinks else None

    layer = AttentionLayer(heads, kv_heads, size, 0.2, window, softcap, sink, cache)
    expected = TORCH.attend(queries.float(), layer, batch_of(chunks, "cpu", TORCH.tile_tokens))
    layer.cache, layer.sinks = cache.to(DEVICE, dtype), sink.to(DEVICE) if sinks else None
    batch = batch_of(chunks, DEVICE, TILE_TOKENS if graphed else TRITON.tile_tokens, fixed=graphed)
    assert_close(TRITON.attend(queries.to(DEVICE), layer, batch), expected)


def test_a_long_context_is_split_even_in_a_batch_that_fills_the_gpu(monkeypatch):
    monkeypatch.setattr(attention, "PROGRAMS_TO_FILL_GPU", 1)
    monkeypatch.setattr(attention, "LONG_CONTEXT_KEYS", 64)
    chunks, queries = scattered([(20, 1), (140, 1)]), torch.randn(2, 2, 16)
    layer = AttentionLayer(2, 1, 16, 0.2, cache=torch.randn(2, 11 * PAGE_TOKENS, 16))
    expected = TORCH.attend(queries, layer, batch_of(chunks, "cpu", 1))
    layer.cache = layer.cache.to(DEVICE)
    assert_close(TRITON.attend(queries.to(DEVICE), layer, batch_of(chunks, DEVICE, TILE_TOKENS)), expected)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h", "lfm2"])
@torch.inference_mode()
def test_a_hybrid_through_a_draft_that_is_partly_rejected(kind):
    model, tokens = tiny.model(kind), array("q", tiny.prompt(7))
    expected = model(torch.tensor([tokens.tolist()])).logits[0]
    runner = PagedRunner(model.to(DEVICE), TRITON, plain_linear)
    runner.allocate(2, 2)
    table, other = PageTable(pages=array("q", [1]), state_slot=1), PageTable(pages=array("q", [0]))
    assert_close(runner.run([Chunk(table, 0, tokens[:5] + tokens[:1], 4, drafted=3)]).logits[:3], expected[2:5])
    step = [Chunk(other, 0, tokens[:1], 1), Chunk(table, 5, tokens[5:6], 1)]
    assert_close(runner.run(step).logits, expected[[0, 5]])
    assert_close(runner.run([Chunk(table, 6, tokens[6:], 1)]).logits, expected[6:])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("delta", [True, False], ids=["delta rule", "Mamba 2"])
def test_a_prompt_and_its_draft_continue_a_state(delta, dtype):
    """With flash-linear-attention installed, the prompt goes through its kernels."""
    chunks = [
        Chunk(PageTable(pages=array("q", [0] * 3), state_slot=1, committed=5), 5, array("q", [0] * 36), 1, drafted=2)
    ]
    queries, states = torch.randn(36, 1, 16).to(dtype), torch.randn(2, 2, 16, 32) * 0.3
    inputs = torch.cat([torch.randn(36, 16 + 2 * 32).to(dtype) * 0.3, torch.rand(36, 2) * -0.2, torch.rand(36, 2)], 1)
    layout, shape = lay_out(chunks, 64, stateful=True)
    results = []
    for backend, device in ((TRITON, DEVICE), (TORCH, "cpu")):
        layer = Recurrence(2, 1, 16, 32, delta, states.to(device, copy=True), torch.zeros(32, 84, device=device))
        batch = Batch(torch.from_numpy(layout).to(device), shape, {}, None)
        results.append((backend.scan(queries.to(device), inputs.to(device), layer, batch), layer.states.to(dtype)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("half", "angles", "normed"), [(12, 24, False), (12, 12, True), (6, 12, True), (1, 1, False)])
def test_rotate_and_store(dtype, half, angles, normed):
    chunks, angle = scattered([(14, 4), (3, 1)]), torch.randn(1, 5, angles)
    inputs = [tensor.to(dtype) for tensor in (torch.randn(5, 6 + 2 * 2, 24), angle.cos(), angle.sin())]
    norm, results = torch.randn(8, 24), []
    for backend, device, precision in ((TRITON, DEVICE, dtype), (TORCH, "cpu", torch.float32)):
        layer = AttentionLayer(6, 2, 24, 1.0, cache=torch.zeros(4, 3 * PAGE_TOKENS, 24, dtype=precision, device=device))
        rotary, batch = Rotary(half, norm.to(device) if normed else None, 1e-6), batch_of(chunks, device, 4)
        copies = [tensor.to(device, precision, copy=True) for tensor in inputs]
        results.append((backend.rotate_and_store(*copies, rotary, layer, batch), layer.cache))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_a_cache_of_more_than_2_to_the_31_elements():
    """The memory is reserved, but only one page of each head is touched."""
    size, pages = 128, (1 << 31) // (3 * PAGE_TOKENS * 128) + 1
    layer = AttentionLayer(
        2, 2, size, 1.0, cache=torch.empty(4, pages * PAGE_TOKENS, size, dtype=torch.float16, device=DEVICE)
    )
    batch = batch_of([Chunk(PageTable(pages=array("q", [pages - 1])), 0, array("q", [0]), 1)], DEVICE, 32)
    qkv, angles = torch.randn(1, 6, size).to(DEVICE, torch.float16), torch.zeros(1, 1, size, device=DEVICE)
    queries = TRITON.rotate_and_store(qkv, angles.cos(), angles.sin(), Rotary(size // 2, None, 0.0), layer, batch)
    assert_close(layer.cache[:, -PAGE_TOKENS], qkv[0, 2:].cpu())
    assert_close(TRITON.attend(queries, layer, batch), qkv[:, 4:].cpu())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norm_and_gate(dtype):
    x, weight = (torch.randn(1, 3, 2200) * 2).to(dtype), torch.randn(2200)
    assert_close(TRITON.norm(x.to(DEVICE), weight.to(DEVICE), 1e-5), TORCH.norm(x.float(), weight, 1e-5))
    for activation in ("silu", "gelu_pytorch_tanh"):
        assert_close(TRITON.gate(x.to(DEVICE), activation), TORCH.gate(x.float(), activation))


@pytest.mark.parametrize("tokens", [1, 30, 150])
@pytest.mark.parametrize("kind", ["gpt_oss", "glm4_moe"])
def test_experts(kind, tokens):
    stock = tiny.model(kind).model.layers[1].mlp.experts
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    inputs = torch.randn(tokens, 48), torch.rand(tokens, 4).topk(2).indices, torch.rand(tokens, 2)
    expected = stock(*inputs)
    fused = TRITON.experts(stock)
    assert fused is not stock
    assert_close(fused.to(DEVICE)(*(tensor.to(DEVICE) for tensor in inputs)), expected)


@pytest.mark.parametrize(
    "kind", ["llama", "gemma3_text", "gpt_oss", "glm4_moe", "phi3", "deepseek_v3"] if INTERPRETED else tiny.PAGED
)
@torch.inference_mode()
def test_a_whole_model(kind):
    model, tokens = tiny.model(kind), array("q", tiny.prompt(5))
    expected = model(torch.tensor([tokens.tolist()])).logits[0]
    runner, table = PagedRunner(model.to(DEVICE), TRITON, plain_linear), PageTable(pages=array("q", [1]))
    runner.allocate(2, 1)
    assert_close(runner.run([Chunk(table, 0, tokens[:4], 2)]).logits, expected[2:4])
    assert_close(runner.run([Chunk(table, 4, tokens[4:], 1)]).logits, expected[4:])
