"""The CPU back end: pack the weights, record the forward pass once, and replay it for every step."""

from collections.abc import Callable, Sequence

import numpy as np

from halfbyte import system
from halfbyte.backends.cpu.ops import CpuOps
from halfbyte.backends.cpu.products import slab_addresses
from halfbyte.backends.cpu.sampling import sample
from halfbyte.backends.cpu.workers import Workers
from halfbyte.backends.interface import Draw, Sampled
from halfbyte.model.forward import forward
from halfbyte.model.packing import Packable, pack
from halfbyte.model.step import Capacity, Span
from halfbyte.model.weights import Experts, Weights
from halfbyte.progress import Progress, silent

LONG_STEP = 16  # tokens; a longer step can take long enough for Ctrl-C to matter


class CpuBackend:
    runs_ahead = False
    ops_type = CpuOps

    def __init__(
        self, weights: Weights, capacity: Capacity, threads: int, progress: Progress = silent
    ) -> None:
        self.config, self.capacity = weights.config, capacity
        self._slabs = _reserve([*weights.dense(), *self.resident_experts(weights)])
        self.addresses = np.zeros((self.config.layers, self.config.experts), np.int64)
        for item, slab in self._slabs.items():
            if isinstance(item, Experts):
                self.addresses[item.layer, : len(item.each)] = slab_addresses(item, slab)
        self.ops = self.ops_type(
            weights, capacity, {m: self._slabs[m] for m in weights.dense()}, self.addresses
        )
        self._logits = forward(self.ops, weights).values[:, : weights.head.matrix.layout.rows]
        self.ops.table.link(progress)
        pack(self._slabs.items(), threads, progress)
        self.workers = Workers(threads)

    def resident_experts(self, weights: Weights) -> list[Experts]:
        """The layers whose experts are loaded for good."""
        return [layer.experts for layer in weights.layers]

    def forward(self, spans: Sequence[Span]) -> None:
        self.ops.begin(spans)
        self.replay(long=self.ops.step.counts[0] > LONG_STEP)

    def replay(self, long: bool) -> None:
        self.workers.run(self.ops.table.rows, long)

    def sample(self, draws: Sequence[Draw]) -> Callable[[], list[Sampled]]:
        sampled = [sample(self._logits[draw.row], draw) for draw in draws]
        return lambda: sampled

    def logits(self) -> np.ndarray:
        return self._logits[: self.ops.step.counts[2]].copy()

    def copy_page(self, pool: int, source: int, target: int) -> None:
        if pool in self.ops.pools:
            memory = self.ops.pools[pool].memory
            memory[:, target] = memory[:, source].copy()

    def close(self) -> None:
        self.workers.close()
        del self.ops, self._slabs, self._logits


def _reserve(items: list[Packable]) -> dict[Packable, np.ndarray]:
    """One allocation for all, so that huge pages are not wasted at the end of each."""
    ends = np.cumsum([item.nbytes for item in items])
    return dict(zip(items, np.split(system.allocate(int(ends[-1])), ends[:-1]), strict=True))
