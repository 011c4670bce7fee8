"""The Triton kernels behind the compute backend's contract."""

from torch import Tensor, nn

from engine_adapter.local.kernels.attention import attend
from engine_adapter.local.kernels.convolution import convolve
from engine_adapter.local.kernels.experts import FusedExperts
from engine_adapter.local.kernels.pointwise import gate, norm
from engine_adapter.local.kernels.recurrence import scan
from engine_adapter.local.kernels.rotary import rotate_and_store
from engine_adapter.local.runners.base import StepLimits
from engine_adapter.local.runners.paged.batch import Batch
from engine_adapter.local.runners.paged.compute_backend import Activation, ComputeBackend, Rotary
from engine_adapter.local.runners.paged.graphs import GRAPH_SIZES, TILE_TOKENS, WIDE_TILE_TOKENS
from engine_adapter.local.runners.paged.layers import AttentionLayer, Convolution, Recurrence


class TritonBackend(ComputeBackend):
    """The compute backend for a GPU."""

    limits = StepLimits(prefill_tokens=2048, doubling_rows=128, max_rows=GRAPH_SIZES[-1])
    tile_tokens = 32

    def tile_size(self, tokens: int, longest_chunk: int) -> int:
        """Each tile reads its whole context, so long chunks want wide tiles. Decoding would leave them empty."""
        if tokens > GRAPH_SIZES[-1]:
            return self.tile_tokens
        return WIDE_TILE_TOKENS if longest_chunk > 2 * WIDE_TILE_TOKENS else TILE_TOKENS

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm(x, weight, eps)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return gate(gate_up, activation)

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary, layer: AttentionLayer, batch: Batch
    ) -> Tensor:
        return rotate_and_store(qkv, cos, sin, rotary, layer, batch)

    def attend(self, queries: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
        return attend(queries, layer, batch)

    def convolve(self, inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
        return convolve(inputs, layer, batch)

    def scan(self, queries: Tensor, inputs: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        return scan(queries, inputs, layer, batch)

    def experts(self, stock: nn.Module) -> nn.Module:
        return FusedExperts(stock) if FusedExperts.fits(stock) else stock
