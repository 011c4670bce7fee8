"""Matrix products. Decoding is bound by reading the weights, so projections of one input are joined into one.

On an x86 CPU, 16-bit weights are packed for torch's float16 kernel, which reads them fastest and computes in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Join = Callable[[list[nn.Linear]], nn.Module]
"""Makes one module whose output is that of the given ones, side by side."""

FEW_ROWS = 16
"""Past this, arithmetic costs more than reading, and a CPU's bfloat16 instructions beat the packed kernel."""


def joined(parts: list[nn.Linear]) -> nn.Module:
    if len(parts) == 1:
        return parts[0]
    linear = nn.Linear(parts[0].in_features, sum(part.out_features for part in parts), bias=False, device="meta")
    linear.weight = nn.Parameter(torch.cat([part.weight for part in parts]), requires_grad=False)
    if (bias := _bias(parts)) is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


def can_pack(model: Any) -> bool:
    """Packing makes everything else float32, which would double the memory of a model with fused experts."""
    return (
        model.device.type == "cpu"
        and model.dtype.itemsize == 2
        and torch.cpu.get_capabilities().get("avx2", False)
        and all(parameter.ndim <= 2 and parameter.dtype.itemsize > 1 for parameter in model.get_decoder().parameters())
    )


class Packed(nn.Module):
    """Takes and returns float32. A bfloat16 weight is kept exactly, unless it is below 2^-17: then to within 2^-25."""

    def __init__(self, parts: list[nn.Linear]) -> None:
        super().__init__()
        bias = _bias(parts)
        self._bias = None if bias is None else bias.float()
        self._weights = [part.weight.data for part in parts]
        self._packed: Any = None

    def pack(self) -> None:
        """Slow, and safe to call from any thread."""
        self._packed = torch.ops.quantized.linear_prepack_fp16(torch.cat(self._weights).float(), self._bias)
        abilities = torch.cpu.get_capabilities()
        if self._weights[0].dtype != torch.bfloat16 or not (abilities["avx512_bf16"] or abilities["amx_bf16"]):
            self._weights = []

    def forward(self, x: Tensor) -> Tensor:
        if self._weights and x.shape[-2] > FEW_ROWS:
            narrow = x.bfloat16()
            y = torch.cat([F.linear(narrow, weight) for weight in self._weights], -1).float()
            return y if self._bias is None else y.add_(self._bias)
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return product


def _bias(parts: list[nn.Linear]) -> Tensor | None:
    return None if parts[0].bias is None else torch.cat([part.bias.data for part in parts])
