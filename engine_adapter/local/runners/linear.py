"""Matrix products. Decoding is bound by reading the weights, so projections of one input are joined into one.

On an x86 CPU the weights are also laid out once for the kernel that reads them fastest. None is quantised.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Join = Callable[[list[nn.Linear]], nn.Module]
"""Makes one module whose output is that of the given ones, side by side."""


def choose_join(model: Any, *, may_widen: bool) -> Join:
    abilities = torch.cpu.get_capabilities()
    if model.device.type != "cpu" or not abilities.get("avx2") or not torch.backends.mkldnn.is_available():
        return joined
    has_bfloat16 = abilities["avx512_bf16"] and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and has_bfloat16):
        return Blocked
    # Widening would double the memory of experts, and undo a checkpoint's own quantisation.
    modules = [module for module in model.get_decoder().modules() if not isinstance(module, nn.Conv1d)]
    dense = all(weight.ndim <= 2 and weight.itemsize > 1 for each in modules for weight in each.parameters(False))
    return Widening if may_widen and dense else joined


def joined(parts: list[nn.Linear]) -> nn.Module:
    if len(parts) == 1:
        return parts[0]
    weight, bias = _side_by_side(parts)
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class Blocked(nn.Module):
    """oneDNN's kernel, on weights in its own blocked layout, as torch's compiler uses it."""

    def __init__(self, parts: list[nn.Linear]) -> None:
        super().__init__()
        weight, self.bias = _side_by_side(parts)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, "none", [], "")
        return product


class Widening(nn.Module):
    """For a CPU with no 16-bit arithmetic: FBGEMM's kernel reads float16 weights, and takes and returns float32.

    A bfloat16 weight is kept exactly, unless it is below 2^-17: then to within 2^-25.
    """

    def __init__(self, parts: list[nn.Linear]) -> None:
        super().__init__()
        self._parts = parts

    def pack(self) -> None:
        """Slow, and safe to call from any thread."""
        weight, bias = _side_by_side(self._parts)
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None if bias is None else bias.float())
        del self._parts

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return product


def _side_by_side(parts: list[nn.Linear]) -> tuple[Tensor, Tensor | None]:
    bias = None if parts[0].bias is None else torch.cat([part.bias.data for part in parts])
    weights = [part.weight.data for part in parts]
    return torch.cat(weights) if len(weights) > 1 else weights[0], bias
