# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""RMS norm and the gated activation, one launch each, computed in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.local.runners.paged.compute_backend import Activation

GATE_BLOCK = 1024


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    _norm[(x.numel() // width,)](x, weight, out, eps, width, triton.next_power_of_2(width), num_warps=8)
    return out


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    width = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    grid = out.numel() // width, triton.cdiv(width, GATE_BLOCK)
    _gate[grid](gate_up.contiguous(), out, width, activation == "silu", GATE_BLOCK)
    return out


@triton.jit
def _norm(x, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    row = tl.load(x + start + column, inside, 0.0).to(tl.float32)
    row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(weight + column, inside, 0.0)
    tl.store(out + start + column, row.to(out.dtype.element_ty), inside)


@triton.jit
def _gate(gate_up, out, WIDTH: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    x = tl.load(gate_up + 2 * start + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * start + WIDTH + column, inside, 0.0).to(tl.float32)
    # GELU's (1 + tanh(z)) / 2 is sigmoid(2z).
    opening = tl.sigmoid(x if SILU else 1.5957691216057308 * (x + 0.044715 * x * x * x))
    tl.store(out + start + column, (x * opening * up).to(out.dtype.element_ty), inside)
