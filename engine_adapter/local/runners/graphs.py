"""CUDA graphs by batch size: a small step is one launch instead of hundreds.

A graph depends only on the number of tokens and the size of a tile, so it serves any mix of decoding, drafts and short
prompts. A batch is padded to the next size with tokens that write to a spare page. All that varies is read from fixed
buffers.
"""

import gc
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine_adapter.local.checkpoint import first_line
from engine_adapter.local.runners.batch import MOST_FIELDS, Shape, upload
from engine_adapter.local.runners.forward import Forward
from engine_adapter.local.runners.runner import Chunk, Output

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
TILE_TOKENS, WIDE_TILE_TOKENS = 4, 16

Replay = Callable[[], Output]


class CaptureError(Exception):
    """A step could not be captured. It can still be run."""


class Graphs:
    """The graphs of one network and one allocation of its cache."""

    def __init__(self, forward: Forward, listed_pages: int, hidden_like: Tensor) -> None:
        """`listed_pages` is the most that a batch's tables hold. `hidden_like` is one row of the second input."""
        self._forward, self._device = forward, hidden_like.device
        self._padding = Chunk(forward.cache.spare(), 0, array("q", [0]), 0, drafted=1)
        # A token of padding also lists a spare page of each kind.
        self._layout = hidden_like.new_zeros(SIZES[-1] * (MOST_FIELDS + 2) + listed_pages, dtype=torch.int64)
        self._hidden = hidden_like.new_zeros(SIZES[-1], len(hidden_like))
        self._replays: dict[tuple[int, int], Replay] = {}
        self._pool: Any = None

    def fits(self, chunks: list[Chunk]) -> bool:
        return sum(len(chunk.tokens) for chunk in chunks) <= SIZES[-1]

    def capture_all(self) -> None:
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(SIZES):
            for longest in (size, 1):
                self._replay_for(size, self._forward.backend.tile_size(size, longest))

    def run(self, chunks: list[Chunk], hidden: Tensor | None) -> Output:
        lengths = [len(chunk.tokens) for chunk in chunks]
        tokens = sum(lengths)
        size = SIZES[bisect_left(SIZES, tokens)]
        tile_tokens = self._forward.backend.tile_size(size, max(lengths))
        replay = self._replay_for(size, tile_tokens)
        self._load(chunks + [self._padding] * (size - tokens), tile_tokens)
        if hidden is not None:
            self._hidden[:tokens] = hidden
        logits, states = replay()
        return Output(logits[: sum(chunk.rows for chunk in chunks)], None if states is None else states[:tokens])

    def _load(self, chunks: list[Chunk], tile_tokens: int) -> Shape:
        layout, shape = self._forward.lay_out(chunks, tile_tokens, fixed=True)
        self._layout[: len(layout)] = upload(layout, self._device)
        return shape

    def _replay_for(self, size: int, tile_tokens: int) -> Replay:
        if (size, tile_tokens) not in self._replays:
            # On padding alone, because a capture runs the step more than once and a real state must move only once.
            shape = self._load([self._padding] * size, tile_tokens)
            try:
                replay = self._capture(partial(self._forward, self._layout, shape, self._hidden[:size]))
            except RuntimeError as error:
                raise CaptureError(first_line(error)) from error
            self._replays[size, tile_tokens] = replay
        return self._replays[size, tile_tokens]

    def _capture(self, forward: Replay) -> Replay:
        forward()  # Compiles the kernels and starts cuBLAS, which a capture forbids.
        with _waiting_is_an_error():  # The usual cause of a failed capture, found while it is still harmless.
            forward()
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        with _guarded(self._device, self._pool), torch.cuda.graph(graph, pool=self._pool):
            output = forward()

        def replay() -> Output:
            graph.replay()
            return output

        return replay


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _guarded(device: torch.device, pool: Any) -> Iterator[None]:
    """Keep the collector out of a capture, since freeing an old graph breaks it. Clean up after one that fails."""
    stream, collecting = torch.cuda.current_stream(), gc.isenabled()
    gc.disable()
    try:
        yield
    except RuntimeError:
        # Some versions of torch stay on the capture's stream, and go on allocating from its pool.
        torch.cuda.set_stream(stream)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise
    finally:
        if collecting:
            gc.enable()
