"""Numbered blocks of a cache, and who holds them.

A block is held by one or more tables, or is free. One that is published under a digest of the tokens that led to it is
never written again; once free, it stays reusable until it is the oldest one left.
"""

from collections import OrderedDict


class Pool:
    """Blocks of one kind: pages, or state slots."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.published: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._holders = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def fits(self, count: int, reused: list[int]) -> bool:
        """Whether a new table can have `count` blocks, with `reused` among them."""
        return count - sum(self._holders[block] > 0 for block in reused) <= self.free

    def take(self) -> int:
        """A free block, to be written."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self.published[self._digest_of.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        if self.published.setdefault(digest, block) == block:
            self._digest_of[block] = digest

    def release(self, block: int, *, evict_first: bool = False) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._digest_of:
            self._idle[block] = None
            self._idle.move_to_end(block, last=not evict_first)
        else:
            self._blank.append(block)
