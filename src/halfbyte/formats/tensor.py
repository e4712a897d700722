"""A tensor in a file, and the few forms in which its numbers reach the kernels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

BLOCK = 32
"""Values along a row that share one scale."""

FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Form(IntEnum):
    MXFP4 = 0  # 4-bit floats, times 2 ** (scale byte - 127)
    Q8 = 1  # int8, times a float16 scale
    BF16 = 2
    F16 = 3
    F32 = 4

    @property
    def code_bytes(self) -> int:
        """Bytes that the values of one block take."""
        return (16, 32, 64, 64, 128)[self]

    @property
    def scale_bytes(self) -> int:
        return (1, 2, 0, 0, 0)[self]


@dataclass(frozen=True)
class Rows:
    """Rows of a matrix in memory. The arrays may be strided views, except along their last axis."""

    form: Form
    codes: np.ndarray  # uint8 [rows, blocks, form.code_bytes]
    scales: np.ndarray  # uint8 [rows, blocks, form.scale_bytes]
    # In MXFP4, byte j of a block holds values j and j + 16, as ggml has it. Safetensors files and
    # Ollama's first blobs put the neighbours 2j and 2j + 1 there.
    neighbours: bool = False

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "Rows":
        """Some of the rows, or some blocks of some rows."""
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def floats(self) -> np.ndarray:
        """The values, as float32 [rows, columns]."""
        match self.form:
            case Form.MXFP4:
                nibbles = np.stack([self.codes & 15, self.codes >> 4], -1 if self.neighbours else -2)
                values = FP4_VALUES[nibbles.reshape(*self.codes.shape[:2], BLOCK)]
                values = np.ldexp(values, self.scales.astype(np.int32) - 127)
            case Form.Q8:
                values = self.codes.view(np.int8) * self.scales.view(np.float16).astype(np.float32)
            case Form.BF16:
                values = (self.codes.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            case Form.F16:
                values = self.codes.view(np.float16).astype(np.float32)
            case Form.F32:
                values = self.codes.view(np.float32)
        return values.reshape(len(values), -1)

    @staticmethod
    def of(values: np.ndarray, form: Form) -> "Rows":
        """Wrap a 2-D array whose items already have the size and bits of the float form given."""
        codes = np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1, form.code_bytes)
        return Rows(form, codes, codes[..., :0])


class Tensor(ABC):
    """A matrix [rows, columns] that is read only on demand. Columns are a multiple of BLOCK."""

    form: Form
    rows: int
    columns: int

    @abstractmethod
    def read(self, first: int, last: int) -> Rows:
        """Rows first to last, exclusive. Safe to call from several threads."""

    def part(self, rows: slice = slice(None), columns: slice = slice(None)) -> "Tensor":
        """A lazy slice. Rows may have a step; columns are cut between blocks."""
        return _Part(self, range(self.rows)[rows], range(self.columns)[columns])


class _Part(Tensor):
    def __init__(self, whole: Tensor, rows: range, columns: range) -> None:
        assert columns.step == 1 and columns.start % BLOCK == columns.stop % BLOCK == 0
        self.form, self.rows, self.columns = whole.form, len(rows), len(columns)
        self._whole, self._rows = whole, rows
        self._blocks = slice(columns.start // BLOCK, columns.stop // BLOCK)

    def read(self, first: int, last: int) -> Rows:
        wanted = self._rows[first:last]
        return self._whole.read(wanted[0], wanted[-1] + 1)[:: wanted.step, self._blocks]


class InMemory(Tensor):
    def __init__(self, content: Rows) -> None:
        self.form, self.rows, self.columns = content.form, len(content.codes), content.codes.shape[1] * BLOCK
        self._content = content

    def read(self, first: int, last: int) -> Rows:
        return self._content[first:last]
