"""One pass over a network. The runner and its graphs both use it, so that neither has to refer to the other."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from torch import Tensor, nn

from engine_adapter.local.runners.backend import Backend
from engine_adapter.local.runners.batch import Batch, Shape, lay_out
from engine_adapter.local.runners.cache import Cache
from engine_adapter.local.runners.runner import Chunk, Output


@dataclass(frozen=True, slots=True)
class Forward:
    """A network with its cache and backend: a layout in, an output out."""

    network: nn.Module
    cache: Cache
    backend: Backend

    def lay_out(
        self, chunks: list[Chunk], tile_tokens: int, *, fixed: bool = False
    ) -> tuple[npt.NDArray[np.int64], Shape]:
        return lay_out(chunks, tile_tokens, fixed=fixed, window=self.cache.window, stateful=self.cache.stateful)

    def __call__(self, layout: Tensor, shape: Shape, hidden: Tensor | None) -> Output:
        output: Output = self.network(Batch(layout, shape, self.cache.layers, self.backend, hidden))
        return output
