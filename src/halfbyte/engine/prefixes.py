"""The prefix cache: the KV of earlier sequences, kept so that a repeated prefix is not computed again.

A full layer can resume anywhere. A sliding layer has dropped all but its window, so it can resume
only where someone took a snapshot. A snapshot copies nothing: it holds on to pages.
"""

from dataclasses import dataclass

import numpy as np

from halfbyte.engine.pages import NO_PAGE, Pages
from halfbyte.model.step import PAGE, SLIDING

MOST_SNAPSHOTS = 256


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: np.ndarray
    table: np.ndarray
    earliest: int  # the first position whose whole window is here


@dataclass(frozen=True)
class Match:
    common: int = 0  # the longest prefix in common with any snapshot
    length: int = 0  # the longest that can be resumed
    snapshot: Snapshot | None = None


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


class Prefixes:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._snapshots: dict[Snapshot, None] = {}  # the least recently used first

    def find(self, tokens: np.ndarray) -> Match:
        common, length, best = 0, 0, None
        for snapshot in list(self._snapshots):
            shared = common_length(snapshot.tokens, tokens)
            common = max(common, shared)
            if shared and shared >= snapshot.earliest:
                self._touch(snapshot)  # also the shorter ones: an edit may go back to them
                if shared > length:
                    length, best = shared, snapshot
        if best:
            self._touch(best)
        return Match(common, length, best)

    def save(self, tokens: np.ndarray, table: np.ndarray) -> None:
        """The tokens must never change afterwards. Whoever owns the table may go on appending."""
        shared = self._pages.share(table, len(tokens))
        missing = int((shared[SLIDING] == NO_PAGE).sum()) if self._pages.window else 0
        new = Snapshot(tokens, shared, missing * PAGE + self._pages.window - 1 if missing else 0)
        for old in list(self._snapshots):
            if _covers(new, old):
                self._drop(old)
            elif _covers(old, new):
                self._touch(old)
                self._pages.release(shared)
                return
        self._snapshots[new] = None
        if len(self._snapshots) > MOST_SNAPSHOTS:
            self.evict()

    def evict(self) -> bool:
        """Drop the least recently used snapshot, if there is one."""
        if not self._snapshots:
            return False
        self._drop(next(iter(self._snapshots)))
        return True

    def _touch(self, snapshot: Snapshot) -> None:
        self._snapshots[snapshot] = self._snapshots.pop(snapshot)

    def _drop(self, snapshot: Snapshot) -> None:
        del self._snapshots[snapshot]
        self._pages.release(snapshot.table)


def _covers(wide: Snapshot, narrow: Snapshot) -> bool:
    length = len(narrow.tokens)
    return wide.earliest <= narrow.earliest and np.array_equal(wide.tokens[:length], narrow.tokens)
