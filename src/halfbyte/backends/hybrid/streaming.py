"""A long step's experts: most cross the link, a few at a time, and the CPU takes the least used.

The link is the limit, so it is never left idle. Experts pass through a ring of slots, in groups: while
the card runs one group the next ones arrive, and during attention the next layer's likeliest do.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from halfbyte.backends.hybrid.cache import Cache
from halfbyte.backends.hybrid.costs import Rates
from halfbyte.backends.hybrid.link import Mark, wait_for
from halfbyte.backends.hybrid.store import Store

GROUPS = 4


@dataclass
class Group:
    experts: np.ndarray
    slots: list[torch.Tensor]
    arrival: Mark = None


class Stream:
    """One step's traffic. For each layer: `share_out`, then `arrivals`, then `send_ahead`."""

    def __init__(self, cache: Cache, store: Store, rates: Rates, tokens: int) -> None:
        self._cache, self._store, self._link, self._rates, self._tokens = (
            cache,
            store,
            cache.link,
            rates,
            tokens,
        )
        ring = cache.make_way(tokens)
        self._size, start = len(ring) // GROUPS, self._link.mark()
        self._rings = deque(ring[at * self._size :][: self._size] for at in range(GROUPS))
        self._free_after = {id(slots): start for slots in self._rings}
        self._ahead: list[Group] = []
        self._crossed = 0  # in the latest layer
        self._arrival: Mark = None

    def share_out(self, layer: int, counts: np.ndarray, cpu_picks: int) -> tuple[list[Group], np.ndarray]:
        """The groups that cross the link, and the CPU's experts, which have at most `cpu_picks` picks."""
        absent = counts * (self._cache.table[layer] == 0)
        self._cache.policy.observe(counts, self._tokens, layer * len(counts))
        if not self._store.whole:
            wait_for(self._arrival)
            self._store.fetch(layer, absent, self._tokens)
        for group in self._ahead:
            absent[group.experts] = 0
        experts = np.argsort(absent, kind="stable")[np.count_nonzero(absent == 0) :]
        share = min(
            self._rates.cpu_share(absent[experts]), np.count_nonzero(absent[experts].cumsum() <= cpu_picks)
        )
        groups = self._ahead + self._group(experts[share:][::-1])
        self._crossed = sum(len(group.experts) for group in groups)
        return groups, experts[:share]

    def arrivals(self, layer: int, groups: list[Group]) -> Iterator[int]:
        """Yields each group's index when kernels that use it may be queued."""
        for index, group in enumerate(groups):
            if index >= len(self._ahead):
                self._send(layer, group)
            self._link.hold_kernels(until=group.arrival)
            yield index
            self._free_after[id(group.slots)] = self._link.mark()
        self._ahead = []

    def send_ahead(self, layer: int) -> None:
        """Guess at a layer's busiest experts, about as many as can cross while its attention runs."""
        if self._store.whole:
            cached = self._cache.table[layer] != 0
            scores = self._cache.policy.scores.reshape(self._cache.table.shape)[layer]
            order = np.argsort(-scores, kind="stable")
            count = min(self._tokens // 128, self._crossed, GROUPS * self._size)
            self._ahead = self._group(order[~cached[order]][:count])
            for group in self._ahead:
                self._send(layer, group)

    def _group(self, experts: np.ndarray) -> list[Group]:
        groups = []
        for first in range(0, len(experts), self._size):
            groups.append(Group(experts[first : first + self._size], self._rings[0]))
            self._rings.rotate(-1)
        return groups

    def _send(self, layer: int, group: Group) -> None:
        first = layer * self._cache.table.shape[1]
        slabs = zip(map(self._store.slab, first + group.experts), group.slots, strict=False)
        self._arrival = group.arrival = self._link.copy(slabs, after=self._free_after[id(group.slots)])
