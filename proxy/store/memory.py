"""A store in this process. When it is full, the owner who holds the most loses entries, oldest first.

So an owner who writes a lot cannot push out one who holds less. An API key that holds no more than an equal share of
the store never loses an entry to another.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

from proxy.store.contract import Store, TreeNode

_ENTRY_OVERHEAD_BYTES = 512  # what Python spends on an entry besides its key and value


@dataclass(slots=True, eq=False, repr=False)
class _StoreEntry:
    """An entry or a node. Its key and each of its children refer to it, and it is freed with the last reference."""

    value: bytes
    owner: str
    expiry: float
    size: int
    parent: "_StoreEntry | None" = None
    size_of_ancestors: int = 0
    references: int = 1


@dataclass(slots=True)
class _OwnerShare:
    """What one owner holds: the bytes, and the keys from oldest to newest."""

    size: int = 0
    keys: OrderedDict[str, None] = field(default_factory=OrderedDict)


class MemoryStore(Store):
    """A store that is bounded in bytes and in age."""

    def __init__(self, max_bytes: int, ttl: float, api_keys: Iterable[str] = ()) -> None:
        self.enabled = max_bytes > 0
        self.api_keys = frozenset(api_keys)
        self._max_bytes = max_bytes
        self._ttl = ttl
        self._entries: OrderedDict[str, _StoreEntry] = OrderedDict()
        """Oldest first. A read does not renew an entry, or some keys of a response would outlive the others."""
        self._size = 0
        self._shares: dict[str, _OwnerShare] = {}
        self._ranking: list[tuple[int, str]] = []
        """A heap of (-size, owner), to find who holds the most. `_largest_besides` corrects sizes that are stale."""

    async def put(self, entries: Mapping[str, bytes], owner: str = "", node: TreeNode | None = None) -> bool:
        self._expire()
        parent = None
        if node and node.parent:
            parent = self._entries.get(_node_key(node.tree, node.parent))
            if parent is None:
                return False
        values = {_node_key(node.tree, node.name): node.value, **entries} if node else entries
        expiry = monotonic() + self._ttl
        new = {key: _StoreEntry(value, owner, expiry, _entry_size(key, value)) for key, value in values.items()}
        size = sum(entry.size for entry in new.values())
        inherited = parent.size_of_ancestors + parent.size if parent else 0
        if inherited + size > self._limit_for(owner):
            return False
        if node and parent:
            child = new[_node_key(node.tree, node.name)]
            child.parent, child.size_of_ancestors = parent, inherited
            parent.references += 1  # This comes first, since making room may remove the parent's key.
        await self.delete(list(new))
        self._make_room(owner, size)
        self._entries.update(new)
        own = self._shares.setdefault(owner, _OwnerShare())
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
        entry = self._entries.get(_node_key(tree, name))
        values = []
        while entry:
            values.append(entry.value)
            entry = entry.parent
        return b"".join(reversed(values)) if values else None

    async def delete_node(self, tree: str, name: str) -> None:
        self._remove(_node_key(tree, name))

    async def close(self) -> None:
        await self.delete(list(self._entries))

    def _expire(self) -> None:
        now = monotonic()
        while self._entries and self._entries[key := next(iter(self._entries))].expiry <= now:
            self._remove(key)

    def _remove(self, key: str) -> None:
        """Remove a key. Free its entry, and then each ancestor, until one is still referred to."""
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

    def _limit_for(self, owner: str) -> int:
        """The most bytes that one write of this owner may take, with the ancestors of its node.

        The other owners keep half of the store, and each other API key its equal share, as far as they use that much.
        """
        others = self._size - self._bytes_held_by(owner)
        reserved = sum(
            min(self._bytes_held_by(key), self._max_bytes // len(self.api_keys)) for key in self.api_keys - {owner}
        )
        return self._max_bytes - max(reserved, min(others, self._max_bytes // 2))

    def _make_room(self, owner: str, size: int) -> None:
        while self._size + size > self._max_bytes:
            own = self._shares.get(owner, _OwnerShare())
            largest = self._largest_besides(owner)
            loser = own if own.keys and own.size + size >= largest.size else largest
            self._remove(next(iter(loser.keys)))

    def _bytes_held_by(self, owner: str) -> int:
        return share.size if (share := self._shares.get(owner)) else 0

    def _rank(self, owner: str) -> None:
        heapq.heappush(self._ranking, (-self._shares[owner].size, owner))
        if len(self._ranking) > 2 * len(self._shares):  # Most of the heap is stale, so it is built again.
            self._ranking = sorted((-share.size, name) for name, share in self._shares.items())

    def _largest_besides(self, writer: str) -> _OwnerShare:
        """The largest share of any other owner. This drops the writer from the ranking, and `put` ranks it again."""
        while self._ranking:
            ranked, owner = self._ranking[0]
            if owner == writer or (share := self._shares.get(owner)) is None:
                heapq.heappop(self._ranking)
            elif share.size != -ranked:
                heapq.heapreplace(self._ranking, (-share.size, owner))
            else:
                return share
        return _OwnerShare()


def _node_key(tree: str, name: str) -> str:
    return f"{tree}:{name}"


def _entry_size(key: str, value: bytes) -> int:
    return len(key) + len(value) + _ENTRY_OVERHEAD_BYTES
