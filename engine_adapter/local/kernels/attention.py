# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Paged attention for decoding, drafts and prompts alike, with grouped heads, a window, a soft cap and sinks.

A program takes one tile of tokens, for query heads that share a key head, and walks its context with a running softmax.
Where that gives too few programs to fill a GPU, the context is split among several and a second kernel merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.local.pages import PAGE
from engine_adapter.local.runners.batch import TILE_FIELDS, Batch, Layer
from engine_adapter.local.runners.graphs import TILE_TOKENS

PROGRAMS = 1024
MOST_SPLITS = 32


def attend(queries: Tensor, layer: Layer, batch: Batch) -> Tensor:
    tokens, heads, size = queries.shape
    tiles, tile_tokens = batch.shape.tiles, batch.shape.tile_tokens
    group, block_d = heads // layer.kv_heads, max(16, triton.next_power_of_2(size))
    row_bytes = block_d * queries.element_size()
    # A matrix product takes 16 rows or more. The most rows and keys are what fits in shared memory.
    most_rows = 64 if row_bytes <= 512 else 32
    block_h = max(min(triton.next_power_of_2(group), most_rows // tile_tokens), triton.cdiv(16, tile_tokens))
    head_blocks = layer.kv_heads * triton.cdiv(group, block_h)
    splits = 1
    if tile_tokens == TILE_TOKENS:
        splits = min(MOST_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, tiles * head_blocks)))

    out = torch.empty_like(queries)
    parts = out if splits == 1 else queries.new_empty(tokens, heads, splits, size, dtype=torch.float32)
    log_sums = None if splits == 1 else parts.new_empty(tokens, heads, splits)
    _attend[tiles, head_blocks, splits](
        queries,
        layer.cache,
        batch.tiles,
        batch.pages,
        layer.sinks,
        parts,
        log_sums,
        layer.scale,
        layer.cache.shape[1],
        HEADS=heads,
        KV_HEADS=layer.kv_heads,
        SIZE=size,
        WINDOW=layer.window or 0,
        SOFTCAP=layer.softcap or 0.0,
        PAGE=PAGE,
        FIELDS=TILE_FIELDS,
        BLOCK_T=tile_tokens,
        BLOCK_H=block_h,
        BLOCK_N=max(16, min(64, 16384 // row_bytes)),
        BLOCK_D=block_d,
        num_stages=2,
    )
    if splits > 1:
        _merge[(tokens * heads,)](parts, log_sums, out, size, splits, block_d)
    return out


@triton.jit(do_not_specialize_on_alignment=["tiles", "pages"])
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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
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
    element = tl.arange(0, BLOCK_D)[None, :]
    q = tl.load(queries + place[:, None] * SIZE + element, real[:, None] & (element < SIZE), 0.0)

    # In 64 bits: one layer's cache can have more than 2^31 elements.
    keys = cache + kv_head.to(tl.int64) * capacity * SIZE + element
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * capacity * SIZE + element

    oldest = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW > 0 else 0
    share = tl.cdiv(tl.cdiv(first_position + count - oldest, splits), BLOCK_N) * BLOCK_N
    start = oldest + split * share
    end = tl.minimum(start + share, first_position + count)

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
        slot = tl.load(page_list + key // PAGE, key < end, 0) * PAGE + key % PAGE
        written = (key < end)[:, None] & (element < SIZE)
        k = tl.load(keys + slot[:, None] * SIZE, written, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        distance = position[:, None] - key[None, :]
        visible = (distance >= 0) & (key < end)[None, :]
        if WINDOW > 0:
            visible = visible & (distance < WINDOW)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        v = tl.load(values + slot[:, None] * SIZE, written, 0.0)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    part = place * splits + split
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
    mixed = tl.load(parts + part[:, None] * SIZE + element[None, :], (element < SIZE)[None, :], 0.0)
    result = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + place * SIZE + element, result.to(out.dtype.element_ty), element < SIZE)
