# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A mixture of experts that reads each chosen expert's weights once for a block of tokens, and never asks the host.

torch's grouped product does that on Hopper only. Elsewhere it waits for the device, which a graph cannot capture.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

BLOCK_N = BLOCK_K = 64


class FusedExperts(nn.Module):
    """Stands in for one of transformers' expert modules, with its weights and its own gate."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    @staticmethod
    def fits(stock: Any) -> bool:
        """Whether the kernel covers this module of experts: its weights are not quantised, and no norm follows them."""
        if getattr(stock, "has_post_expert_norm", False):
            return False
        return all(type(weight) is nn.Parameter and weight.itemsize > 1 for weight in stock.parameters())

    def forward(self, hidden_states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        tokens, top_k = chosen.shape
        experts, pairs = chosen.flatten().sort()
        bounds = torch.searchsorted(experts, torch.arange(len(self.stock.down_proj) + 1, device=chosen.device))
        if self.stock.has_gate:  # `_apply_gate` is private to transformers. If it is gone, the self-test fails.
            inner = self.stock._apply_gate(self._project("gate_up_proj", hidden_states, top_k, pairs, bounds))
        else:
            inner = self.stock.act_fn(self._project("up_proj", hidden_states, top_k, pairs, bounds))
        outer = self._project("down_proj", inner, 1, pairs, bounds).view(tokens, top_k, -1)
        return (outer * shares[:, :, None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, pairs_per_row: int, pairs: Tensor, bounds: Tensor) -> Tensor:
        """Row `p` of the result is row `p // pairs_per_row` of `x`, through the expert of (token, choice) pair `p`."""
        weight = getattr(self.stock, name)
        weight = weight if self.stock.is_transposed else weight.mT
        bias = getattr(self.stock, f"{name}_bias") if self.stock.has_bias else None
        experts, inputs, outputs = weight.shape
        out = x.new_empty(len(pairs), outputs)
        block_m = 16 if len(pairs) <= 16 * experts else 64
        _project[experts, triton.cdiv(outputs, BLOCK_N)](
            x.contiguous(),
            weight,
            bias,
            pairs,
            bounds,
            out,
            *weight.stride(),
            pairs_per_row,
            inputs,
            outputs,
            block_m,
            BLOCK_N,
            BLOCK_K,
        )
        return out


@triton.jit
def _project(
    x,
    weight,
    bias,
    pairs,
    bounds,
    out,
    expert_stride,
    input_stride,
    output_stride,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    expert = tl.program_id(0).to(tl.int64)
    start, end = tl.load(bounds + expert).to(tl.int32), tl.load(bounds + expert + 1).to(tl.int32)
    column = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    columns = weight + expert * expert_stride + column * output_stride
    for block in range(start, end, BLOCK_M):
        rank = (block + tl.arange(0, BLOCK_M))[:, None]
        pair = tl.load(pairs + rank, rank < end, 0)
        rows = x + pair // PAIRS_PER_ROW * INPUTS
        product = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for offset in range(0, INPUTS, BLOCK_K):
            inner = offset + tl.arange(0, BLOCK_K)
            left = tl.load(rows + inner[None, :], (rank < end) & (inner[None, :] < INPUTS), 0.0)
            right = tl.load(
                columns + inner[:, None] * input_stride, (inner[:, None] < INPUTS) & (column < OUTPUTS), 0.0
            )
            product = tl.dot(left, right, product, input_precision="ieee")
        if bias is not None:
            product += tl.load(bias + expert * OUTPUTS + column, column < OUTPUTS, 0.0).to(tl.float32)
        tl.store(out + pair * OUTPUTS + column, product.to(out.dtype.element_ty), (rank < end) & (column < OUTPUTS))
