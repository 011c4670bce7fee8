"""A store in this process. Room is made at the cost of the owner who holds the most, oldest entry first.

So an owner who writes a lot loses their own entries, and not those of one who holds less.
"""

import heapq
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from proxy.store.contract import Store

_ENTRY_OVERHEAD = 512  # what Python spends on an entry besides its key and value


class _Entry(NamedTuple):
    value: bytes
    owner: str
    expiry: float


@dataclass(slots=True)
class _Share:
    """What one owner holds."""

    size: int = 0
    keys: OrderedDict[str, None] = field(default_factory=OrderedDict)


class MemoryStore(Store):
    """Age counts from the write. Counting reads would split a response."""

    def __init__(self, max_bytes: int, ttl: float) -> None:
        self.enabled = max_bytes > 0
        self._max_bytes, self._ttl = max_bytes, ttl
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._size = 0
        self._shares: dict[str, _Share] = {}
        self._ranking: list[tuple[int, str]] = []
        """A heap of owners by negated size. A share may have shrunk since it was ranked."""

    async def put(self, entries: Mapping[str, bytes], owner: str = "") -> bool:
        self._expire()
        size = sum(_size(key, value) for key, value in entries.items())
        own = self._shares.get(owner, _Share())
        # One write may take up to half of the store from the others.
        if size > max(self._max_bytes - (self._size - own.size), self._max_bytes // 2):
            return False
        await self.delete(list(entries))
        while self._size + size > self._max_bytes:
            largest = self._largest()
            self._remove(next(iter((own if own.keys and own.size + size >= largest.size else largest).keys)))
        expiry = monotonic() + self._ttl
        self._entries.update((key, _Entry(value, owner, expiry)) for key, value in entries.items())
        own.keys.update(dict.fromkeys(entries))
        own.size += size
        self._size += size
        self._shares[owner] = own
        self._rank(owner)
        return True

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        self._expire()
        return [entry.value if (entry := self._entries.get(key)) else None for key in keys]

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._remove(key)

    async def close(self) -> None:
        await self.delete(list(self._entries))

    def _expire(self) -> None:
        now = monotonic()
        while self._entries and self._entries[key := next(iter(self._entries))].expiry <= now:
            self._remove(key)

    def _remove(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            share, size = self._shares[entry.owner], _size(key, entry.value)
            share.size -= size
            self._size -= size
            del share.keys[key]
            if not share.keys:
                del self._shares[entry.owner]

    def _rank(self, owner: str) -> None:
        heapq.heappush(self._ranking, (-self._shares[owner].size, owner))
        if len(self._ranking) > 2 * len(self._shares):
            self._ranking = sorted((-share.size, name) for name, share in self._shares.items())

    def _largest(self) -> _Share:
        while True:
            ranked, owner = self._ranking[0]
            if (share := self._shares.get(owner)) is None:
                heapq.heappop(self._ranking)
            elif share.size != -ranked:
                heapq.heapreplace(self._ranking, (-share.size, owner))
            else:
                return share


def _size(key: str, value: bytes) -> int:
    return len(key) + len(value) + _ENTRY_OVERHEAD
