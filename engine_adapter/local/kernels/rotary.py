# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Everything between the QKV projection and attention, in one launch: head norms, rotation and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.local.runners.paged.batch import Batch
from engine_adapter.local.runners.paged.compute_backend import Rotary
from engine_adapter.local.runners.paged.layers import AttentionLayer

HEADS_BLOCK = 8


def rotate_and_store(
    qkv: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary, layer: AttentionLayer, batch: Batch
) -> Tensor:
    tokens, all_heads, head_size = qkv.shape
    queries = qkv.new_empty(tokens, layer.heads, head_size)
    _rotate_and_store[tokens, triton.cdiv(all_heads, HEADS_BLOCK)](
        qkv.contiguous(),
        cos.contiguous(),
        sin.contiguous(),
        rotary.norm,
        batch.slot_mapping(layer),
        queries,
        layer.cache,
        layer.cache.shape[1],
        rotary.eps,
        HEADS=layer.heads,
        KV_HEADS=layer.kv_heads,
        SIZE=head_size,
        HALF=rotary.half,
        ANGLES=cos.shape[-1],
        BLOCK_H=HEADS_BLOCK,
        BLOCK_D=triton.next_power_of_2(head_size),
    )
    return queries


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate_and_store(
    qkv,
    cos,
    sin,
    norm,
    slots,
    queries,
    cache,
    capacity,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    element = tl.arange(0, BLOCK_D)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (element < SIZE)
    not_value = head < HEADS + KV_HEADS
    turns = not_value & (element < 2 * HALF)
    partner = tl.where(element < HALF, element + HALF, element - HALF)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE
    x = tl.load(source + element, inside, 0.0).to(tl.float32)
    other = tl.load(source + partner, turns, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.where(not_value, tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps), 1.0)
        x *= scale * tl.load(norm + head * SIZE + element, inside & not_value, 1.0)
        other *= scale * tl.load(norm + head * SIZE + partner, turns, 1.0)

    angle = token * ANGLES + element % HALF
    cosine, sine = tl.load(cos + angle).to(tl.float32), tl.load(sin + angle).to(tl.float32)
    x = tl.where(turns, x * cosine + other * tl.where(element < HALF, -sine, sine), x)

    result = x.to(cache.dtype.element_ty)
    tl.store(queries + (token * HEADS + head) * SIZE + element, result, inside & (head < HEADS))
    stored = (head - HEADS).to(tl.int64) * capacity + tl.load(slots + token)
    tl.store(cache + stored * SIZE + element, result, inside & (head >= HEADS))
