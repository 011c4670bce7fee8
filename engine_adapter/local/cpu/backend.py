"""The backend's contract in plain torch. It is also the reference for the Triton kernels."""

import math
import mmap
import sys
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_adapter.local.cpu.attention import Runs, SingleTokens
from engine_adapter.local.cpu.contexts import groups
from engine_adapter.local.cpu.recurrence import convolve, scan
from engine_adapter.local.runners.backend import Activation, Backend, Rotary
from engine_adapter.local.runners.batch import Batch
from engine_adapter.local.runners.layers import Convolution, Layer, Recurrence
from engine_adapter.local.runners.runner import Pace


class CpuBackend(Backend):
    pace = Pace(prefill_tokens=256, free_rows=12, most_rows=64)
    tile_tokens = sys.maxsize  # So a tile is a whole chunk.

    def new_cache(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Not from torch, whose huge pages would take 2 MiB for each head of each layer at the first token."""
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
        self, qkv: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary, layer: Layer, batch: Batch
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
        layer.cache.index_copy_(1, batch.slots_of(layer), stored.transpose(0, 1))
        return queries

    def attend(self, queries: Tensor, layer: Layer, batch: Batch) -> Tensor:
        if (shape := (layer.window, layer.heads, layer.kv_heads, layer.latent)) not in batch.memo:
            batch.memo[shape] = [
                (group.rows, SingleTokens(group) if group.tokens == 1 else Runs(group))
                for group in groups(batch, layer)
            ]
        plan: list[tuple[slice, SingleTokens | Runs]] = batch.memo[shape]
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
