"""Which tokens of a step attend together, and to which slots of the cache. Worked out once for all layers of a shape.

Only slots that a sequence has written are listed, so the cache needs no clearing.
"""

import sys
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from engine_adapter.local.pages import PAGE
from engine_adapter.local.runners.batch import TILE_FIELDS, Batch, Tile
from engine_adapter.local.runners.layers import Layer

CALL = 384
"""A call of its own costs about as much as attending to this many more tokens."""
MOST_CONTEXT = 2048
"""No more tiles join a group that has this many keys, so that their copy stays in the processor's cache."""
MOST_SHARING = 64
"""With more tokens than this, reading their keys is a small part of the work."""


class Group(NamedTuple):
    """Neighbouring tiles with the same number of tokens. The heads that share a key head count as more queries."""

    rows: slice
    tokens: int
    """Of each tile."""
    places: Tensor
    """[keys or values, tile, key head, context]: rows of the flattened cache. The last one is repeated as padding.

    A latent cache has only keys, which serve as values too.
    """
    bias: Tensor
    """[tile, 1, query, context]: minus infinity where a query may not look."""


class Family(NamedTuple):
    """Neighbouring tiles that start with the same pages, as choices and agents with one system prompt do."""

    tiles: list[Tile]
    shared: int
    """In tokens."""


def groups(batch: Batch, layer: Layer) -> list[Group]:
    tiles, found = list(map(Tile._make, batch.tiles_of(layer).view(-1, TILE_FIELDS).tolist())), []
    families = [Family([tile], 0) for tile in tiles] if layer.window else _families(tiles, batch.pages)
    for alone, neighbours in groupby(families, lambda family: len(family.tiles) == 1):
        if alone:
            singles = (part for family in neighbours for part in _split_if_short(family.tiles[0]))
            found += [_side_by_side(run, batch.pages, layer) for run in _alike(singles)]
        else:
            found += [_as_one_tile(family, batch.pages, layer) for family in neighbours]
    return found


def _families(tiles: list[Tile], pages: Tensor) -> list[Family]:
    families: list[Family] = []
    for tile in tiles:
        if families and (larger := _adopt(families[-1], tile, pages)):
            families[-1] = larger
        else:
            families.append(Family([tile], tile.position // PAGE * PAGE))
    return families


def _adopt(family: Family, tile: Tile, pages: Tensor) -> Family | None:
    """Every query also scores the keys of the others, which pays while those are few beside the shared ones."""
    tiles, count = [*family.tiles, tile], min(family.shared, tile.position) // PAGE
    if count * PAGE < CALL or sum(each.tokens for each in tiles) > MOST_SHARING:
        return None
    theirs, ours = (pages.numpy()[each.page_list :][:count] for each in (tiles[0], tile))
    shared = int((theirs == ours).cumprod().sum()) * PAGE
    own = sum(each.position + each.tokens - shared for each in tiles)
    return Family(tiles, shared) if 2 * own <= shared else None


def _as_one_tile(family: Family, pages: Tensor, layer: Layer) -> Group:
    """The shared keys once, and then each tile's own. A query sees the first, and its own as far as itself."""
    tiles, shared = family
    slots, length = [_slots(pages, tiles[0].page_list, torch.arange(shared))], shared
    seen: list[tuple[int, int]] = []
    for tile in tiles:
        slots.append(_slots(pages, tile.page_list, torch.arange(shared, tile.position + tile.tokens)))
        seen += [(length, length + tile.position + offset - shared) for offset in range(tile.tokens)]
        length += len(slots[-1])
    slots.append(slots[-1][-1:].expand(-length % (8 * PAGE)))  # oneDNN compiles a kernel for each new shape.
    context = torch.cat(slots)
    first, last = torch.tensor(seen).repeat_interleave(layer.heads // layer.kv_heads, 0).T[:, :, None]
    keys = torch.arange(len(context))
    hidden = (keys >= shared) & ((keys < first) | (keys > last))
    return _group(tiles, len(seen), context[None], hidden[None], layer)


def _split_if_short(tile: Tile) -> list[Tile]:
    """As single tokens, a draft on a short context joins the sequences that decode beside it."""
    row, tokens, position, page_list = tile
    if (tokens - 1) * (position + tokens) > CALL:
        return [tile]
    return [Tile(row + offset, 1, position + offset, page_list) for offset in range(tokens)]


def _alike(tiles: Iterable[Tile]) -> list[list[Tile]]:
    runs: list[list[Tile]] = []
    for tile in tiles:
        if runs and _belongs(tile, runs[-1]):
            runs[-1].append(tile)
        else:
            runs.append([tile])
    return runs


def _belongs(tile: Tile, run: list[Tile]) -> bool:
    alike = tile.tokens == run[0].tokens and abs(tile.position - run[0].position) <= CALL // 3
    return alike and len(run) * (tile.position + tile.tokens) < MOST_CONTEXT


def _side_by_side(tiles: list[Tile], pages: Tensor, layer: Layer) -> Group:
    tokens, window, sharing = tiles[0].tokens, layer.window or sys.maxsize, layer.heads // layer.kv_heads
    _, _, starts, page_lists = torch.tensor(tiles).T[:, :, None]
    oldest = (starts - window + 1).clamp(min=0)
    length = int((starts + tokens - oldest).max())
    if tokens > 1:
        length += -length % PAGE  # Fewer shapes, again.
    context = oldest + torch.arange(length)
    slots = _slots(pages, page_lists, context.minimum(starts + tokens - 1))
    queries, keys = (starts + torch.arange(tokens * sharing) // sharing)[:, :, None], context[:, None, :]
    return _group(tiles, tokens, slots, (keys > queries) | (keys <= queries - window), layer)


def _slots(pages: Tensor, page_list: Tensor | int, positions: Tensor) -> Tensor:
    return pages[page_list + positions // PAGE] * PAGE + positions % PAGE


def _group(tiles: list[Tile], tokens: int, slots: Tensor, hidden: Tensor, layer: Layer) -> Group:
    """`slots` is [tile, context], and `hidden` is [tile, query, context]."""
    heads = torch.arange(layer.stored_heads).view(-1, 1, layer.kv_heads, 1)
    places = (heads * layer.cache.shape[1] + slots[:, None]).int()
    bias = torch.zeros(hidden.shape, dtype=layer.cache.dtype).masked_fill_(hidden, -torch.inf)
    return Group(slice(tiles[0].row, tiles[-1].row + tiles[-1].tokens), tokens, places, bias[:, None])
