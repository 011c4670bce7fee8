"""The Triton kernels behind the backend's contract."""

from torch import Tensor, nn

from engine_adapter.local.kernels.attention import attend
from engine_adapter.local.kernels.experts import Experts
from engine_adapter.local.kernels.pointwise import gate, norm
from engine_adapter.local.kernels.rotary import rotate_and_store
from engine_adapter.local.runners.backend import Activation, Backend, Rotary
from engine_adapter.local.runners.batch import Batch, Layer
from engine_adapter.local.runners.graphs import SIZES
from engine_adapter.local.runners.runner import Pace


class TritonBackend(Backend):
    pace = Pace(prefill_tokens=2048, free_rows=128, most_rows=SIZES[-1])
    tile_tokens = 32

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm(x, weight, eps)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return gate(gate_up, activation)

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary, layer: Layer, batch: Batch
    ) -> Tensor:
        return rotate_and_store(qkv, cos, sin, rotary, layer, batch)

    def attend(self, queries: Tensor, layer: Layer, batch: Batch) -> Tensor:
        return attend(queries, layer, batch)

    def experts(self, stock: nn.Module) -> nn.Module:
        return Experts(stock)
