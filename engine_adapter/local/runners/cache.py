"""The paged runner's memory. Each layer has one of three kinds: pages, window pages or state slots.

Pages grow with the context, and are counted in tokens. The other two do not, and are counted in streams.
"""

from array import array
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from engine_adapter.local.pages import PAGE, Bounded, Table
from engine_adapter.local.runners.backend import Backend
from engine_adapter.local.runners.layers import RECENT, Layer
from engine_adapter.local.runners.mixers import Mixers
from engine_adapter.local.slots import Slots
from engine_adapter.local.windows import Windows, most_window_pages


class Cache:
    """Sizes and makes the tensors of a network's layers. Each has one spare page or slot, for padding to write to."""

    def __init__(
        self, layers: dict[nn.Module, Layer], mixers: Mixers, backend: Backend, dtype: torch.dtype, *, slide: bool
    ) -> None:
        """Unless they may `slide`, window layers keep all their pages as other layers do."""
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
        """In bytes, without the spares."""
        states = sum(layer.heads * layer.key_size * layer.value_size for layer in self._recurrences)
        recent = RECENT * sum(sum(layer.input_sizes) for layer in self._recurrences)
        convolved = RECENT * sum(layer.weight.shape[1] for layer in self._convolutions)
        slot = (states + recent) * torch.float32.itemsize + convolved * self._dtype.itemsize
        windows = self._count_window_pages(pages, streams) * self.token_bytes(sliding=True)
        return (pages * self.token_bytes(sliding=False) + windows) * PAGE + streams * slot

    def allocate(self, pages: int, streams: int, device: torch.device) -> None:
        def new(*shape: int, dtype: torch.dtype = self._dtype) -> Tensor:
            return self._backend.new_cache(shape, dtype, device)

        self._pages, self._window_pages, self._slots = pages, self._count_window_pages(pages, streams), streams
        for layer in self.layers.values():
            count = self._window_pages if self._slides(layer) else pages
            layer.cache = new(layer.stored_heads, (count + 1) * PAGE, layer.head_size)
            if layer.sinks is not None:
                layer.sinks = layer.sinks.detach().to(device, torch.float32)
        for convolution in self._convolutions:
            convolution.recent = new((streams + 1) * RECENT, convolution.weight.shape[1])
            convolution.weight = convolution.weight.to(device, self._dtype)
            if convolution.bias is not None:
                convolution.bias = convolution.bias.to(device, self._dtype)
        for each in self._recurrences:
            each.states = new(streams + 1, each.heads, each.key_size, each.value_size, dtype=torch.float32)
            each.recent = new((streams + 1) * RECENT, sum(each.input_sizes), dtype=torch.float32)

    def spare(self) -> Table:
        return Table(pages=array("q", [self._pages]), window_pages=array("q", [self._window_pages]), slot=self._slots)

    def bounded(self) -> Iterator[Bounded]:
        """New holders for what is not in pages."""
        if self.window:
            yield Windows(self._window_pages, self.window, self._backend.pace.longest_chunk)
        if self.stateful:
            yield Slots(self._slots, self._copy_slot)

    @torch.inference_mode()
    def _copy_slot(self, source: int, target: int) -> None:
        recent = [layer.recent.unflatten(0, (-1, RECENT)) for layer in self._convolutions]
        for tensor in (*recent, *(layer.states for layer in self._recurrences)):
            tensor[target] = tensor[source]

    def _slides(self, layer: Layer) -> bool:
        return bool(self.window and layer.window)

    def _count_window_pages(self, pages: int, streams: int) -> int:
        """Enough for one stream to compute a prompt while the others decode."""
        prompt = most_window_pages(self.window, self._backend.pace.longest_chunk)
        return min(pages, prompt + (streams - 1) * most_window_pages(self.window, 1))
