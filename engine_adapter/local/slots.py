"""Who holds the state slots of recurrent layers.

A state changes with every token, so it cannot be shared. A prompt stops at each checkpoint, where its state is copied
to a free slot. A later prompt with the same pages up to there starts from a copy of that copy.
"""

from collections.abc import Callable

from engine_adapter.local.pages import PAGE, Bounded, Table
from engine_adapter.local.pool import Pool


class Slots(Bounded):
    """One slot for each running sequence. The free ones keep the states of checkpoints."""

    def __init__(self, count: int, copy: Callable[[int, int], None]) -> None:
        """`copy` takes the source and the target."""
        self.pool, self._copy = Pool(count), copy

    def resumes(self, digests: list[bytes], count: int) -> bool:
        return digests[count - 1] in self.pool.published

    def fits(self, digests: list[bytes], length: int) -> bool:
        return self.pool.free > 0

    def open(self, table: Table) -> None:
        table.settled = table.computed
        if not table.digests:
            table.slot = self.pool.take()
            return
        saved = self.pool.published[table.digests[-1]]
        # Now the most recently used, it is taken only if it is the last free slot.
        self.pool.share(saved)
        self.pool.release(saved)
        table.slot = self.pool.take()
        self._copy(saved, table.slot)

    def chunk_end(self, table: Table, end: int) -> int:
        return next((position for position in table.checkpoints if table.computed < position < end), end)

    def advance(self, table: Table) -> None:
        if table.computed in table.checkpoints and table.computed == table.settled and self.pool.free:
            digest = table.digests[table.computed // PAGE - 1]
            if digest not in self.pool.published:
                saved = self.pool.take()
                self._copy(table.slot, saved)
                self.pool.publish(saved, digest)
                self.pool.release(saved)

    def close(self, table: Table) -> None:
        self.pool.release(table.slot)
