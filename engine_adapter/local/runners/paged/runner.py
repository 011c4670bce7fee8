"""Runs a whole batch in one pass over the model, with its cache in pages and slots. It never waits for the device."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from engine_adapter.local.cache.pages import PageManager, pages_for
from engine_adapter.local.runners.base import Chunk, Runner, RunnerOutput
from engine_adapter.local.runners.paged.batch import Batch, upload
from engine_adapter.local.runners.paged.cache_tensors import CacheTensors
from engine_adapter.local.runners.paged.compute_backend import ComputeBackend
from engine_adapter.local.runners.paged.forward import ForwardPass
from engine_adapter.local.runners.paged.fusion import fuse
from engine_adapter.local.runners.paged.graphs import CaptureError, CudaGraphs
from engine_adapter.local.runners.paged.layer_discovery import discover_layers
from engine_adapter.local.runners.paged.layers import MAX_HYBRID_DRAFT_TOKENS
from engine_adapter.local.runners.paged.linear import FbgemmLinear, LinearFactory

log = logging.getLogger(__name__)


class CausalLm(nn.Module):
    """Wraps a stock model so that it takes a `Batch` and returns a `RunnerOutput`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config
        self._hidden: list[Tensor] = []
        """A hook leaves the decoder's output here, for an MTP head to read."""
        model.get_decoder().register_forward_hook(lambda _module, _inputs, output: self._hidden.append(output[0]))

    def forward(self, batch: Batch) -> RunnerOutput:
        ids, positions = batch.tokens[None], batch.positions[None]
        output = self.model(ids, position_ids=positions, use_cache=False, logits_to_keep=batch.keep, batch=batch)
        return RunnerOutput(output.logits[0], self._hidden.pop()[0])


class PagedRunner(Runner):
    """Runs a model's own modules around our attention and recurrences."""

    paged = True
    can_rewind = True

    @torch.inference_mode()
    def __init__(
        self, model: Any, backend: ComputeBackend, make_linear: LinearFactory, head: nn.Module | None = None
    ) -> None:
        """This modifies `model` for good. With `head`, the runner runs that MTP head instead of the model."""
        super().__init__(model)
        self.network = head or CausalLm(model)
        self.backend, self.limits = backend, backend.limits
        self.dtype: torch.dtype = torch.float32 if make_linear is FbgemmLinear else model.dtype
        self._hidden_size: int = head.config.hidden_size if head else 0  # type: ignore[union-attr, assignment]
        self.layers, mixers = discover_layers(self.network, self.network.config, backend, model.dtype, self.device)
        fuse(self.network, self.layers, backend, make_linear)
        # A head's cache is under the model's page numbers, so it has no pool of its own.
        slide = head is None and all((layer.window or 0) < self.context_length for layer in self.layers.values())
        self.cache = CacheTensors(self.layers, mixers, backend, self.dtype, slide=slide)
        self.token_bytes = self.cache.token_bytes(sliding=False)
        if self.cache.stateful:
            self.max_draft_tokens = MAX_HYBRID_DRAFT_TOKENS
        self._forward = ForwardPass(self.network, self.cache, backend)
        self.use_graphs = self.device.type == "cuda"
        """Whether `allocate` sets up CUDA graphs."""
        self.graphs: CudaGraphs | None = None

    def cache_bytes(self, pages: int, streams: int) -> int:
        return self.cache.size(pages, streams)

    @torch.inference_mode()
    def allocate(self, pages: int, max_batch: int, streams: int | None = None) -> None:
        self.graphs = None
        self.cache.allocate(pages, streams or max_batch, self.device)
        if self.use_graphs:
            # A layout lists each sequence's pages, and its window pages if there are any.
            listed = (2 if self.cache.window else 1) * max_batch * min(pages, pages_for(self.context_length) + 1)
            hidden = torch.empty(self._hidden_size, dtype=self.dtype, device=self.device)
            self.graphs = CudaGraphs(self._forward, listed, hidden)

    def new_page_manager(self, count: int) -> PageManager:
        return PageManager(count, share=True, bounded=self.cache.bounded())

    @torch.inference_mode()
    def warm_up(self) -> None:
        try:
            if self.graphs:
                self.graphs.capture_all()
        except CaptureError as error:
            self._give_up_graphs(error)

    def run(self, chunks: list[Chunk], hidden: Tensor | None = None) -> RunnerOutput:
        output = self._replay(chunks, hidden) or self._launch(chunks, hidden)
        if self.cache.stateful:
            for chunk in chunks:
                if chunk.drafted < len(chunk.tokens):
                    chunk.table.committed = chunk.end - chunk.drafted
        return output

    def _replay(self, chunks: list[Chunk], hidden: Tensor | None) -> RunnerOutput | None:
        """Run the step as a CUDA graph, or return None if it has none."""
        try:
            if self.graphs and self.graphs.fits(chunks):
                return self.graphs.run(chunks, hidden)
        except CaptureError as error:
            self._give_up_graphs(error)
        return None

    def _launch(self, chunks: list[Chunk], hidden: Tensor | None) -> RunnerOutput:
        """Run the step eagerly."""
        lengths = [len(chunk.tokens) for chunk in chunks]
        layout, shape = self._forward.lay_out(chunks, self.backend.tile_size(sum(lengths), max(lengths)))
        return self._forward(upload(layout, self.device), shape, hidden)

    def _give_up_graphs(self, error: CaptureError) -> None:
        log.warning("A CUDA graph could not be captured, so small steps will be slower: %s", error)
        self.use_graphs, self.graphs = False, None
