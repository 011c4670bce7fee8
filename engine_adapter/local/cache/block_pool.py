"""Numbered blocks of a cache, and who holds them.

A block is held by one or more tables, or is free. A block that is published under a digest of the tokens that led to it
is never written again. Once free, it stays reusable until it is evicted, least recently used first.
"""

from collections import OrderedDict


class BlockPool:
    """A reference-counted set of blocks of one kind: pages, or state slots."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.published: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._holders = [0] * count
        self._empty = list(reversed(range(count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """The free blocks that are still published, the next to be evicted first."""

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def fits(self, count: int, reused: list[int]) -> bool:
        """Whether a new table can have `count` blocks, with `reused` among them."""
        return count - sum(self._holders[block] > 0 for block in reused) <= self.free

    def take(self) -> int:
        """Take a free block to write to, evicting a published one if no empty one is left."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self.published[self._digest_of.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Add a holder to a published block."""
        self._evictable.pop(block, None)
        self._holders[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        """Make the block findable by `digest`, unless another block already is."""
        if self.published.setdefault(digest, block) == block:
            self._digest_of[block] = digest

    def release(self, block: int, *, evict_first: bool = False) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._digest_of:
            self._evictable[block] = None
            self._evictable.move_to_end(block, last=not evict_first)
        else:
            self._empty.append(block)
