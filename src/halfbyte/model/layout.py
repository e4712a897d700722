"""How a matrix lies in memory, for the CPU's kernels and the GPU's alike.

Rows go in tiles of 16. A tile holds the first 4-byte word of each of its rows, then the second of
each, and so on: one 64-byte load feeds 16 dot products, and no kernel sums across a vector.

    codes   uint32  [tiles, words in a row, 16]
    scales  uint8 (MXFP4) or float16 (Q8)  [tiles, blocks in a row, 16]
    bias    float32 [tiles * 16], zero if the model has none

In MXFP4, byte j of a row's block holds value j in its low nibble and value j + 16 in its high one.
"""

from dataclasses import dataclass

from halfbyte.formats.tensor import BLOCK, Form

TILE = 16
ROW_MULTIPLE = 64
"""Rows of zeros pad each matrix to a multiple of this, so that kernels need no edge case."""


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    form: Form
    rows: int
    columns: int

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, ROW_MULTIPLE)

    @property
    def blocks(self) -> int:
        return self.columns // BLOCK

    @property
    def scales_at(self) -> int:
        return self.padded_rows * self.blocks * self.form.code_bytes

    @property
    def bias_at(self) -> int:
        return self.scales_at + round_up(self.padded_rows * self.blocks * self.form.scale_bytes, 256)

    @property
    def nbytes(self) -> int:
        return self.bias_at + 4 * self.padded_rows
