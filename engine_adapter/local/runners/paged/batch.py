"""A step's chunks as the paged runner sees them: all tokens in one row, described by one array of integers.

That array is the layout. It takes one copy to the device, and a CUDA graph can read it from a fixed address.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from engine_adapter.local.cache.pages import PAGE_TOKENS, Ids, pages_for
from engine_adapter.local.cache.window_pages import first_visible_page
from engine_adapter.local.runners.base import Chunk
from engine_adapter.local.runners.paged.layers import RECENT_TOKENS, AttentionLayer, UnsupportedModelError


class Tile(NamedTuple):
    """A few consecutive tokens of one chunk, whose attention is computed together. Kernels read the fields by index."""

    row: int
    """The index of its first token in the batch."""
    tokens: int
    position: int
    page_list: int
    """Where its chunk's pages start in `Batch.pages`, or would if the old pages of a window were listed."""


class Span(NamedTuple):
    """One chunk, as a recurrent layer sees it. Kernels read the fields by index."""

    row: int
    tokens: int
    position: int
    state_slot: int
    replayed: int
    """This many tokens before `position` are accepted drafts, which the stored state does not include yet."""
    committed: int
    """The state is stored after this many of the span's tokens. Zero leaves the stored state as it is."""


TILE_FIELDS, SPAN_FIELDS = len(Tile._fields), len(Span._fields)
MAX_FIELDS_PER_TOKEN = 7 + 2 * TILE_FIELDS + SPAN_FIELDS
"""The most integers that a token adds to a layout, besides its pages.

The seven are its id, position, row of logits, two cache slots, span index and row of `recent`.
"""


class BatchShape(NamedTuple):
    """The sizes of a layout's parts, which the host needs in order to split it."""

    tokens: int
    rows: int
    tiles: int
    tile_tokens: int
    windowed: bool
    """Whether the layout has a second set of slots and tiles, for window pages."""
    spans: int
    known_spans: tuple[Span, ...]
    """The spans themselves. It is empty for a CUDA graph, whose shape must not depend on them."""


def lay_out(
    chunks: list[Chunk], tile_tokens: int, *, fixed: bool = False, window: int = 0, stateful: bool = False
) -> tuple[npt.NDArray[np.int64], BatchShape]:
    """Pack chunks into a layout. With `fixed`, pad it with zeros so that its shape depends only on the token count."""
    tokens, positions, keep, pages = (array("q") for _ in range(4))
    for chunk in chunks:
        tokens += chunk.tokens
        positions.extend(range(chunk.start, chunk.end))
        keep.extend(range(len(tokens) - chunk.rows, len(tokens)))
    padded_count = len(tokens) if fixed else 0
    slots, tiles = _tiles(chunks, tile_tokens, 0, pages)
    layout = tokens + positions + _padded(keep, padded_count) + slots + _padded(tiles, padded_count * TILE_FIELDS)
    if window:
        slots, tiles = _tiles(chunks, tile_tokens, window, pages)
        layout += slots + _padded(tiles, padded_count * TILE_FIELDS)
    spans = _spans(chunks) if stateful else ()
    if spans:
        span_fields = array("q", [n for span in spans for n in span])
        layout += _per_token_fields(spans) + _padded(span_fields, padded_count * SPAN_FIELDS)
    shape = BatchShape(
        tokens=len(tokens),
        rows=padded_count or len(keep),
        tiles=padded_count or len(tiles) // TILE_FIELDS,
        tile_tokens=tile_tokens,
        windowed=window > 0,
        spans=(padded_count or len(spans)) if spans else 0,
        known_spans=() if fixed else spans,
    )
    return np.asarray(layout + pages), shape


