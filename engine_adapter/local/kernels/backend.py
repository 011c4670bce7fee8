"""The Triton kernels behind the backend's contract."""

from torch import Tensor, nn

from engine_adapter.local.kernels.attention import attend
from engine_adapter.local.kernels.convolution import convolve
from engine_adapter.local.kernels.experts import Experts
from engine_adapter.local.kernels.pointwise import gate, norm
from engine_adapter.local.kernels.recurrence import scan
from engine_adapter.local.kernels.rotary import rotate_and_store
from engine_adapter.local.runners.backend import Activation, Backend, Rotary
from engine_adapter.local.runners.batch import Batch
from engine_adapter.local.runners.graphs import SIZES, TILE_TOKENS, WIDE_TILE_TOKENS
from engine_adapter.local.runners.layers import Convolution, Layer, Recurrence
from engine_adapter.local.runners.runner import Pace


class TritonBackend(Backend):
    pace = Pace(prefill_tokens=2048, free_rows=128, most_rows=SIZES[-1])
    tile_tokens = 32

    def tile_size(self, tokens: int, longest_chunk: int) -> int:
        """Each tile reads its whole context, so a tool's result wants wide ones. Decoding would leave them empty."""
        if tokens > SIZES[-1]:
            return self.tile_tokens
        return WIDE_TILE_TOKENS if longest_chunk > 2 * WIDE_TILE_TOKENS else TILE_TOKENS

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

    def convolve(self, inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
        return convolve(inputs, layer, batch)

    def scan(self, queries: Tensor, inputs: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        return scan(queries, inputs, layer, batch)

    def experts(self, stock: nn.Module) -> nn.Module:
        return Experts(stock) if Experts.fits(stock) else stock
