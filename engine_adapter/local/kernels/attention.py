# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Paged attention for decoding, drafts and prompts alike, with grouped heads, a window, a soft cap and sinks.

A program takes one tile of tokens, for query heads that share a key head, and walks its context with a running softmax.
Where that gives too few programs to fill a GPU, or one context is long, it is split among several and a second kernel
merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.local.cache.pages import PAGE_TOKENS
from engine_adapter.local.runners.paged.batch import TILE_FIELDS, Batch
from engine_adapter.local.runners.paged.graphs import GRAPH_SIZES
from engine_adapter.local.runners.paged.layers import AttentionLayer

PROGRAMS_TO_FILL_GPU = 1024
MIN_SPLITS, MAX_SPLITS = 8, 32
"""In a step that is small enough for a graph, each context may be split among this many programs."""
LONG_CONTEXT_KEYS = 1024
"""If a batch fills the GPU without splitting, only contexts of more keys than this are split."""


def attend(queries: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
    (tokens, heads, _), size = queries.shape, layer.latent or layer.head_size
    tiles, tile_tokens, extra = batch.shape.tiles, batch.shape.tile_tokens, layer.head_size - size
    group, block_d = heads // layer.kv_heads, max(16, triton.next_power_of_2(size))
    row_bytes = block_d * queries.element_size()
    # A matrix product takes 16 rows or more. The most rows and keys are what fits in shared memory.
    max_rows = 64 if row_bytes <= 512 else 32
    block_h = max(min(triton.next_power_of_2(group), max_rows // tile_tokens), triton.cdiv(16, tile_tokens))
    head_blocks = layer.kv_heads * triton.cdiv(group, block_h)
    # `filling` is the number of splits that would fill the GPU. More are launched, for long contexts to use.
    filling = splits = 1
    if tokens <= GRAPH_SIZES[-1]:
        filling = triton.next_power_of_2(triton.cdiv(PROGRAMS_TO_FILL_GPU, tiles * head_blocks))
        splits = min(max(filling, MIN_SPLITS), MAX_SPLITS)

    out = queries.new_empty(tokens, heads, size)
    parts = out if splits == 1 else queries.new_empty(tokens, heads, splits, size, dtype=torch.float32)
    log_sums = None if splits == 1 else parts.new_empty(tokens, heads, splits)
    _attend[tiles, head_blocks, splits](
        queries,
        layer.cache,
        batch.tiles_of(layer),
        batch.pages,
        layer.sinks,
        parts,
        log_sums,
        layer.scale,
        layer.cache.shape[1],
        min(filling, splits),
        HEADS=heads,
        KV_HEADS=layer.kv_heads,
        SIZE=size,
        EXTRA=extra,
        LATENT=layer.latent > 0,
        WINDOW=layer.window or 0,
        SOFTCAP=layer.softcap or 0.0,
        LONG_CONTEXT_KEYS=LONG_CONTEXT_KEYS,
        PAGE_TOKENS=PAGE_TOKENS,
        FIELDS=TILE_FIELDS,
        BLOCK_T=tile_tokens,
        BLOCK_H=block_h,
        BLOCK_N=max(16, min(64, 16384 // row_bytes)),
        BLOCK_D=block_d,
        BLOCK_E=max(16, triton.next_power_of_2(extra)),
        num_stages=2,
    )
    if splits > 1:
        _merge[(tokens * heads,)](parts, log_sums, out, size, splits, block_d)
    return out


@triton.jit(do_not_specialize=["filling"], do_not_specialize_on_alignment=["tiles", "pages"])
def _attend(
    queries,
    cache,
    tiles,
    pages,
    sinks,
    parts,
    log_sums,
    scale,
    capacity,
    filling,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    EXTRA: tl.constexpr,
    LATENT: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    LONG_CONTEXT_KEYS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    tile = tiles + tl.program_id(0) * FIELDS
    count = tl.load(tile + 1).to(tl.int32)
    if count == 0:
        return
    first_position = tl.load(tile + 2).to(tl.int32)
    page_list = pages + tl.load(tile + 3)
    split, splits = tl.program_id(2), tl.num_programs(2)

    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCKS: tl.constexpr = (GROUP + BLOCK_H - 1) // BLOCK_H
    row = tl.arange(0, BLOCK_T * BLOCK_H)
    kv_head, member = tl.program_id(1) // BLOCKS, tl.program_id(1) % BLOCKS * BLOCK_H + row % BLOCK_H
    token, head = row // BLOCK_H, kv_head * GROUP + member
    real = (token < count) & (member < GROUP)
    position = first_position + token
    place = (tl.load(tile) + token) * HEADS + head
    part = place * splits + split

    oldest = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW > 0 else 0
    length = first_position + count - oldest
    share = tl.minimum(tl.cdiv(length, filling), tl.maximum(tl.cdiv(length, splits), LONG_CONTEXT_KEYS))
    share = tl.cdiv(share, BLOCK_N) * BLOCK_N
    start = oldest + split * share
    end = tl.minimum(start + share, first_position + count)
    if log_sums is not None:  # noqa: SIM102 (Only the first is known when the kernel is compiled.)
        if start >= end:
            tl.store(log_sums + part, float("-inf"), real)
            return

    # A latent key has a rotary part after its value. It is a second block, since a block's size is a power of two.
    WIDTH: tl.constexpr = SIZE + EXTRA
    element, extra = tl.arange(0, BLOCK_D)[None, :], SIZE + tl.arange(0, BLOCK_E)[None, :]
    q = tl.load(queries + place[:, None] * WIDTH + element, real[:, None] & (element < SIZE), 0.0)
    if EXTRA > 0:
        q_extra = tl.load(queries + place[:, None] * WIDTH + extra, real[:, None] & (extra < WIDTH), 0.0)

    # In 64 bits: one layer's cache can have more than 2^31 elements.
    keys = cache + kv_head.to(tl.int64) * capacity * WIDTH
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * capacity * WIDTH

    # Finite, so that a row which sees no key yet gets weights of zero and not NaN.
    peak = tl.full([BLOCK_T * BLOCK_H], -1e30, tl.float32)
    total = tl.zeros([BLOCK_T * BLOCK_H], tl.float32)
    mixed = tl.zeros([BLOCK_T * BLOCK_H, BLOCK_D], tl.float32)
    if sinks is not None:
        # A sink is one more key, whose value is zero. The first split counts it.
        peak = tl.where(split == 0, tl.load(sinks + head, real, 0.0), peak)
        total = tl.where(split == 0, total + 1.0, total)

    for block in range(start, end, BLOCK_N):
        key = block + tl.arange(0, BLOCK_N)
        slot = tl.load(page_list + key // PAGE_TOKENS, key < end, 0) * PAGE_TOKENS + key % PAGE_TOKENS
        written = (key < end)[:, None] & (element < SIZE)
        k = tl.load(keys + slot[:, None] * WIDTH + element, written, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if EXTRA > 0:
            k_extra = tl.load(keys + slot[:, None] * WIDTH + extra, (key < end)[:, None] & (extra < WIDTH), 0.0)
            scores = tl.dot(q_extra, tl.trans(k_extra), scores, input_precision="ieee")
        scores *= scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        distance = position[:, None] - key[None, :]
        visible = (distance >= 0) & (key < end)[None, :]
        if WINDOW > 0:
            visible = visible & (distance < WINDOW)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        v = k if LATENT else tl.load(values + slot[:, None] * WIDTH + element, written, 0.0)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    result = (mixed / total[:, None]).to(parts.dtype.element_ty)
    tl.store(parts + part[:, None] * SIZE + element, result, real[:, None] & (element < SIZE))
    if log_sums is not None:
        tl.store(log_sums + part, peak + tl.log(total), real)


@triton.jit
def _merge(parts, log_sums, out, SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr):
    place = tl.program_id(0).to(tl.int64)
    part = place * SPLITS + tl.arange(0, SPLITS)
    element = tl.arange(0, BLOCK_D)
    log_sum = tl.load(log_sums + part)
    weights = tl.exp(log_sum - tl.max(log_sum))
    written = (log_sum > float("-inf"))[:, None] & (element < SIZE)[None, :]
    mixed = tl.load(parts + part[:, None] * SIZE + element[None, :], written, 0.0)
    result = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + place * SIZE + element, result.to(out.dtype.element_ty), element < SIZE)
