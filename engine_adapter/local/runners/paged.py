"""Runs a whole batch in one pass over the model, with the KV cache in pages. It never waits for the device."""

from typing import Any

import torch
from torch import Tensor, nn

from engine_adapter.local.pages import PAGE, pages_for
from engine_adapter.local.runners.attention import survey
from engine_adapter.local.runners.backend import Backend
from engine_adapter.local.runners.batch import Batch, Shape, lay_out, upload
from engine_adapter.local.runners.fusion import fuse
from engine_adapter.local.runners.graphs import Graphs
from engine_adapter.local.runners.linear import Join, Widening
from engine_adapter.local.runners.runner import Chunk, Output, Runner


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
        self.layers = survey(self.network, self.network.config, backend, self.device)
        fuse(self.network, self.layers, backend, join)
        self.token_bytes = (
            sum(2 * each.kv_heads * each.head_size for each in self.layers.values()) * self.dtype.itemsize
        )
        self.graphs: Graphs | None = None

    @torch.inference_mode()
    def allocate(self, pages: int, max_batch: int) -> None:
        self.graphs = None
        for layer in self.layers.values():
            # One page more, for the tokens that pad a batch to the size of a graph.
            shape = 2 * layer.kv_heads, (pages + 1) * PAGE, layer.head_size
            layer.cache = self.backend.new_cache(shape, self.dtype, self.device)
            if layer.sinks is not None:
                layer.sinks = layer.sinks.detach().to(self.device, torch.float32)
        if self.device.type == "cuda":
            listed = max_batch * min(pages, pages_for(self.context_length) + 1)
            hidden = torch.empty(self._hidden_size, dtype=self.dtype, device=self.device)
            self.graphs = Graphs(self._forward, spare_page=pages, listed_pages=listed, hidden_like=hidden)

    @torch.inference_mode()
    def warm_up(self) -> None:
        if self.graphs:
            self.graphs.capture_all()

    def run(self, chunks: list[Chunk], hidden: Tensor | None = None) -> Output:
        if self.graphs and self.graphs.fits(chunks):
            return self.graphs.run(chunks, hidden)
        layout, shape = lay_out(chunks, self.backend.tile_tokens)
        return self._forward(upload(layout, self.device), shape, hidden)

    def _forward(self, layout: Tensor, shape: Shape, hidden: Tensor | None) -> Output:
        output: Output = self.network(Batch(layout, shape, self.layers, self.backend, hidden))
        return output
