"""A copy of a reply, kept until it has ended. When memory is short, the copy is given up and the reply goes on."""

import zlib
from collections.abc import Iterator

from proxy.budget import CURRENT_LEASE, Budget, out_of_memory, reserve
from proxy.errors import OverBudget

_BLOCK = 32 * 1024
_SHARE_FOR_CHECKS = 0.5
"""Checks stop well before requests are refused, so that none is refused for their sake."""


def reserve_spare(budget: Budget, size: int) -> None:
    if budget.leased + size > budget.capacity * _SHARE_FOR_CHECKS:
        raise out_of_memory()
    reserve(size)


class Recording:
    """Events repeat nearly all of their bytes, so a long stream is held compressed, in blocks."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._blocks: list[bytes] = []
        self._latest = bytearray()
        self._reserved = self._size = 0
        self.is_lost = False
        self._reserve(_BLOCK)

    def __len__(self) -> int:
        return self._size + len(self._latest)

    def __iter__(self) -> Iterator[bytes]:
        yield from map(zlib.decompress, self._blocks)
        yield bytes(self._latest)

    def add(self, chunk: bytes) -> None:
        if self.is_lost:
            return
        self._latest += chunk
        if len(self._latest) >= _BLOCK:
            self._size += len(self._latest)
            self._blocks.append(zlib.compress(self._latest, 1))
            self._latest.clear()
            self._reserve(len(self._blocks[-1]))

    def _reserve(self, size: int) -> None:
        try:
            reserve_spare(self._budget, size)
            self._reserved += size
        except OverBudget:
            self._blocks, self.is_lost = [], True
            if lease := CURRENT_LEASE.get():
                lease.resize(lease.size - self._reserved)
