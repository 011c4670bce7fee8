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

from engine_adapter.local.error_text import first_line
from engine_adapter.local.runners.base import Chunk, RunnerOutput
from engine_adapter.local.runners.paged.batch import MAX_FIELDS_PER_TOKEN, BatchShape, upload
from engine_adapter.local.runners.paged.forward import ForwardPass

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
TILE_TOKENS, WIDE_TILE_TOKENS = 4, 16
"""The tile sizes that graphs are captured with: one for decoding, and one for longer chunks."""

GraphReplay = Callable[[], RunnerOutput]


class CaptureError(Exception):
    """A step could not be captured. It can still be run."""


class CudaGraphs:
    """The CUDA graphs of one network and one allocation of its cache."""

    def __init__(self, forward: ForwardPass, listed_pages: int, hidden_like: Tensor) -> None:
        """`listed_pages` is the most pages that a batch's tables hold. `hidden_like` is one row of `Batch.hidden`."""
        self._forward, self._device = forward, hidden_like.device
        self._padding = Chunk(forward.cache.spare(), 0, array("q", [0]), 0, drafted=1)
        # A token of padding also lists a spare page of each kind.
        layout_size = GRAPH_SIZES[-1] * (MAX_FIELDS_PER_TOKEN + 2) + listed_pages
        self._layout = hidden_like.new_zeros(layout_size, dtype=torch.int64)
        self._hidden = hidden_like.new_zeros(GRAPH_SIZES[-1], len(hidden_like))
        self._replays: dict[tuple[int, int], GraphReplay] = {}
        self._pool: Any = None

    def fits(self, chunks: list[Chunk]) -> bool:
        return sum(len(chunk.tokens) for chunk in chunks) <= GRAPH_SIZES[-1]

    def capture_all(self) -> None:
        # The largest is captured first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(GRAPH_SIZES):
            for longest in (size, 1):
                self._replay_for(size, self._forward.backend.tile_size(size, longest))

    def run(self, chunks: list[Chunk], hidden: Tensor | None) -> RunnerOutput:
        lengths = [len(chunk.tokens) for chunk in chunks]
        tokens = sum(lengths)
        size = GRAPH_SIZES[bisect_left(GRAPH_SIZES, tokens)]
        tile_tokens = self._forward.backend.tile_size(size, max(lengths))
        replay = self._replay_for(size, tile_tokens)
        self._load(chunks + [self._padding] * (size - tokens), tile_tokens)
        if hidden is not None:
            self._hidden[:tokens] = hidden
        logits, states = replay()
        return RunnerOutput(logits[: sum(chunk.rows for chunk in chunks)], None if states is None else states[:tokens])

    def _load(self, chunks: list[Chunk], tile_tokens: int) -> BatchShape:
        """Copy the chunks' layout into the buffer that the graphs read."""
        layout, shape = self._forward.lay_out(chunks, tile_tokens, fixed=True)
        self._layout[: len(layout)] = upload(layout, self._device)
        return shape

    def _replay_for(self, size: int, tile_tokens: int) -> GraphReplay:
        if (size, tile_tokens) not in self._replays:
            # The capture runs on padding alone, because it repeats the step and a real state must advance only once.
            shape = self._load([self._padding] * size, tile_tokens)
            try:
                replay = self._capture(partial(self._forward, self._layout, shape, self._hidden[:size]))
            except RuntimeError as error:
                raise CaptureError(first_line(error)) from error
            self._replays[size, tile_tokens] = replay
        return self._replays[size, tile_tokens]

    def _capture(self, forward: GraphReplay) -> GraphReplay:
        forward()  # Compiles the kernels and starts cuBLAS, which a capture forbids.
        # Waiting for the device is the usual cause of a failed capture. Here it fails harmlessly.
        with _forbid_synchronisation():
            forward()
        graph = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with _guard_capture(self._device, self._pool), torch.cuda.graph(graph, pool=self._pool):
            output = forward()

        def replay() -> RunnerOutput:
            graph.replay()
            return output

        return replay


@contextmanager
def _forbid_synchronisation() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _guard_capture(device: torch.device, pool: Any) -> Iterator[None]:
    """Pause the garbage collector, since freeing an old graph breaks a capture. Clean up if the capture fails."""
    stream, collecting = torch.cuda.current_stream(), gc.isenabled()
    gc.disable()
    try:
        yield
    except RuntimeError:
        # Some versions of torch stay on the capture's stream, and go on allocating from its pool.
        torch.cuda.set_stream(stream)
        with suppress(RuntimeError):
            # Private to torch. If it is gone, the AttributeError is not suppressed.
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise
    finally:
        if collecting:
            gc.enable()
