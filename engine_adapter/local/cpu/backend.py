"""The compute backend's contract in plain torch. It is also the reference for the Triton kernels."""

import math
import mmap
import sys
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_adapter.local.cpu.attention import MultiTokenAttention, SingleTokenAttention
from engine_adapter.local.cpu.recurrence import convolve, scan
from engine_adapter.local.cpu.tile_groups import group_tiles
from engine_adapter.local.runners.base import StepLimits
from engine_adapter.local.runners.paged.batch import Batch
from engine_adapter.local.runners.paged.compute_backend import Activation, ComputeBackend, Rotary
from engine_adapter.local.runners.paged.layers import AttentionLayer, Convolution, Recurrence


class CpuBackend(ComputeBackend):
    """The compute backend for a CPU."""

    limits = StepLimits(prefill_tokens=256, doubling_rows=12, max_rows=64)
    tile_tokens = sys.maxsize  # A tile is always a whole chunk.

    def new_cache(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Use mmap, since torch's huge pages would take 2 MiB for each head of each layer at the first token."""
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`F.rms_norm` is not fused on a CPU, and takes twice as many operations as this."""
        wide = x.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        scale = torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[-1]).rsqrt_()
        return wide.mul(weight).mul_(scale).type_as(x)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")).mul_(up)

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary, layer: AttentionLayer, batch: Batch
    ) -> Tensor:
        half, turning = rotary.half, qkv.narrow(1, 0, layer.heads + layer.kv_heads)
        if rotary.norm is not None:
            turning.copy_(self.norm(turning, rotary.norm, rotary.eps))
        if id(cos) not in batch.memo:
            cosines, sines = cos[0, :, None, :half], sin[0, :, None, :half]
            # `cos` is kept too, so that no other tensor gets its id.
            batch.memo[id(cos)] = torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1), cos
        cosines, sines, _ = batch.memo[id(cos)]
        if 2 * half < layer.head_size:
            turning = turning[..., : 2 * half]
        torch.addcmul(turning.mul(cosines), turning.roll(half, -1), sines, out=turning)
        queries, stored = qkv.split_with_sizes((layer.heads, 2 * layer.kv_heads), 1)
        layer.cache.index_copy_(1, batch.slot_mapping(layer), stored.transpose(0, 1))
        return queries

    def attend(self, queries: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
        if (shape := (layer.window, layer.heads, layer.kv_heads, layer.latent)) not in batch.memo:
            batch.memo[shape] = [
                (group.rows, SingleTokenAttention(group) if group.tokens == 1 else MultiTokenAttention(group))
                for group in group_tiles(batch, layer)
            ]
        plan: list[tuple[slice, SingleTokenAttention | MultiTokenAttention]] = batch.memo[shape]
        if len(plan) == 1:
            mixed = plan[0][1](queries, layer)
        else:
            mixed = torch.cat([attend(queries[rows], layer) for rows, attend in plan])
        return mixed[..., : layer.latent] if layer.latent else mixed

    def convolve(self, inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
        return convolve(inputs, layer, batch)

    def scan(self, queries: Tensor, inputs: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        return scan(queries, inputs, layer, batch)


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value)
