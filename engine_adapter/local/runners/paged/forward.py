"""One pass over a network. The runner and its graphs both use it, so that neither has to refer to the other."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from torch import Tensor, nn

from engine_adapter.local.runners.base import Chunk, RunnerOutput
from engine_adapter.local.runners.paged.batch import Batch, BatchShape, lay_out
from engine_adapter.local.runners.paged.cache_tensors import CacheTensors
from engine_adapter.local.runners.paged.compute_backend import ComputeBackend


@dataclass(frozen=True, slots=True)
class ForwardPass:
    """A network with its cache and compute backend. Calling it runs one layout."""

    network: nn.Module
    cache: CacheTensors
    backend: ComputeBackend

    def lay_out(
        self, chunks: list[Chunk], tile_tokens: int, *, fixed: bool = False
    ) -> tuple[npt.NDArray[np.int64], BatchShape]:
        return lay_out(chunks, tile_tokens, fixed=fixed, window=self.cache.window, stateful=self.cache.stateful)

    def __call__(self, layout: Tensor, shape: BatchShape, hidden: Tensor | None) -> RunnerOutput:
        output: RunnerOutput = self.network(Batch(layout, shape, self.cache.layers, hidden))
        return output
