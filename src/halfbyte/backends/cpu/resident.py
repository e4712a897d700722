"""A model's weights in RAM.

Each team of threads has a band of the rows of every matrix, packed as a matrix of its own in memory
on the team's node. Most machines have one node, and so one band: the whole matrix.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from halfbyte import system
from halfbyte.backends.cpu.teams import Team, share_rows
from halfbyte.model.layout import Layout
from halfbyte.model.packing import Packable, pack, unpack
from halfbyte.model.weights import Expert, Experts, Matrix, Weights
from halfbyte.progress import Progress


class Band(NamedTuple):
    """Where the kernels find some rows of a matrix, or those rows of one matrix in every expert."""

    first_row: int
    layout: Layout
    slabs: np.ndarray  # int64, read on replay: the address of each one's slab, or 0 to leave an expert out
    offset: int = 0  # in a slab


class ExpertBands(NamedTuple):
    gate_up: list[Band]
    down: list[Band]

    @staticmethod
    def of(samples: Sequence[Expert], slabs: Sequence[np.ndarray]) -> "ExpertBands":
        """From each team's part of any one expert, and its table of addresses."""
        gate_up, down = [one.gate_up for one in samples], [one.down for one in samples]
        return ExpertBands(
            _bands(gate_up, slabs, [0] * len(slabs)), _bands(down, slabs, [one.nbytes for one in gate_up])
        )


def _bands(matrices: Sequence[Matrix], slabs: Sequence[np.ndarray], offsets: Sequence[int]) -> list[Band]:
    layouts = [matrix.layout for matrix in matrices]
    return list(map(Band, accumulate((each.rows for each in layouts), initial=0), layouts, slabs, offsets))


class Resident:
    """Memory for the weights, found by their handles. `load` fills it."""

    def __init__(self, weights: Weights, teams: Sequence[Team], absent: Collection[int] = ()) -> None:
        """The experts of the `absent` layers get no memory, and their addresses are the caller's to write."""
        self.weights, self.teams = weights, teams
        # From here on, a list has an item for each team.
        dense = {matrix: self._cut(matrix) for matrix in weights.dense()}
        experts = [self._cut_experts(layer.experts) for layer in weights.layers]
        present = [cuts for layer, cuts in enumerate(experts) if layer not in absent]
        self._reserve([*dense.values(), *present])
        self._embedding = dense[weights.embedding]

        self.dense = {
            matrix: _bands(cuts, [self._address(cut) for cut in cuts], [0] * len(teams))
            for matrix, cuts in dense.items()
        }
        self.addresses = np.zeros((len(teams), len(experts), weights.config.experts), np.int64)
        self.experts = [
            ExpertBands.of([cut.each[0] for cut in cuts], list(self.addresses[:, layer]))
            for layer, cuts in enumerate(experts)
        ]
        for cuts in present:
            for team, cut in enumerate(cuts):
                offsets = cut.each[0].nbytes * np.arange(len(cut.each))
                self.addresses[team, cut.layer, : len(offsets)] = self._address(cut) + offsets

    def load(self, progress: Progress) -> None:
        if len(self.teams) > 1:
            with ThreadPoolExecutor(len(self.teams)) as pool:
                list(pool.map(_claim, self._memories, self.teams))
        threads = sum(team.threads for team in self.teams)
        pack(self._slabs.items(), threads, progress)

    def embed(self, tokens: np.ndarray, out: np.ndarray) -> None:
        """Write each token's row of the embedding."""
        for band, cut in zip(self.dense[self.weights.embedding], self._embedding, strict=True):
            rows = tokens - band.first_row
            if (inside := (rows >= 0) & (rows < band.layout.rows)).any():
                out[inside] = unpack(band.layout, self._slabs[cut], rows[inside]).floats()

    def _cut(self, matrix: Matrix) -> list[Matrix]:
        if len(self.teams) == 1:
            return [matrix]
        return [matrix.band(rows) for rows in share_rows(matrix.layout.rows, self.teams)]

    def _cut_experts(self, experts: Experts) -> list[Experts]:
        cuts = [map(Expert, self._cut(each.gate_up), self._cut(each.down)) for each in experts.each]
        return [Experts(experts.layer, own) for own in zip(*cuts, strict=True)]

    def _reserve(self, items: Sequence[Sequence[Packable]]) -> None:
        """One allocation for each team, so that huge pages are not wasted at the end of each matrix."""
        ends = np.cumsum([[cut.nbytes for cut in cuts] for cuts in items], 0)
        self._memories = [system.allocate(size) for size in ends[-1].tolist()]
        self._slabs = {
            cut: memory[end - cut.nbytes : end]
            for cuts, own_ends in zip(items, ends.tolist(), strict=True)
            for cut, memory, end in zip(cuts, self._memories, own_ends, strict=True)
        }

    def _address(self, item: Packable) -> np.ndarray:
        return np.array([self._slabs[item].ctypes.data], np.int64)


def _claim(memory: np.ndarray, team: Team) -> None:
    """A page goes to the node of the thread that first writes to it."""
    with system.on_cores(team.cpus), ThreadPoolExecutor(team.threads) as pool:
        list(pool.map(lambda pages: pages.fill(0), np.array_split(memory[::4096], team.threads)))
