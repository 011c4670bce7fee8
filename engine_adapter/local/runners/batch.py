"""A step's chunks as the paged runner sees them: all tokens in one row, described by one array of integers.

One array is one copy to the device, and a CUDA graph can read it from a fixed address.
"""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from engine_adapter.local.pages import PAGE, pages_for
from engine_adapter.local.runners.runner import Chunk

if TYPE_CHECKING:
    from engine_adapter.local.runners.backend import Backend


class Tile(NamedTuple):
    """A few tokens of one chunk, which attend together."""

    row: int
    tokens: int
    position: int
    page_list: int
    """Where its chunk's pages start in `Batch.pages`."""


TILE_FIELDS = len(Tile._fields)


@dataclass(slots=True)
class Layer:
    """One attention layer: how it attends, and its cache."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    cache: Tensor = field(default_factory=lambda: torch.empty(0))
    """[the key heads and then the value heads, slot, head size], so that a head's context is read in long runs."""


class Shape(NamedTuple):
    tokens: int
    rows: int
    tiles: int
    tile_tokens: int


def lay_out(chunks: list[Chunk], tile_tokens: int, *, fixed: bool = False) -> tuple[npt.NDArray[np.int64], Shape]:
    """With `fixed`, the shape depends on the number of tokens alone: spare rows and tiles are zero."""
    tokens, positions, slots, keep, tiles, pages = (array("q") for _ in range(6))
    for table, start, ids, rows in chunks:
        first, end = len(tokens), start + len(ids)
        tokens += ids
        positions.extend(range(start, end))
        slots.extend([table.pages[position // PAGE] * PAGE + position % PAGE for position in range(start, end)])
        keep.extend(range(len(tokens) - rows, len(tokens)))
        for offset in range(0, len(ids), tile_tokens):
            tiles.extend(Tile(first + offset, min(tile_tokens, len(ids) - offset), start + offset, len(pages)))
        pages += table.pages[: pages_for(end)]
    if fixed:
        keep.extend([0] * (len(tokens) - len(keep)))
        tiles.extend([0] * (len(tokens) * TILE_FIELDS - len(tiles)))
    shape = Shape(len(tokens), len(keep), len(tiles) // TILE_FIELDS, tile_tokens)
    return np.asarray(tokens + positions + slots + keep + tiles + pages), shape


class Batch:
    """Views of a layout on the device. It travels through the model to each attention layer as a keyword argument."""

    def __init__(
        self, layout: Tensor, shape: Shape, layers: dict[nn.Module, Layer], backend: "Backend", hidden: Tensor | None
    ) -> None:
        sizes = [shape.tokens] * 3 + [shape.rows, shape.tiles * TILE_FIELDS]
        self.tokens, self.positions, self.slots, self.keep, tiles, self.pages = layout.split(
            [*sizes, len(layout) - sum(sizes)]
        )
        self.tiles = tiles.view(-1, TILE_FIELDS)
        self.shape, self.layers, self.backend = shape, layers, backend
        self.hidden = hidden
        """A second input, for a network that takes one."""
        self.memo: dict[Any, Any] = {}
        """What a backend works out once for all layers."""


def upload(values: npt.NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
