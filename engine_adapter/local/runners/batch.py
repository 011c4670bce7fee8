"""A step's chunks as the paged runner sees them: all tokens in one row, described by one array of integers.

One array is one copy to the device, and a CUDA graph can read it from a fixed address.
"""

from array import array
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from engine_adapter.local.pages import PAGE, Ids, pages_for
from engine_adapter.local.runners.layers import RECENT, UnfitError
from engine_adapter.local.runners.layers import Layer as Layer
from engine_adapter.local.runners.runner import Chunk
from engine_adapter.local.windows import first_visible_page

if TYPE_CHECKING:
    from engine_adapter.local.runners.backend import Backend


class Tile(NamedTuple):
    """A few tokens of one chunk, which attend together."""

    row: int
    tokens: int
    position: int
    page_list: int
    """Where its chunk's pages start in `Batch.pages`, or would if the old pages of a window were listed."""


class Span(NamedTuple):
    """One chunk, as a recurrent layer sees it."""

    row: int
    tokens: int
    position: int
    slot: int
    replayed: int
    """So many tokens before `position` are accepted drafts, which the stored state has yet to take in."""
    settled: int
    """The state is stored after this many of its tokens. Zero leaves the stored one as it is."""


TILE_FIELDS, SPAN_FIELDS = len(Tile._fields), len(Span._fields)
MOST_FIELDS = 7 + 2 * TILE_FIELDS + SPAN_FIELDS
"""The most integers that a token adds to a layout, besides its pages."""


class Shape(NamedTuple):
    """What the host knows of a layout."""

    tokens: int
    rows: int
    tiles: int
    tile_tokens: int
    windowed: bool
    spans: int
    known_spans: tuple[Span, ...]
    """Empty if the shape is fixed."""


def lay_out(
    chunks: list[Chunk], tile_tokens: int, *, fixed: bool = False, window: int = 0, stateful: bool = False
) -> tuple[npt.NDArray[np.int64], Shape]:
    """With `fixed`, the shape depends on the number of tokens alone: spare rows, tiles and spans are zero."""
    tokens, positions, keep, pages = (array("q") for _ in range(4))
    for chunk in chunks:
        tokens += chunk.tokens
        positions.extend(range(chunk.start, chunk.end))
        keep.extend(range(len(tokens) - chunk.rows, len(tokens)))
    least = len(tokens) if fixed else 0
    slots, tiles = _tiles(chunks, tile_tokens, 0, pages)
    layout = tokens + positions + _padded(keep, least) + slots + _padded(tiles, least * TILE_FIELDS)
    if window:
        slots, tiles = _tiles(chunks, tile_tokens, window, pages)
        layout += slots + _padded(tiles, least * TILE_FIELDS)
    spans = _spans(chunks) if stateful else ()
    if spans:
        layout += _by_token(spans) + _padded(array("q", [n for span in spans for n in span]), least * SPAN_FIELDS)
    shape = Shape(
        tokens=len(tokens),
        rows=least or len(keep),
        tiles=least or len(tiles) // TILE_FIELDS,
        tile_tokens=tile_tokens,
        windowed=window > 0,
        spans=(least or len(spans)) if spans else 0,
        known_spans=() if fixed else spans,
    )
    return np.asarray(layout + pages), shape


def _tiles(chunks: list[Chunk], tile_tokens: int, window: int, listed: Ids) -> tuple[Ids, Ids]:
    """Where each token is written, and the tiles. The pages that they read are added to `listed`."""
    slots, tiles = array("q"), array("q")
    for chunk in chunks:
        pages, start, end, oldest = chunk.table.pages, chunk.start, chunk.end, 0
        if window:
            pages, oldest = chunk.table.window_pages or pages, first_visible_page(start, window)
        for at in range(start, end, tile_tokens):
            tiles.extend(Tile(len(slots) + at - start, min(tile_tokens, end - at), at, len(listed) - oldest))
        slots.extend([pages[position // PAGE] * PAGE + position % PAGE for position in range(start, end)])
        listed += pages[oldest : pages_for(end)]
    return slots, tiles


def _spans(chunks: list[Chunk]) -> tuple[Span, ...]:
    spans, row = [], 0
    for table, start, tokens, _, drafted in chunks:
        spans.append(Span(row, len(tokens), start, table.slot, start - table.settled, len(tokens) - drafted))
        row += len(tokens)
    return tuple(spans)


def _by_token(spans: tuple[Span, ...]) -> Ids:
    """`Batch.owners` and then `Batch.recent`."""
    owners, recent = array("q"), array("q")
    for index, span in enumerate(spans):
        end, kept = span.position + span.tokens, min(span.tokens, RECENT)
        owners.extend([index] * span.tokens)
        recent.extend([-1] * (span.tokens - kept) + [recent_row(span, at) for at in range(end - kept, end)])
    return owners + recent


def recent_row(span: Span, position: int) -> int:
    return span.slot * RECENT + position % RECENT


def _padded(values: Ids, length: int) -> Ids:
    return values + array("q", [0]) * (length - len(values))


class Batch:
    """Views of a layout on the device. It travels through the model to each layer as a keyword argument."""

    owners: Tensor
    """The span of each token."""
    recent: Tensor
    """The row of a layer's `recent` that keeps each token. Early tokens of a long chunk go to the spare slot's last."""

    def __init__(
        self, layout: Tensor, shape: Shape, layers: dict[nn.Module, Layer], backend: "Backend", hidden: Tensor | None
    ) -> None:
        sizes = [shape.tokens, shape.tokens, shape.rows]
        sizes += [shape.tokens, shape.tiles * TILE_FIELDS] * (1 + shape.windowed)
        sizes += [shape.tokens, shape.tokens, shape.spans * SPAN_FIELDS] if shape.spans else []
        parts: tuple[Tensor, ...] = layout.split([*sizes, len(layout) - sum(sizes)])
        self.tokens, self.positions, self.keep, *rest, self.pages = parts
        if shape.spans:
            *rest, self.owners, self.recent, self.spans = rest
        self.slots, self._tiles = rest[:2]
        self._window_slots, self._window_tiles = rest[-2:]
        self.shape, self.layers, self.backend = shape, layers, backend
        self.hidden = hidden
        """A second input, for a network that takes one."""
        self.memo: dict[Any, Any] = {}
        """What a backend works out once for all layers."""

    @staticmethod
    def among(options: dict[str, Any]) -> "Batch":
        """The batch in the keyword arguments that a layer passes on."""
        if (batch := options.get("batch")) is None:
            raise UnfitError("its layers drop the arguments that they do not know")
        assert isinstance(batch, Batch)
        return batch

    def slots_of(self, layer: Layer) -> Tensor:
        """Where in the layer's cache each token is written."""
        return self._window_slots if layer.window else self.slots

    def tiles_of(self, layer: Layer) -> Tensor:
        """The fields of each tile, one after another."""
        return self._window_tiles if layer.window else self._tiles


def upload(values: npt.NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
