"""A copy of a reply, kept until it has ended. When memory is short, the copy is given up and the reply goes on."""

import zlib
from collections.abc import Iterator

from proxy.budget import CURRENT_LEASE, Budget, out_of_memory, reserve
from proxy.errors import OverBudget

_BLOCK_BYTES = 32 * 1024
_SHARE_FOR_CHECKS = 0.5
"""Checks may use the budget only while it is under this full, so that no request is refused because of them."""


def reserve_spare(budget: Budget, size: int) -> None:
    """Reserve memory for a check, or raise `OverBudget` if there is none to spare."""
    if budget.leased + size > budget.capacity * _SHARE_FOR_CHECKS:
        raise out_of_memory()
    reserve(size)


class Recording:
    """A copy of a reply's body. Events repeat nearly all of their bytes, so it is kept in compressed blocks."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._blocks: list[bytes] = []
        self._latest = bytearray()
        self._reserved = self._size = 0
        self.is_lost = False
        self._reserve(_BLOCK_BYTES)

    def __len__(self) -> int:
        return self._size + len(self._latest)

    def __iter__(self) -> Iterator[bytes]:
        yield from map(zlib.decompress, self._blocks)
        yield bytes(self._latest)

    def add(self, chunk: bytes) -> None:
        if self.is_lost:
            return
        self._latest += chunk
        if len(self._latest) >= _BLOCK_BYTES:
            self._size += len(self._latest)
            self._blocks.append(zlib.compress(self._latest, 1))
            self._latest.clear()
            self._reserve(len(self._blocks[-1]))

    def _reserve(self, size: int) -> None:
        try:
            reserve_spare(self._budget, size)
            self._reserved += size
        except OverBudget:
            self._blocks = []
            self.is_lost = True
            if lease := CURRENT_LEASE.get():
                lease.resize(lease.size - self._reserved)
