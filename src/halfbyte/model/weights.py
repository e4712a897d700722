"""A model's weights, whatever file they came from.

Matrices here are handles: they know their layout and where their rows are, but hold no data. A back
end packs each into memory of its own (see `packing`) and looks it up by the handle.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from halfbyte.formats.tensor import Form, Tensor
from halfbyte.model.config import Config
from halfbyte.model.layout import Layout


@dataclass(frozen=True, eq=False)
class Matrix:
    """Computes `parts @ x + bias`. Parts of another form than `form` are converted while packing."""

    form: Form
    parts: tuple[Tensor, ...]  # all but the last have whole tiles
    biases: tuple[np.ndarray, ...] = ()  # float32, one for each part, or none
    alternate: bool = False  # the parts take turns tile by tile, and do not follow one another

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.form, sum(part.rows for part in self.parts), self.parts[0].columns)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def of_parts(self, *ranges: range) -> "Matrix":
        """Some rows of each part."""
        cuts = [slice(rows.start, rows.stop) for rows in ranges]
        parts = tuple(part.part(rows) for part, rows in zip(self.parts, cuts, strict=True))
        biases = tuple(bias[rows] for bias, rows in zip(self.biases, cuts, strict=False))
        return Matrix(self.form, parts, biases, self.alternate)

    def band(self, rows: range) -> "Matrix":
        """Some rows, counted as they are packed. It must start and end where every part has whole tiles."""
        if self.alternate:
            turns = len(self.parts)
            return self.of_parts(*[range(rows.start // turns, rows.stop // turns)] * turns)
        firsts = accumulate((part.rows for part in self.parts[:-1]), initial=0)
        return self.of_parts(*(range(max(rows.start - at, 0), max(rows.stop - at, 0)) for at in firsts))


@dataclass(frozen=True, eq=False)
class Expert:
    """Packed as one slab, `gate_up` and then `down`, so that it moves in one copy."""

    gate_up: Matrix  # a tile of gate rows, the matching tile of up rows, and so on
    down: Matrix

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes


@dataclass(frozen=True, eq=False)
class Experts:
    """One layer's experts. All have the same layout, and their slabs follow one another."""

    layer: int
    each: tuple[Expert, ...]

    @property
    def nbytes(self) -> int:
        return len(self.each) * self.each[0].nbytes


@dataclass(frozen=True, eq=False)
class Attention:
    layer: int
    norm: np.ndarray  # float32 [width]
    qkv: Matrix  # the query rows, then the key rows, then the value rows
    sinks: np.ndarray  # float32 [heads]; -inf if the model has none
    out: Matrix


@dataclass(frozen=True, eq=False)
class Normed:
    """A matrix that reads the residual through an RMS norm: a router, or the head."""

    norm: np.ndarray  # float32 [width]
    matrix: Matrix


@dataclass(frozen=True, eq=False)
class Layer:
    attention: Attention
    router: Normed  # always F32: a rounded score can pick another expert
    experts: Experts


@dataclass(frozen=True, eq=False)
class Weights:
    config: Config
    embedding: Matrix  # the same handle as the head's matrix when the two are tied
    layers: tuple[Layer, ...]
    head: Normed

    def dense(self) -> list[Matrix]:
        """Every matrix outside the experts, once each."""
        inner = [m for x in self.layers for m in (x.attention.qkv, x.attention.out, x.router.matrix)]
        return list(dict.fromkeys([self.embedding, *inner, self.head.matrix]))

    @property
    def nbytes(self) -> int:
        return sum(m.nbytes for m in self.dense()) + sum(layer.experts.nbytes for layer in self.layers)
