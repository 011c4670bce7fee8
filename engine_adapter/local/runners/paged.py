"""Runs a whole batch in one pass over the model, with its cache in pages and slots. It never waits for the device."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from engine_adapter.local.pages import Pages, pages_for
from engine_adapter.local.runners.backend import Backend
from engine_adapter.local.runners.batch import Batch, upload
from engine_adapter.local.runners.cache import Cache
from engine_adapter.local.runners.forward import Forward
from engine_adapter.local.runners.fusion import fuse
from engine_adapter.local.runners.graphs import CaptureError, Graphs
from engine_adapter.local.runners.layers import LONGEST_DRAFT
from engine_adapter.local.runners.linear import Join, Widening
from engine_adapter.local.runners.runner import Chunk, Output, Runner
from engine_adapter.local.runners.survey import survey

log = logging.getLogger(__name__)


class CausalLm(nn.Module):
    """A stock model in the shape that `PagedRunner` runs: a batch in, an output out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config
        self._hidden: list[Tensor] = []
        model.get_decoder().register_forward_hook(lambda _module, _inputs, output: self._hidden.append(output[0]))

    def forward(self, batch: Batch) -> Output:
        ids, positions = batch.tokens[None], batch.positions[None]
        output = self.model(ids, position_ids=positions, use_cache=False, logits_to_keep=batch.keep, batch=batch)
        return Output(output.logits[0], self._hidden.pop()[0])


class PagedRunner(Runner):
    """A model's own modules around our attention and recurrences."""

    paged = True
    rewinds = True

    @torch.inference_mode()
    def __init__(self, model: Any, backend: Backend, join: Join, head: nn.Module | None = None) -> None:
        """Changes `model` for good. With `head`, runs that instead: a network that also takes hidden states."""
        super().__init__(model)
        self.network = head or CausalLm(model)
        self.backend, self.pace = backend, backend.pace
        self.dtype: torch.dtype = torch.float32 if join is Widening else model.dtype
        self._hidden_size: int = head.config.hidden_size if head else 0  # type: ignore[union-attr, assignment]
        self.layers, mixers = survey(self.network, self.network.config, backend, model.dtype, self.device)
        fuse(self.network, self.layers, backend, join)
        # A head's cache is under the model's page numbers, so it has no pool of its own.
        slide = head is None and all((layer.window or 0) < self.context_length for layer in self.layers.values())
        self.cache = Cache(self.layers, mixers, backend, self.dtype, slide=slide)
        self.token_bytes = self.cache.token_bytes(sliding=False)
        if self.cache.stateful:
            self.longest_draft = LONGEST_DRAFT
        self._forward = Forward(self.network, self.cache, backend)
        self.captures = self.device.type == "cuda"
        """Whether the next cache gets graphs."""
        self.graphs: Graphs | None = None

    def cache_bytes(self, pages: int, streams: int) -> int:
        return self.cache.size(pages, streams)

    @torch.inference_mode()
    def allocate(self, pages: int, max_batch: int, streams: int | None = None) -> None:
        self.graphs = None
        self.cache.allocate(pages, streams or max_batch, self.device)
        if self.captures:
            listed = (2 if self.cache.window else 1) * max_batch * min(pages, pages_for(self.context_length) + 1)
            hidden = torch.empty(self._hidden_size, dtype=self.dtype, device=self.device)
            self.graphs = Graphs(self._forward, listed, hidden)

    def new_pages(self, count: int) -> Pages:
        return Pages(count, share=True, bounded=self.cache.bounded())

    @torch.inference_mode()
    def warm_up(self) -> None:
        try:
            if self.graphs:
                self.graphs.capture_all()
        except CaptureError as error:
            self._give_up_graphs(error)

    def run(self, chunks: list[Chunk], hidden: Tensor | None = None) -> Output:
        output = self._replay(chunks, hidden) or self._launch(chunks, hidden)
        if self.cache.stateful:
            for chunk in chunks:
                if chunk.drafted < len(chunk.tokens):
                    chunk.table.settled = chunk.end - chunk.drafted
        return output

    def _replay(self, chunks: list[Chunk], hidden: Tensor | None) -> Output | None:
        try:
            if self.graphs and self.graphs.fits(chunks):
                return self.graphs.run(chunks, hidden)
        except CaptureError as error:
            self._give_up_graphs(error)
        return None

    def _launch(self, chunks: list[Chunk], hidden: Tensor | None) -> Output:
        lengths = [len(chunk.tokens) for chunk in chunks]
        layout, shape = self._forward.lay_out(chunks, self.backend.tile_size(sum(lengths), max(lengths)))
        return self._forward(upload(layout, self.device), shape, hidden)

    def _give_up_graphs(self, error: CaptureError) -> None:
        log.warning("A CUDA graph could not be captured, so small steps will be slower: %s", error)
        self.captures, self.graphs = False, None
