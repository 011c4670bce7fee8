"""CUDA graphs by batch size: a small step is one launch instead of hundreds.

A graph depends only on the number of tokens, so it serves any mix of decoding, drafts and short prompts. A batch is
padded to the next size with tokens that read and write a spare page. All that varies is read from fixed buffers.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine_adapter.local.pages import Table
from engine_adapter.local.runners.batch import TILE_FIELDS, Shape, lay_out, upload
from engine_adapter.local.runners.runner import Chunk, Output

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
TILE_TOKENS = 4

Forward = Callable[[Tensor, Shape, Tensor | None], Output]
Replay = Callable[[], Output]


class Graphs:
    def __init__(self, forward: Forward, spare_page: int, listed_pages: int, hidden_like: Tensor) -> None:
        """`listed_pages` is the most that a batch's tables hold. `hidden_like` is one row of the second input."""
        self._forward, self._device = forward, hidden_like.device
        self._padding = Chunk(Table(pages=array("q", [spare_page])), 0, array("q", [0]), 0)
        # For each token: id, position, slot, row, a tile, and the spare page if it is padding.
        self._layout = hidden_like.new_zeros(SIZES[-1] * (5 + TILE_FIELDS) + listed_pages, dtype=torch.int64)
        self._hidden = hidden_like.new_zeros(SIZES[-1], len(hidden_like))
        self._replays: dict[int, Replay] = {}
        self._pool: Any = None

    def fits(self, chunks: list[Chunk]) -> bool:
        return sum(len(chunk.tokens) for chunk in chunks) <= SIZES[-1]

    def capture_all(self) -> None:
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(SIZES):
            self.run([self._padding] * size, None)

    def run(self, chunks: list[Chunk], hidden: Tensor | None) -> Output:
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        size = SIZES[bisect_left(SIZES, tokens)]
        layout, shape = lay_out(chunks + [self._padding] * (size - tokens), TILE_TOKENS, fixed=True)
        self._layout[: len(layout)] = upload(layout, self._device)
        if hidden is not None:
            self._hidden[:tokens] = hidden
        if size not in self._replays:
            self._replays[size] = self._capture(lambda: self._forward(self._layout, shape, self._hidden[:size]))
        logits, states = self._replays[size]()
        return Output(logits[: sum(chunk.rows for chunk in chunks)], None if states is None else states[:tokens])

    def _capture(self, forward: Replay) -> Replay:
        forward()  # Compiles the kernels and starts cuBLAS, which a capture forbids. Running twice writes the same.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            output = forward()
        self._pool = graph.pool()

        def replay() -> Output:
            graph.replay()
            return output

        return replay
