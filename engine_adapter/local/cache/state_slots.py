"""Who holds the state slots of recurrent layers.

A state changes with every token, so it cannot be shared. A prompt stops at each resume point, where its state is copied
to a free slot. A later prompt with the same pages up to there starts from a copy of that saved state.
"""

from collections.abc import Callable

from engine_adapter.local.cache.block_pool import BlockPool
from engine_adapter.local.cache.pages import PAGE_TOKENS, BoundedCache, PageTable


class StateSlots(BoundedCache):
    """One slot for each running sequence. The free slots keep the states of resume points."""

    def __init__(self, count: int, copy: Callable[[int, int], None]) -> None:
        """`copy` copies a state from one slot to another, and takes the source first."""
        self.pool, self._copy = BlockPool(count), copy

    def can_resume(self, digests: list[bytes], count: int) -> bool:
        return digests[count - 1] in self.pool.published

    def fits(self, digests: list[bytes], length: int) -> bool:
        return self.pool.free > 0

    def open(self, table: PageTable) -> None:
        table.committed = table.computed
        if not table.digests:
            table.state_slot = self.pool.take()
            return
        saved = self.pool.published[table.digests[-1]]
        # Mark the saved slot as the most recently used, so that `take` evicts it only if no other is free.
        self.pool.share(saved)
        self.pool.release(saved)
        table.state_slot = self.pool.take()
        self._copy(saved, table.state_slot)

    def chunk_end(self, table: PageTable, end: int) -> int:
        return next((position for position in table.resume_points if table.computed < position < end), end)

    def advance(self, table: PageTable) -> None:
        """If the table has stopped at a resume point, save its state there."""
        if table.computed in table.resume_points and table.computed == table.committed and self.pool.free:
            digest = table.digests[table.computed // PAGE_TOKENS - 1]
            if digest not in self.pool.published:
                saved = self.pool.take()
                self._copy(table.state_slot, saved)
                self.pool.publish(saved, digest)
                self.pool.release(saved)

    def close(self, table: PageTable) -> None:
        self.pool.release(table.state_slot)
