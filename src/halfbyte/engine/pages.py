"""Who holds which page of the KV cache."""

import heapq

import numpy as np

from halfbyte.model.step import FULL, PAGE, SLIDING, pages_for

NO_PAGE = -1


class Pages:
    """Counts the holders of each page in both pools. A table is int32 [2, pages], as in a `Span`."""

    def __init__(self, sizes: tuple[int, int], window: int) -> None:
        self.sizes, self.window = sizes, window
        self.pools = (FULL, SLIDING) if window else (FULL,)
        self._holders = [np.zeros(size, np.int32) for size in sizes]
        # Heaps. Taking the lowest page first leaves the rest of the memory untouched.
        self._free = [list(range(size)) for size in sizes]

    def free(self, pool: int) -> int:
        return len(self._free[pool])

    def take(self, pool: int) -> int:
        page = heapq.heappop(self._free[pool])
        self._holders[pool][page] = 1
        return page

    def share(self, table: np.ndarray, length: int) -> np.ndarray:
        """A table of its own, holding just the pages that continuing after `length` tokens needs."""
        shared = table[:, : pages_for(length)].copy()
        shared[SLIDING, : self.first_in_window(length)] = NO_PAGE
        for pool in self.pools:
            self._holders[pool][shared[pool][shared[pool] != NO_PAGE]] += 1
        return shared

    def release(self, table: np.ndarray) -> None:
        for pool in self.pools:
            self.release_from(pool, table[pool])

    def release_from(self, pool: int, entries: np.ndarray) -> None:
        """Let go of the pages in part of a table's row, and clear it."""
        pages = entries[entries != NO_PAGE]
        self._holders[pool][pages] -= 1
        for page in pages[self._holders[pool][pages] == 0].tolist():
            heapq.heappush(self._free[pool], page)
        entries[:] = NO_PAGE

    def first_in_window(self, length: int) -> int:
        """The first sliding page worth keeping. One token to spare lets the last one be run again."""
        return max(0, length - self.window) // PAGE
