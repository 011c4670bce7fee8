"""Who holds which part of the cache. No tensor is touched here.

Every sequence has pages for all its tokens. A full page of settled tokens is published under a digest of every token up
to its end. Layers that keep only the recent past have a `Bounded` cache beside the pages, and a prefix is reused only
up to a place where that was kept too.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, TypeAlias

from engine_adapter.local.pool import Pool

PAGE = 16
SHORTEST_SAVING = 4 * PAGE
"""A checkpoint that saves fewer tokens is not worth the extra pass that it may take to stop there."""
Ids: TypeAlias = "array[int]"


@dataclass(slots=True, eq=False)
class Table:
    """One sequence's place in a cache."""

    salt: bytes = b""
    """Only tables with the same salt share pages."""
    pages: Ids = field(default_factory=lambda: array("q"))
    digests: list[bytes] = field(default_factory=list)
    computed: int = 0
    """How many leading tokens have their keys and values in the cache."""
    checkpoints: tuple[int, ...] = ()
    """Positions from which later prompts are likely to continue, in order."""
    window_pages: "Ids | None" = None
    """The pages of sliding-window layers, if they are not the same as `pages`."""
    slot: int = 0
    """The place of its recurrent states."""
    settled: int = 0
    """How many leading tokens those states have taken in. The runner keeps it."""
    state: Any = None
    """The cache itself, for a runner that keeps no pages."""


class Bounded(ABC):
    """The cache of layers whose memory does not grow with the context. `digests` are those of a reused prefix."""

    pool: Pool

    @abstractmethod
    def resumes(self, digests: list[bytes], count: int) -> bool:
        """Whether a sequence can continue after the first `count` pages."""

    @abstractmethod
    def fits(self, digests: list[bytes], length: int) -> bool:
        """Whether there is room for one more sequence, of this length."""

    @abstractmethod
    def open(self, table: Table) -> None:
        """Continue after the table's digests."""

    @abstractmethod
    def advance(self, table: Table) -> None:
        """The table's `computed` may have moved on."""

    @abstractmethod
    def close(self, table: Table) -> None: ...

    def grow(self, table: Table, length: int) -> bool:
        return True

    def publish(self, table: Table) -> None:  # noqa: B027
        """The table has one more digest."""

    def chunk_end(self, table: Table, end: int) -> int:
        """Where a chunk that would reach `end` has to stop."""
        return end


class Pages:
    """The holders of one runner's cache."""

    def __init__(self, count: int, *, share: bool, bounded: Iterable[Bounded] = ()) -> None:
        self.count, self._share, self.bounded = count, share, tuple(bounded)
        self._pool = Pool(count)

    @property
    def free(self) -> int:
        return self._pool.free

    def open(self, table: Table, tokens: Ids) -> bool:
        """Give an empty table room for `tokens`, reusing their published prefix. Changes nothing if there is none."""
        digests = self._published_prefix(table.salt, tokens)
        known = count = len(digests)
        while count and not all(part.resumes(digests, count) for part in self.bounded):
            count -= 1
        del digests[count:]
        reused = [self._pool.published[digest] for digest in digests]
        if not self._pool.fits(pages_for(len(tokens)), reused):
            return False
        if not all(part.fits(digests, len(tokens)) for part in self.bounded):
            return False
        for page in reused:
            self._pool.share(page)
        table.pages = array("q", reused + [self._pool.take() for _ in range(pages_for(len(tokens)) - count)])
        table.digests, table.computed = digests, count * PAGE
        table.checkpoints = _checkpoints(table.computed, known * PAGE, len(tokens))
        for part in self.bounded:
            part.open(table)
        return True

    def grow(self, table: Table, length: int) -> bool:
        """Make room to compute up to `length`."""
        missing = pages_for(length) - len(table.pages)
        if missing > self._pool.free:
            return False
        for part in self.bounded:
            if not part.grow(table, length):
                return False
        for _ in range(missing):
            table.pages.append(self._pool.take())
        return True

    def chunk_end(self, table: Table, end: int) -> int:
        for part in self.bounded:
            end = part.chunk_end(table, end)
        return end

    def publish(self, table: Table, tokens: Ids, length: int) -> None:
        """Offer the pages that `tokens[:length]` fill. They must be written before the next attention reads."""
        while self._share and (len(table.digests) + 1) * PAGE <= length:
            page, digest = table.pages[len(table.digests)], _next_digest(table.salt, table.digests, tokens)
            table.digests.append(digest)
            self._pool.publish(page, digest)
            for part in self.bounded:
                part.publish(table)

    def advance(self, table: Table) -> None:
        """Between steps: save what the table has reached, and free what it has left behind."""
        for part in self.bounded:
            part.advance(table)

    def close(self, table: Table, tokens: Ids) -> None:
        if not table.pages:
            return
        self.publish(table, tokens, table.computed)
        self.advance(table)
        for part in self.bounded:
            part.close(table)
        # Last page first: a prefix is of use without its continuation, but not the other way round.
        for page in reversed(table.pages):
            self._pool.release(page)
        table.pages, table.digests, table.computed, table.state = array("q"), [], 0, None

    def _published_prefix(self, salt: bytes, tokens: Ids) -> list[bytes]:
        digests: list[bytes] = []
        # The last token is always computed, since its logits are needed.
        while (len(digests) + 1) * PAGE < len(tokens):
            if (digest := _next_digest(salt, digests, tokens)) not in self._pool.published:
                break
            digests.append(digest)
        return digests


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def worth_saving(prompt_length: int) -> int:
    """The checkpoint of a prompt, or zero for none.

    It is shortly before the end. The next turn repeats that much, even if its template rewrites the reply's header.
    """
    length = (prompt_length // PAGE - 1) * PAGE
    return length if length >= SHORTEST_SAVING else 0


def _checkpoints(reused: int, known: int, length: int) -> tuple[int, ...]:
    """Where this prompt resumes, where it parts from an earlier one, as after a system prompt, and its own."""
    last = worth_saving(length)
    fork = known if reused + SHORTEST_SAVING <= known < last else 0
    return tuple(sorted({reused, fork, last} - {0}))


def _next_digest(salt: bytes, digests: list[bytes], tokens: Ids) -> bytes:
    start = len(digests) * PAGE
    parent = digests[-1] if digests else blake2b(salt, digest_size=16).digest()
    return blake2b(tokens[start : start + PAGE].tobytes(), key=parent, digest_size=16).digest()
