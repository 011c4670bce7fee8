# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A short causal convolution over a whole step. Inputs from before a chunk are read from its state slot."""

import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.local.runners.paged.batch import SPAN_FIELDS, Batch
from engine_adapter.local.runners.paged.layers import RECENT_TOKENS, Convolution

BLOCK = 1024


def convolve(inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
    (tokens, channels), taps = inputs.shape, len(layer.weight)
    out = inputs.new_empty(tokens, channels)
    _convolve[tokens, triton.cdiv(channels, BLOCK)](
        inputs.contiguous(),
        layer.recent,
        layer.weight,
        layer.bias,
        batch.owners,
        batch.spans,
        out,
        CHANNELS=channels,
        TAPS=taps,
        SILU=layer.silu,
        RECENT_TOKENS=RECENT_TOKENS,
        FIELDS=SPAN_FIELDS,
        BLOCK=BLOCK,
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["owners", "spans"])
def _convolve(
    inputs,
    recent,
    weight,
    bias,
    owners,
    spans,
    out,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    RECENT_TOKENS: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    span = spans + tl.load(owners + token) * FIELDS
    first_row, first_position, slot = tl.load(span), tl.load(span + 2), tl.load(span + 3)

    total = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        row = token + tap - (TAPS - 1)
        position = first_position + row - first_row
        share = tl.load(weight + tap * CHANNELS + channel, inside, 0.0).to(tl.float32)
        if row >= first_row:
            total += share * tl.load(inputs + row * CHANNELS + channel, inside, 0.0)
        elif position >= 0:
            recent_row = slot * RECENT_TOKENS + position % RECENT_TOKENS
            total += share * tl.load(recent + recent_row * CHANNELS + channel, inside, 0.0)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(out + token * CHANNELS + channel, total.to(out.dtype.element_ty), inside)
