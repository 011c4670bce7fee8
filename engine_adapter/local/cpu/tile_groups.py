"""Groups a step's tiles so that one torch call attends for each group. Layers of one shape share the groups.

Only slots that a sequence has written are listed, so the cache needs no clearing.
"""

import sys
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from engine_adapter.local.cache.pages import PAGE_TOKENS
from engine_adapter.local.runners.paged.batch import TILE_FIELDS, Batch, Tile
from engine_adapter.local.runners.paged.layers import AttentionLayer

CALL_COST_TOKENS = 384
"""One more torch call costs about as much as attending to this many more tokens."""
MAX_GROUP_KEYS = 2048
"""No more tiles join a group that has this many keys, so that their copy stays in the processor's cache."""
MAX_SHARING_TOKENS = 64
"""At most this many tokens read a shared prefix together. With more, reading keys is a small part of the work."""


class TileGroup(NamedTuple):
    """Neighbouring tiles with the same number of tokens. The heads that share a key head count as more queries."""

    rows: slice
    tokens: int
    """The number of tokens in each tile."""
    places: Tensor
    """[keys or values, tile, key head, context]: rows of the flattened cache. The last one is repeated as padding.

    A latent cache has only keys, which serve as values too.
    """
    bias: Tensor
    """[tile, 1, query, context]: minus infinity where a query may not look."""


class SharedPrefix(NamedTuple):
    """Neighbouring tiles that start with the same pages, as choices and agents with one system prompt do."""

    tiles: list[Tile]
    shared: int
    """The length of the shared prefix, in tokens."""


def group_tiles(batch: Batch, layer: AttentionLayer) -> list[TileGroup]:
    tiles = list(map(Tile._make, batch.tiles_of(layer).view(-1, TILE_FIELDS).tolist()))
    found = []
    prefixes = [SharedPrefix([tile], 0) for tile in tiles] if layer.window else _shared_prefixes(tiles, batch.pages)
    for alone, neighbours in groupby(prefixes, lambda prefix: len(prefix.tiles) == 1):
        if alone:
            singles = (part for prefix in neighbours for part in _split_if_short(prefix.tiles[0]))
            found += [_side_by_side(run, batch.pages, layer) for run in _similar_runs(singles)]
        else:
            found += [_as_one_tile(prefix, batch.pages, layer) for prefix in neighbours]
    return found


def _shared_prefixes(tiles: list[Tile], pages: Tensor) -> list[SharedPrefix]:
    prefixes: list[SharedPrefix] = []
    for tile in tiles:
        if prefixes and (larger := _try_to_add(prefixes[-1], tile, pages)):
            prefixes[-1] = larger
        else:
            prefixes.append(SharedPrefix([tile], tile.position // PAGE_TOKENS * PAGE_TOKENS))
    return prefixes


def _try_to_add(prefix: SharedPrefix, tile: Tile, pages: Tensor) -> SharedPrefix | None:
    """The prefix with one more tile, or None if sharing would not pay.

    Every query also scores the other tiles' own keys, which pays only while those are few beside the shared keys.
    """
    tiles, count = [*prefix.tiles, tile], min(prefix.shared, tile.position) // PAGE_TOKENS
    if count * PAGE_TOKENS < CALL_COST_TOKENS or sum(each.tokens for each in tiles) > MAX_SHARING_TOKENS:
        return None
    theirs, ours = (pages.numpy()[each.page_list :][:count] for each in (tiles[0], tile))
    shared = int((theirs == ours).cumprod().sum()) * PAGE_TOKENS
    own = sum(each.position + each.tokens - shared for each in tiles)
    return SharedPrefix(tiles, shared) if 2 * own <= shared else None


def _as_one_tile(prefix: SharedPrefix, pages: Tensor, layer: AttentionLayer) -> TileGroup:
    """List the shared keys once, and then each tile's own. A query sees the shared keys, and its own up to itself."""
    tiles, shared = prefix
    slots, length = [_slots(pages, tiles[0].page_list, torch.arange(shared))], shared
    seen: list[tuple[int, int]] = []
    for tile in tiles:
        slots.append(_slots(pages, tile.page_list, torch.arange(shared, tile.position + tile.tokens)))
        seen += [(length, length + tile.position + offset - shared) for offset in range(tile.tokens)]
        length += len(slots[-1])
    # The context is padded to a round length, since oneDNN compiles a kernel for each new shape.
    slots.append(slots[-1][-1:].expand(-length % (8 * PAGE_TOKENS)))
    context = torch.cat(slots)
    first, last = torch.tensor(seen).repeat_interleave(layer.heads // layer.kv_heads, 0).T[:, :, None]
    keys = torch.arange(len(context))
    masked = (keys >= shared) & ((keys < first) | (keys > last))
    return _group(tiles, len(seen), context[None], masked[None], layer)


def _split_if_short(tile: Tile) -> list[Tile]:
    """Split a draft on a short context into single tokens, so that it can join the sequences that decode beside it."""
    row, tokens, position, page_list = tile
    if (tokens - 1) * (position + tokens) > CALL_COST_TOKENS:
        return [tile]
    return [Tile(row + offset, 1, position + offset, page_list) for offset in range(tokens)]


def _similar_runs(tiles: Iterable[Tile]) -> list[list[Tile]]:
    """Collect neighbouring tiles with the same number of tokens and contexts of about the same length."""
    runs: list[list[Tile]] = []
    for tile in tiles:
        if runs and _fits_run(tile, runs[-1]):
            runs[-1].append(tile)
        else:
            runs.append([tile])
    return runs


def _fits_run(tile: Tile, run: list[Tile]) -> bool:
    alike = tile.tokens == run[0].tokens and abs(tile.position - run[0].position) <= CALL_COST_TOKENS // 3
    return alike and len(run) * (tile.position + tile.tokens) < MAX_GROUP_KEYS


def _side_by_side(tiles: list[Tile], pages: Tensor, layer: AttentionLayer) -> TileGroup:
    """Group tiles that each have a context of their own, padded to the longest."""
    tokens, window, sharing = tiles[0].tokens, layer.window or sys.maxsize, layer.heads // layer.kv_heads
    _, _, starts, page_lists = torch.tensor(tiles).T[:, :, None]
    oldest = (starts - window + 1).clamp(min=0)
    length = int((starts + tokens - oldest).max())
    if tokens > 1:
        length += -length % PAGE_TOKENS  # A round length means fewer shapes for oneDNN to compile.
    context = oldest + torch.arange(length)
    slots = _slots(pages, page_lists, context.minimum(starts + tokens - 1))
    queries, keys = (starts + torch.arange(tokens * sharing) // sharing)[:, :, None], context[:, None, :]
    return _group(tiles, tokens, slots, (keys > queries) | (keys <= queries - window), layer)


def _slots(pages: Tensor, page_list: Tensor | int, positions: Tensor) -> Tensor:
    return pages[page_list + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


def _group(tiles: list[Tile], tokens: int, slots: Tensor, masked: Tensor, layer: AttentionLayer) -> TileGroup:
    """`slots` is [tile, context], and `masked` is [tile, query, context]."""
    heads = torch.arange(layer.stored_heads).view(-1, 1, layer.kv_heads, 1)
    places = (heads * layer.cache.shape[1] + slots[:, None]).int()
    bias = torch.zeros(masked.shape, dtype=layer.cache.dtype).masked_fill_(masked, -torch.inf)
    return TileGroup(slice(tiles[0].row, tiles[-1].row + tiles[-1].tokens), tokens, places, bias[:, None])
