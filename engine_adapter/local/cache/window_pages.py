"""Who holds the pages of sliding-window layers. A sequence frees each page as its window leaves it."""

from array import array

from engine_adapter.local.cache.block_pool import BlockPool
from engine_adapter.local.cache.pages import PAGE_TOKENS, BoundedCache, Ids, PageTable, pages_for

FREED = -1


class WindowPages(BoundedCache):
    """A second pool of pages. A table lists them by position, with `FREED` for those that its window has left."""

    def __init__(self, count: int, window: int, max_chunk_tokens: int) -> None:
        self.pool, self._window = BlockPool(count), window
        self._max_pages = max_window_pages(window, max_chunk_tokens)

    def can_resume(self, digests: list[bytes], count: int) -> bool:
        return all(
            digests[index] in self.pool.published for index in reversed(range(self._first_visible(count), count))
        )

    def fits(self, digests: list[bytes], length: int) -> bool:
        needed = min(pages_for(length) - self._first_visible(len(digests)), self._max_pages)
        return self.pool.fits(needed, self._reused(digests))

    def open(self, table: PageTable) -> None:
        reused = self._reused(table.digests)
        for page in reused:
            self.pool.share(page)
        table.window_pages = array("q", [FREED] * self._first_visible(len(table.digests)) + reused)

    def grow(self, table: PageTable, length: int) -> bool:
        pages = _pages(table)
        if (missing := pages_for(length) - len(pages)) > self.pool.free:
            return False
        pages.extend(self.pool.take() for _ in range(missing))
        return True

    def publish(self, table: PageTable) -> None:
        if (page := _pages(table)[len(table.digests) - 1]) != FREED:
            self.pool.publish(page, table.digests[-1])

    def advance(self, table: PageTable) -> None:
        pages = _pages(table)
        index = self._first_visible(table.computed // PAGE_TOKENS) - 1
        while index >= 0 and pages[index] != FREED:
            # Pages that no resume point needs are evicted first. Otherwise one long prompt would push out the windows
            # that every other conversation continues from.
            wanted = any(
                self._first_visible(end // PAGE_TOKENS) <= index < end // PAGE_TOKENS for end in table.resume_points
            )
            self.pool.release(pages[index], evict_first=not wanted)
            pages[index] = FREED
            index -= 1

    def close(self, table: PageTable) -> None:
        for page in reversed(_pages(table)):
            if page != FREED:
                self.pool.release(page)
        table.window_pages = None

    def _first_visible(self, count: int) -> int:
        """The first page that the token after `count` pages can see."""
        return first_visible_page(count * PAGE_TOKENS, self._window)

    def _reused(self, digests: list[bytes]) -> list[int]:
        return [self.pool.published[digest] for digest in digests[self._first_visible(len(digests)) :]]


def first_visible_page(position: int, window: int) -> int:
    return max(position - window + 1, 0) // PAGE_TOKENS


def max_window_pages(window: int, chunk: int) -> int:
    """The most pages that one sequence holds while it computes a chunk, which may start anywhere in a page."""
    return pages_for(window - 1) + pages_for(PAGE_TOKENS - 1 + chunk)


def _pages(table: PageTable) -> Ids:
    assert table.window_pages is not None
    return table.window_pages
