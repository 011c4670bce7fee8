"""Matrix products. Decoding is bound by reading the weights, so projections of one input are joined into one.

On an x86 CPU the weights are also laid out once for the kernel that reads them fastest. None is quantised.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

LinearFactory = Callable[[list[nn.Linear]], nn.Module]
"""Makes one module from several linear layers. Its output is their outputs, side by side."""


def choose_linear_factory(model: Any, *, may_upcast: bool) -> LinearFactory:
    """The fastest matrix product for this model on this machine. With `may_upcast`, it may compute in float32."""
    abilities = torch.cpu.get_capabilities()
    if model.device.type != "cpu" or not abilities.get("avx2") or not torch.backends.mkldnn.is_available():
        return plain_linear
    has_bfloat16 = abilities["avx512_bf16"] and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and has_bfloat16):
        return OneDnnLinear
    # FBGEMM's path would convert experts to float32, doubling their memory, and undo a checkpoint's quantisation.
    modules = [module for module in model.get_decoder().modules() if not isinstance(module, nn.Conv1d)]
    dense = all(weight.ndim <= 2 and weight.itemsize > 1 for each in modules for weight in each.parameters(False))
    return FbgemmLinear if may_upcast and dense else plain_linear


def plain_linear(parts: list[nn.Linear]) -> nn.Module:
    """The `LinearFactory` that uses torch's own `nn.Linear`."""
    if len(parts) == 1:
        return parts[0]
    weight, bias = _side_by_side(parts)
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class OneDnnLinear(nn.Module):
    """A linear layer on oneDNN's kernel, with weights in its blocked layout.

    Both operations are private to torch, whose compiler uses them. If one is gone, start-up warns and names it.
    """

    def __init__(self, parts: list[nn.Linear]) -> None:
        super().__init__()
        weight, self.bias = _side_by_side(parts)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, "none", [], "")
        return product


class FbgemmLinear(nn.Module):
    """A linear layer for a CPU with no 16-bit arithmetic: FBGEMM reads float16 weights, and computes in float32.

    A bfloat16 weight is kept exactly, unless it is below 2^-17: then it is kept to within 2^-25. Both operations are
    undocumented. If one is gone, start-up warns and names it.
    """

    def __init__(self, parts: list[nn.Linear]) -> None:
        super().__init__()
        self._parts = parts

    def pack(self) -> None:
        """Lay the weights out for the kernel, before the first call. This is slow, so it may run on any thread."""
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
