"""Which tokens of a step attend together, and to which slots of the cache. Worked out once for all layers of a shape.

Only slots that a sequence has written are listed, so the cache needs no clearing.
"""

import sys
from typing import NamedTuple

import torch
from torch import Tensor

from engine_adapter.local.pages import PAGE
from engine_adapter.local.runners.batch import Batch, Layer, Tile

CALL = 384
"""A call of its own costs about as much as attending to this many more tokens."""
MOST_CONTEXT = 2048
"""No more tiles join a group that has this many keys, so that their copy stays in the processor's cache."""


class Group(NamedTuple):
    """Neighbouring tiles with the same number of tokens. The heads that share a key head count as more queries."""

    rows: slice
    tokens: int
    """Of each tile."""
    places: Tensor
    """[keys or values, tile, key head, context]: rows of the flattened cache. The last one is repeated as padding."""
    bias: Tensor
    """[tile, 1, query, context]: minus infinity where a query may not look."""


def groups(batch: Batch, layer: Layer) -> list[Group]:
    runs: list[list[Tile]] = []
    for chunk in map(Tile._make, batch.tiles.tolist()):
        for tile in _split_if_short(chunk):
            if runs and _belongs(tile, runs[-1]):
                runs[-1].append(tile)
            else:
                runs.append([tile])
    return [_group(run, batch.pages, layer) for run in runs]


def _split_if_short(tile: Tile) -> list[Tile]:
    """As single tokens, a draft on a short context joins the sequences that decode beside it."""
    row, tokens, position, page_list = tile
    if (tokens - 1) * (position + tokens) > CALL:
        return [tile]
    return [Tile(row + offset, 1, position + offset, page_list) for offset in range(tokens)]


def _belongs(tile: Tile, run: list[Tile]) -> bool:
    alike = tile.tokens == run[0].tokens and abs(tile.position - run[0].position) <= CALL // 3
    return alike and len(run) * (tile.position + tile.tokens) < MOST_CONTEXT


def _group(tiles: list[Tile], pages: Tensor, layer: Layer) -> Group:
    tokens, window, sharing = tiles[0].tokens, layer.window or sys.maxsize, layer.heads // layer.kv_heads
    _, _, starts, page_lists = torch.tensor(tiles).T[:, :, None]
    oldest = (starts - window + 1).clamp(min=0)
    length = int((starts + tokens - oldest).max())
    if tokens > 1:
        length += -length % PAGE  # oneDNN compiles a kernel for each new shape.
    context = oldest + torch.arange(length)

    written = context.minimum(starts + tokens - 1)
    slots = pages[page_lists + written // PAGE] * PAGE + written % PAGE
    heads = torch.arange(2 * layer.kv_heads).view(2, 1, -1, 1)
    places = (heads * layer.cache.shape[1] + slots[:, None]).int()

    queries = (starts + torch.arange(tokens * sharing) // sharing)[:, None, :, None]
    keys = context[:, None, None, :]
    hidden = (keys > queries) | (keys <= queries - window)
    bias = torch.zeros(hidden.shape, dtype=layer.cache.dtype).masked_fill_(hidden, -torch.inf)
    return Group(slice(tiles[0].row, tiles[-1].row + tokens), tokens, places, bias)
