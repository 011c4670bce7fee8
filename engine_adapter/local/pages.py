"""Who holds which page of the KV cache. No tensor is touched here.

A page is held by one or more tables, or is free. A full page of settled tokens is published under a digest of every
token up to its end and is never written again; once free, it stays reusable until it is the oldest one left.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, TypeAlias

PAGE = 16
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
    state: Any = None
    """The cache itself, for a runner that keeps no pages."""


class Pages:
    def __init__(self, count: int, *, share: bool) -> None:
        self.count, self._share = count, share
        self._holders = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def open(self, table: Table, tokens: Ids) -> bool:
        """Give an empty table room for `tokens`, reusing their published prefix. Changes nothing if there is none."""
        digests: list[bytes] = []
        # The last token is always computed, since its logits are needed.
        while (len(digests) + 1) * PAGE < len(tokens):
            if (digest := _next_digest(table.salt, digests, tokens)) not in self._page_of:
                break
            digests.append(digest)
        reused = [self._page_of[digest] for digest in digests]
        if pages_for(len(tokens)) - sum(self._holders[page] > 0 for page in reused) > self.free:
            return False
        for page in reused:
            self._idle.pop(page, None)
            self._holders[page] += 1
        table.pages, table.digests, table.computed = array("q", reused), digests, len(reused) * PAGE
        return self.grow(table, len(tokens))

    def grow(self, table: Table, length: int) -> bool:
        missing = pages_for(length) - len(table.pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            page = self._blank.pop() if self._blank else self._evict()
            self._holders[page] = 1
            table.pages.append(page)
        return True

    def publish(self, table: Table, tokens: Ids, length: int) -> None:
        """Offer the pages that `tokens[:length]` fill. They must be written before the next attention reads."""
        while self._share and (len(table.digests) + 1) * PAGE <= length:
            page, digest = table.pages[len(table.digests)], _next_digest(table.salt, table.digests, tokens)
            table.digests.append(digest)
            if self._page_of.setdefault(digest, page) == page:
                self._digest_of[page] = digest

    def close(self, table: Table, tokens: Ids) -> None:
        self.publish(table, tokens, table.computed)
        # Last page first: a prefix is of use without its continuation, but not the other way round.
        for page in reversed(table.pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
        table.pages, table.digests, table.computed, table.state = array("q"), [], 0, None

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _next_digest(salt: bytes, digests: list[bytes], tokens: Ids) -> bytes:
    start = len(digests) * PAGE
    parent = digests[-1] if digests else blake2b(salt, digest_size=16).digest()
    return blake2b(tokens[start : start + PAGE].tobytes(), key=parent, digest_size=16).digest()
