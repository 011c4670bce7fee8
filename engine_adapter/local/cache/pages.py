"""Gives sequences their pages of the KV cache, and reuses the pages of a shared prefix.

Every sequence has pages for all its tokens. A full page of accepted tokens is published under a digest of every token
up to its end, so that a later prompt can find it. Layers that keep only the recent past have a `BoundedCache` beside
the pages, and a prefix is reused only up to a resume point, where that cache was saved too.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, TypeAlias

from engine_adapter.local.cache.block_pool import BlockPool

PAGE_TOKENS = 16
MIN_RESUME_TOKENS = 4 * PAGE_TOKENS
"""A resume point that saves fewer tokens is not worth the extra step that it may take to stop there."""
Ids: TypeAlias = "array[int]"
"""Token ids or page numbers, as 64-bit integers that torch can take without converting each one."""


@dataclass(slots=True, eq=False)
class PageTable:
    """One sequence's place in the cache. vLLM calls this a block table."""

    salt: bytes = b""
    """Only tables with the same salt share pages."""
    pages: Ids = field(default_factory=lambda: array("q"))
    digests: list[bytes] = field(default_factory=list)
    """The digest of each leading page that is full and published."""
    computed: int = 0
    """How many leading tokens have their keys and values in the cache."""
    resume_points: tuple[int, ...] = ()
    """The positions from which later prompts are likely to continue, in ascending order."""
    window_pages: "Ids | None" = None
    """The pages of sliding-window layers, if they are not the same as `pages`."""
    state_slot: int = 0
    """Where the sequence's recurrent states are kept."""
    committed: int = 0
    """How many leading tokens the recurrent states include. The runner updates it."""
    own_cache: Any = None
    """The sequence's whole cache, under a runner that keeps no pages."""


class BoundedCache(ABC):
    """The bookkeeping for layers whose memory does not grow with the context: sliding windows and recurrences.

    `PageManager` calls these methods along with its own. `digests` are those of the prefix that is being reused.
    """

    pool: BlockPool

    @abstractmethod
    def can_resume(self, digests: list[bytes], count: int) -> bool:
        """Whether a sequence can continue after the first `count` pages."""

    @abstractmethod
    def fits(self, digests: list[bytes], length: int) -> bool:
        """Whether there is room for one more sequence, of this length."""

    @abstractmethod
    def open(self, table: PageTable) -> None:
        """Give a new table its place, continuing from the prefix in its `digests`."""

    @abstractmethod
    def advance(self, table: PageTable) -> None:
        """Called between steps, when the table's `computed` may have moved on."""

    @abstractmethod
    def close(self, table: PageTable) -> None:
        """Free what the table holds."""

    def grow(self, table: PageTable, length: int) -> bool:
        """Make room to compute up to `length`, or return False if there is none."""
        return True

    def publish(self, table: PageTable) -> None:  # noqa: B027
        """Called when the table has gained a digest."""

    def chunk_end(self, table: PageTable, end: int) -> int:
        """Where a chunk that would reach `end` has to stop."""
        return end


class PageManager:
    """Hands out the pages of one runner's cache. With `share`, sequences with the same prefix share pages."""

    def __init__(self, count: int, *, share: bool, bounded: Iterable[BoundedCache] = ()) -> None:
        self.count, self._share, self.bounded = count, share, tuple(bounded)
        self._pool = BlockPool(count)

    @property
    def free(self) -> int:
        return self._pool.free

    def open(self, table: PageTable, tokens: Ids) -> bool:
        """Give an empty table pages for `tokens`, reusing their published prefix. Return False if there is no room."""
        digests = self._published_prefix(table.salt, tokens)
        # Go back to the last page after which the windows and states were kept too.
        known = count = len(digests)
        while count and not all(part.can_resume(digests, count) for part in self.bounded):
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
        table.digests, table.computed = digests, count * PAGE_TOKENS
        table.resume_points = _resume_points(table.computed, known * PAGE_TOKENS, len(tokens))
        for part in self.bounded:
            part.open(table)
        return True

    def grow(self, table: PageTable, length: int) -> bool:
        """Make room to compute up to `length`, or return False if there is none."""
        missing = pages_for(length) - len(table.pages)
        if missing > self._pool.free:
            return False
        for part in self.bounded:
            if not part.grow(table, length):
                return False
        for _ in range(missing):
            table.pages.append(self._pool.take())
        return True

    def chunk_end(self, table: PageTable, end: int) -> int:
        for part in self.bounded:
            end = part.chunk_end(table, end)
        return end

    def publish(self, table: PageTable, tokens: Ids, length: int) -> None:
        """Offer the pages that `tokens[:length]` fill for reuse. The runner's next run must write any that are new."""
        while self._share and (len(table.digests) + 1) * PAGE_TOKENS <= length:
            page = table.pages[len(table.digests)]
            digest = _next_digest(table.salt, table.digests, tokens)
            table.digests.append(digest)
            self._pool.publish(page, digest)
            for part in self.bounded:
                part.publish(table)

    def advance(self, table: PageTable) -> None:
        """Between steps: save what the table has reached, and free what it has left behind."""
        for part in self.bounded:
            part.advance(table)

    def close(self, table: PageTable, tokens: Ids) -> None:
        """Free the table's pages. The full ones stay reusable until they are evicted."""
        if not table.pages:
            return
        self.publish(table, tokens, table.computed)
        self.advance(table)
        for part in self.bounded:
            part.close(table)
        # The last page is released first, and so evicted first: a prefix is useful without its continuation.
        for page in reversed(table.pages):
            self._pool.release(page)
        table.pages, table.digests, table.computed, table.own_cache = array("q"), [], 0, None

    def _published_prefix(self, salt: bytes, tokens: Ids) -> list[bytes]:
        digests: list[bytes] = []
        # The last token is always computed, since its logits are needed.
        while (len(digests) + 1) * PAGE_TOKENS < len(tokens):
            if (digest := _next_digest(salt, digests, tokens)) not in self._pool.published:
                break
            digests.append(digest)
        return digests


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def last_resume_point(prompt_length: int) -> int:
    """The resume point near the end of a prompt, or zero if the prompt is too short for one.

    It is a page or two before the end. The next turn repeats that much, even if its template rewrites the last tokens.
    """
    length = (prompt_length // PAGE_TOKENS - 1) * PAGE_TOKENS
    return length if length >= MIN_RESUME_TOKENS else 0


def _resume_points(reused: int, known: int, length: int) -> tuple[int, ...]:
    """Where this prompt resumes, where it departs from an earlier one (as after a system prompt), and near its end."""
    last = last_resume_point(length)
    fork = known if reused + MIN_RESUME_TOKENS <= known < last else 0
    return tuple(sorted({reused, fork, last} - {0}))


def _next_digest(salt: bytes, digests: list[bytes], tokens: Ids) -> bytes:
    """The digest of the page after `digests`. It covers the salt and all earlier pages too."""
    start = len(digests) * PAGE_TOKENS
    parent = digests[-1] if digests else blake2b(salt, digest_size=16).digest()
    return blake2b(tokens[start : start + PAGE_TOKENS].tobytes(), key=parent, digest_size=16).digest()
