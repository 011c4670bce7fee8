"""A store in this process. Room is made at the cost of the owner who holds the most, oldest entry first.

So an owner who writes a lot loses their own entries, and not those of one who holds less. An API key that holds no
more than an equal share of the store never loses any to another.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

from proxy.store.contract import Node, Store

_ENTRY_OVERHEAD = 512  # what Python spends on an entry besides its key and value


@dataclass(slots=True, eq=False, repr=False)
class _Entry:
    """An entry or a node. It is freed with its last reference: its key is one, and each of its children is one."""

    value: bytes
    owner: str
    expiry: float
    size: int
    parent: "_Entry | None" = None
    size_of_ancestors: int = 0
    references: int = 1


@dataclass(slots=True)
class _Share:
    """What one owner holds."""

    size: int = 0
    keys: OrderedDict[str, None] = field(default_factory=OrderedDict)


class MemoryStore(Store):
    """Age counts from the write. Counting reads would split a response."""

    def __init__(self, max_bytes: int, ttl: float, api_keys: Iterable[str] = ()) -> None:
        self.enabled, self.api_keys = max_bytes > 0, frozenset(api_keys)
        self._max_bytes, self._ttl = max_bytes, ttl
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._size = 0
        self._shares: dict[str, _Share] = {}
        self._ranking: list[tuple[int, str]] = []
        """A heap of owners by negated size. A share may have shrunk since it was ranked."""

    async def put(self, entries: Mapping[str, bytes], owner: str = "", node: Node | None = None) -> bool:
        self._expire()
        parent = self._entries.get(_key(node.tree, node.parent)) if node and node.parent else None
        if node and node.parent and not parent:
            return False
        values = {_key(node.tree, node.name): node.value, **entries} if node else entries
        expiry = monotonic() + self._ttl
        new = {key: _Entry(value, owner, expiry, _size(key, value)) for key, value in values.items()}
        size = sum(entry.size for entry in new.values())
        inherited = parent.size_of_ancestors + parent.size if parent else 0
        if inherited + size > self._room_for(owner):
            return False
        if node and parent:
            child = new[_key(node.tree, node.name)]
            child.parent, child.size_of_ancestors = parent, inherited
            parent.references += 1  # Before room is made, which may cost the parent its key.
        await self.delete(list(new))
        self._make_room(owner, size)
        self._entries.update(new)
        own = self._shares.setdefault(owner, _Share())
        own.keys.update(dict.fromkeys(new))
        own.size += size
        self._size += size
        self._rank(owner)
        return True

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        self._expire()
        return [entry.value if (entry := self._entries.get(key)) else None for key in keys]

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._remove(key)

    async def get_path(self, tree: str, name: str) -> bytes | None:
        self._expire()
        entry, values = self._entries.get(_key(tree, name)), []
        while entry:
            values.append(entry.value)
            entry = entry.parent
        return b"".join(reversed(values)) if values else None

    async def delete_node(self, tree: str, name: str) -> None:
        self._remove(_key(tree, name))

    async def close(self) -> None:
        await self.delete(list(self._entries))

    def _expire(self) -> None:
        now = monotonic()
        while self._entries and self._entries[key := next(iter(self._entries))].expiry <= now:
            self._remove(key)

    def _remove(self, key: str) -> None:
        if (entry := self._entries.pop(key, None)) is None:
            return
        owner, share = entry.owner, self._shares[entry.owner]
        del share.keys[key]
        while entry:
            entry.references -= 1
            if entry.references:
                break
            share.size -= entry.size
            self._size -= entry.size
            entry = entry.parent
        if not share.size:
            del self._shares[owner]

    def _room_for(self, owner: str) -> int:
        """The others keep half of the store, and each API key its equal share, if they use that much."""
        others = self._size - self._size_of(owner)
        reserved = sum(
            min(self._size_of(key), self._max_bytes // len(self.api_keys)) for key in self.api_keys - {owner}
        )
        return self._max_bytes - max(reserved, min(others, self._max_bytes // 2))

    def _make_room(self, owner: str, size: int) -> None:
        while self._size + size > self._max_bytes:
            own, largest = self._shares.get(owner, _Share()), self._largest_besides(owner)
            self._remove(next(iter((own if own.keys and own.size + size >= largest.size else largest).keys)))

    def _size_of(self, owner: str) -> int:
        return share.size if (share := self._shares.get(owner)) else 0

    def _rank(self, owner: str) -> None:
        heapq.heappush(self._ranking, (-self._shares[owner].size, owner))
        if len(self._ranking) > 2 * len(self._shares):
            self._ranking = sorted((-share.size, name) for name, share in self._shares.items())

    def _largest_besides(self, writer: str) -> _Share:
        """The writer drops out of the ranking, and is ranked again once the write is done."""
        while self._ranking:
            ranked, owner = self._ranking[0]
            if owner == writer or (share := self._shares.get(owner)) is None:
                heapq.heappop(self._ranking)
            elif share.size != -ranked:
                heapq.heapreplace(self._ranking, (-share.size, owner))
            else:
                return share
        return _Share()


def _key(tree: str, name: str) -> str:
    return f"{tree}:{name}"


def _size(key: str, value: bytes) -> int:
    return len(key) + len(value) + _ENTRY_OVERHEAD