def _tiles(chunks: list[Chunk], tile_tokens: int, window: int, listed: Ids) -> tuple[Ids, Ids]:
    """Each token's slot in the cache, and the tiles. The pages that the tiles read are appended to `listed`."""
    slots, tiles = array("q"), array("q")
    for chunk in chunks:
        pages, start, end, oldest = chunk.table.pages, chunk.start, chunk.end, 0
        if window:
            pages, oldest = chunk.table.window_pages or pages, first_visible_page(start, window)
        for at in range(start, end, tile_tokens):
            tiles.extend(Tile(len(slots) + at - start, min(tile_tokens, end - at), at, len(listed) - oldest))
        slots.extend([pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(start, end)])
        listed += pages[oldest : pages_for(end)]
    return slots, tiles


def _spans(chunks: list[Chunk]) -> tuple[Span, ...]:
    spans, row = [], 0
    for table, start, tokens, _, drafted in chunks:
        spans.append(Span(row, len(tokens), start, table.state_slot, start - table.committed, len(tokens) - drafted))
        row += len(tokens)
    return tuple(spans)


def _per_token_fields(spans: tuple[Span, ...]) -> Ids:
    """The values of `Batch.owners`, followed by those of `Batch.recent`."""
    owners, recent = array("q"), array("q")
    for index, span in enumerate(spans):
        end, kept = span.position + span.tokens, min(span.tokens, RECENT_TOKENS)
        owners.extend([index] * span.tokens)
        recent.extend([-1] * (span.tokens - kept) + [recent_row(span, at) for at in range(end - kept, end)])
    return owners + recent


def recent_row(span: Span, position: int) -> int:
    """The row of a layer's `recent` that keeps the input at this position."""
    return span.state_slot * RECENT_TOKENS + position % RECENT_TOKENS


def _padded(values: Ids, length: int) -> Ids:
    return values + array("q", [0]) * (length - len(values))


class Batch:
    """Views of a layout on the device. It travels through the model to each layer as a keyword argument."""

    owners: Tensor
    """For each token, the index of its span."""
    recent: Tensor
    """For each token, its row in a layer's `recent`. A long chunk's early tokens get -1, a row of the spare slot."""

    def __init__(
        self, layout: Tensor, shape: BatchShape, layers: dict[nn.Module, AttentionLayer], hidden: Tensor | None
    ) -> None:
        sizes = [shape.tokens, shape.tokens, shape.rows]
        sizes += [shape.tokens, shape.tiles * TILE_FIELDS] * (2 if shape.windowed else 1)
        if shape.spans:
            sizes += [shape.tokens, shape.tokens, shape.spans * SPAN_FIELDS]
        parts: tuple[Tensor, ...] = layout.split([*sizes, len(layout) - sum(sizes)])
        # `keep` lists the tokens whose logits are wanted, and `pages` the pages that the tiles read.
        self.tokens, self.positions, self.keep, *rest, self.pages = parts
        if shape.spans:
            *rest, self.owners, self.recent, self.spans = rest
        self.slots, self._tiles = rest[:2]
        self._window_slots, self._window_tiles = rest[-2:]  # With no window pages, these are the same two.
        self.shape, self.layers = shape, layers
        self.hidden = hidden
        """The model's hidden states, which an MTP head takes as a second input."""
        self.memo: dict[Any, Any] = {}
        """Holds what a compute backend works out once in a step, for all layers to use."""

    @staticmethod
    def from_kwargs(options: dict[str, Any]) -> "Batch":
        """The batch in the keyword arguments that a layer passes on."""
        if (batch := options.get("batch")) is None:
            raise UnsupportedModelError("its layers drop the arguments that they do not know")
        assert isinstance(batch, Batch)
        return batch

    def slot_mapping(self, layer: AttentionLayer) -> Tensor:
        """For each token, the slot of the layer's cache that its key and value are written to."""
        return self._window_slots if layer.window else self.slots

    def tiles_of(self, layer: AttentionLayer) -> Tensor:
        """The fields of each tile, one after another."""
        return self._window_tiles if layer.window else self._tiles


def upload(values: npt.NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
