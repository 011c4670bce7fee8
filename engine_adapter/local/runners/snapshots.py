"""Prefix reuse for the general runner: copies of whole caches, since a recurrent state has no pages to share.

A recurrent state cannot be rewound either, so the copy is made at a resume point, shortly before the end of a prompt.
"""

from collections import OrderedDict
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor

from engine_adapter.local.cache.pages import Ids


class Snapshot(NamedTuple):
    """A copy of a cache, with its length in tokens and its size in bytes."""

    length: int
    cache: Any
    size: int


class Snapshots:
    """The saved caches of earlier prompts."""

    def __init__(self) -> None:
        self._saved: OrderedDict[tuple[bytes, bytes], Snapshot] = OrderedDict()
        """The snapshots by salt and tokens, the least recently used first."""
        self._size = 0

    def longest(self, salt: bytes, tokens: Ids) -> tuple[int, Any]:
        """The length of the longest saved prefix, and a copy of its cache. The last token is always left to compute."""
        text = tokens[:-1].tobytes()
        keys = [key for key in self._saved if key[0] == salt and text.startswith(key[1])]
        if not keys:
            return 0, None
        key = max(keys)
        self._saved.move_to_end(key)
        return self._saved[key].length, deepcopy(self._saved[key].cache)

    def save(self, salt: bytes, tokens: Ids, cache: Any) -> None:
        if (key := (salt, tokens.tobytes())) not in self._saved:
            copies: dict[int, Any] = {}
            copy = deepcopy(cache, copies)
            size = sum(part.nbytes for part in copies.values() if isinstance(part, Tensor))
            self._saved[key] = Snapshot(len(tokens), copy, size)
            self._size += size

    def shrink(self, size: int) -> None:
        """Drop the least recently used snapshots until the rest take at most `size` bytes."""
        while self._size > size:
            self._size -= self._saved.popitem(last=False)[1].size
