"""The paged runner's memory. Each layer has one of three kinds: pages, window pages or state slots.

Pages grow with the context, and are counted in tokens. The other two do not, and are counted in streams: a stream is
what one sequence needs.
"""

from array import array
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from engine_adapter.local.cache.pages import PAGE_TOKENS, BoundedCache, PageTable
from engine_adapter.local.cache.state_slots import StateSlots
from engine_adapter.local.cache.window_pages import WindowPages, max_window_pages
from engine_adapter.local.runners.paged.compute_backend import ComputeBackend
from engine_adapter.local.runners.paged.layers import RECENT_TOKENS, AttentionLayer
from engine_adapter.local.runners.paged.mixers import Mixers


class CacheTensors:
    """Sizes and makes the tensors of a network's layers. Each has one spare page or slot, for padding to write to."""

    def __init__(
        self,
        layers: dict[nn.Module, AttentionLayer],
        mixers: Mixers,
        backend: ComputeBackend,
        dtype: torch.dtype,
        *,
        slide: bool,
    ) -> None:
        """Without `slide`, sliding-window layers keep all their pages as other layers do."""
        self.layers, self._backend, self._dtype = layers, backend, dtype
        self._convolutions, self._recurrences = list(mixers.convolutions.values()), list(mixers.recurrences.values())
        self.window = max(layer.window or 0 for layer in layers.values()) if slide else 0
        """The widest window among the layers that have window pages, or zero."""
        self.stateful = bool(self._convolutions or self._recurrences)
        self._pages = self._window_pages = self._slots = 0

    def token_bytes(self, *, sliding: bool) -> int:
        layers = [layer for layer in self.layers.values() if self._slides(layer) == sliding]
        return sum(layer.stored_heads * layer.head_size for layer in layers) * self._dtype.itemsize

    def size(self, pages: int, streams: int) -> int:
        """The cache's size in bytes, without the spare page and slot."""
        states = sum(layer.heads * layer.key_size * layer.value_size for layer in self._recurrences)
        recent = RECENT_TOKENS * sum(sum(layer.input_sizes) for layer in self._recurrences)
        convolved = RECENT_TOKENS * sum(layer.weight.shape[1] for layer in self._convolutions)
        slot_bytes = (states + recent) * torch.float32.itemsize + convolved * self._dtype.itemsize
        windows = self._count_window_pages(pages, streams) * self.token_bytes(sliding=True)
        return (pages * self.token_bytes(sliding=False) + windows) * PAGE_TOKENS + streams * slot_bytes

    def allocate(self, pages: int, streams: int, device: torch.device) -> None:
        def new(*shape: int, dtype: torch.dtype = self._dtype) -> Tensor:
            return self._backend.new_cache(shape, dtype, device)

        self._pages, self._window_pages, self._slots = pages, self._count_window_pages(pages, streams), streams
        for layer in self.layers.values():
            count = self._window_pages if self._slides(layer) else pages
            layer.cache = new(layer.stored_heads, (count + 1) * PAGE_TOKENS, layer.head_size)
            if layer.sinks is not None:
                layer.sinks = layer.sinks.detach().to(device, torch.float32)
        for convolution in self._convolutions:
            convolution.recent = new((streams + 1) * RECENT_TOKENS, convolution.weight.shape[1])
            convolution.weight = convolution.weight.to(device, self._dtype)
            if convolution.bias is not None:
                convolution.bias = convolution.bias.to(device, self._dtype)
        for each in self._recurrences:
            each.states = new(streams + 1, each.heads, each.key_size, each.value_size, dtype=torch.float32)
            each.recent = new((streams + 1) * RECENT_TOKENS, sum(each.input_sizes), dtype=torch.float32)

    def spare(self) -> PageTable:
        """A table that points at the spare page and slot."""
        return PageTable(
            pages=array("q", [self._pages]), window_pages=array("q", [self._window_pages]), state_slot=self._slots
        )

    def bounded(self) -> Iterator[BoundedCache]:
        """New bookkeeping for the window pages and state slots, with all of them free."""
        if self.window:
            yield WindowPages(self._window_pages, self.window, self._backend.limits.max_chunk_tokens)
        if self.stateful:
            yield StateSlots(self._slots, self._copy_slot)

    @torch.inference_mode()
    def _copy_slot(self, source: int, target: int) -> None:
        recent = [layer.recent.unflatten(0, (-1, RECENT_TOKENS)) for layer in self._convolutions]
        for tensor in (*recent, *(layer.states for layer in self._recurrences)):
            tensor[target] = tensor[source]

    def _slides(self, layer: AttentionLayer) -> bool:
        return bool(self.window and layer.window)

    def _count_window_pages(self, pages: int, streams: int) -> int:
        """Enough window pages for one stream to compute a prompt while the others decode."""
        prompt = max_window_pages(self.window, self._backend.limits.max_chunk_tokens)
        return min(pages, prompt + (streams - 1) * max_window_pages(self.window, 1))
