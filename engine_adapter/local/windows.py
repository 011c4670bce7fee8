"""Who holds the pages of sliding-window layers. A sequence frees each page as its window leaves it."""

from array import array

from engine_adapter.local.pages import PAGE, Bounded, Ids, Table, pages_for
from engine_adapter.local.pool import Pool

FREED = -1


class Windows(Bounded):
    """A second pool of pages. A table lists them by position, as it does its others, with `FREED` for the old ones."""

    def __init__(self, count: int, window: int, longest_chunk: int) -> None:
        self.pool, self._window = Pool(count), window
        self._most = most_window_pages(window, longest_chunk)

    def resumes(self, digests: list[bytes], count: int) -> bool:
        return all(digests[index] in self.pool.published for index in reversed(range(self._oldest(count), count)))

    def fits(self, digests: list[bytes], length: int) -> bool:
        needed = min(pages_for(length) - self._oldest(len(digests)), self._most)
        return self.pool.fits(needed, self._reused(digests))

    def open(self, table: Table) -> None:
        reused = self._reused(table.digests)
        for page in reused:
            self.pool.share(page)
        table.window_pages = array("q", [FREED] * self._oldest(len(table.digests)) + reused)

    def grow(self, table: Table, length: int) -> bool:
        pages = _pages(table)
        if (missing := pages_for(length) - len(pages)) > self.pool.free:
            return False
        pages.extend(self.pool.take() for _ in range(missing))
        return True

    def publish(self, table: Table) -> None:
        if (page := _pages(table)[len(table.digests) - 1]) != FREED:
            self.pool.publish(page, table.digests[-1])

    def advance(self, table: Table) -> None:
        pages, index = _pages(table), self._oldest(table.computed // PAGE) - 1
        while index >= 0 and pages[index] != FREED:
            # Otherwise one long prompt would push out the windows that every other conversation continues from.
            wanted = any(self._oldest(end // PAGE) <= index < end // PAGE for end in table.checkpoints)
            self.pool.release(pages[index], evict_first=not wanted)
            pages[index] = FREED
            index -= 1

    def close(self, table: Table) -> None:
        for page in reversed(_pages(table)):
            if page != FREED:
                self.pool.release(page)
        table.window_pages = None

    def _oldest(self, count: int) -> int:
        """The first page that the token after `count` pages can see."""
        return first_visible_page(count * PAGE, self._window)

    def _reused(self, digests: list[bytes]) -> list[int]:
        return [self.pool.published[digest] for digest in digests[self._oldest(len(digests)) :]]


def first_visible_page(position: int, window: int) -> int:
    return max(position - window + 1, 0) // PAGE


def most_window_pages(window: int, chunk: int) -> int:
    """What one sequence holds while it computes a chunk, which may start anywhere in a page."""
    return pages_for(window - 1) + pages_for(PAGE - 1 + chunk)


def _pages(table: Table) -> Ids:
    assert table.window_pages is not None
    return table.window_pages
