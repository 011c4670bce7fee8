"""Prefix reuse for the general runner: copies of whole caches, since a recurrent state has no pages to share.

Nor can such a state go back, so it is copied shortly before the end of a prompt.
"""

from collections import OrderedDict
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor

from engine_adapter.local.pages import Ids


class Snapshot(NamedTuple):
    length: int
    cache: Any
    size: int


class Snapshots:
    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[bytes, bytes], Snapshot] = OrderedDict()
        """By salt and tokens, the least recently used first."""
        self._size = 0

    def longest(self, salt: bytes, tokens: Ids) -> tuple[int, Any]:
        """How many leading tokens are known, and a cache of them for the caller. The last token is never among them."""
        text = tokens[:-1].tobytes()
        keys = [key for key in self._kept if key[0] == salt and text.startswith(key[1])]
        if not keys:
            return 0, None
        key = max(keys)
        self._kept.move_to_end(key)
        return self._kept[key].length, deepcopy(self._kept[key].cache)

    def save(self, salt: bytes, tokens: Ids, cache: Any) -> None:
        if (key := (salt, tokens.tobytes())) not in self._kept:
            copies: dict[int, Any] = {}
            copy = deepcopy(cache, copies)
            size = sum(part.nbytes for part in copies.values() if isinstance(part, Tensor))
            self._kept[key] = Snapshot(len(tokens), copy, size)
            self._size += size

    def shrink(self, size: int) -> None:
        while self._size > size:
            self._size -= self._kept.popitem(last=False)[1].size
