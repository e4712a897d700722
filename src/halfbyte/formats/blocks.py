"""The types that files store numbers in, and how each becomes a form that the kernels know."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from halfbyte.formats.tensor import BLOCK, Form, Rows

_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_IQ4_NL_VALUES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)


@dataclass(frozen=True)
class BlockType:
    name: str
    values: int  # in one block
    nbytes: int
    form: Form
    decode: Callable[[np.ndarray], Rows]  # from uint8 [rows, bytes in a row]


def _floats(name: str, form: Form) -> BlockType:
    return BlockType(name, 1, form.code_bytes // BLOCK, form, partial(Rows.of, form=form))


def _scaled(name: str, nbytes: int, form: Form, codes: Callable | None = None, **order: bool) -> BlockType:
    """A type whose blocks are one scale and then 32 values. Narrow integers are widened, exactly."""

    def decode(raw: np.ndarray) -> Rows:
        blocks = raw.reshape(len(raw), -1, nbytes)
        scales, rest = blocks[..., : form.scale_bytes], blocks[..., form.scale_bytes :]
        return Rows(form, codes(rest) if codes else rest, scales, **order)

    return BlockType(name, BLOCK, nbytes, form, decode)


def _nibbles(packed: np.ndarray) -> np.ndarray:
    """Byte j holds values j and j + 16. Whole words are split, as NumPy is slow on runs of 16 bytes."""
    words = packed.view(np.uint64)
    result = np.empty((*words.shape[:-1], 4), np.uint64)
    for word in range(4):
        np.right_shift(words[..., word % 2], np.uint64(word // 2 * 4), out=result[..., word])
    result &= _LOW_NIBBLES
    return result.view(np.uint8)


def _q4_0(packed: np.ndarray) -> np.ndarray:
    return _nibbles(packed) - 8


def _q5_0(packed: np.ndarray) -> np.ndarray:
    codes = _nibbles(packed[..., 4:])
    fifth_bits = np.unpackbits(packed[..., :4].view(np.uint32).copy().view(np.uint8), bitorder="little")
    codes += (fifth_bits.reshape(codes.shape) - 1) * 16
    return codes


def _iq4_nl(packed: np.ndarray) -> np.ndarray:
    return _IQ4_NL_VALUES.view(np.uint8).take(_nibbles(packed))


def _expanded(name: str, values: int, nbytes: int) -> BlockType:
    """A type with offsets or nested scales. Few tensors have one, so they get no kernels of their own."""

    def decode(raw: np.ndarray) -> Rows:
        import gguf

        with np.errstate(all="ignore"):
            floats = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[name])
            return Rows.of(floats.astype(np.float16), Form.F16)

    return BlockType(name, values, nbytes, Form.F16, decode)


F32, F16, BF16 = _floats("F32", Form.F32), _floats("F16", Form.F16), _floats("BF16", Form.BF16)

GGUF_TYPES = {
    0: F32,
    1: F16,
    2: _scaled("Q4_0", 18, Form.Q8, _q4_0),
    3: _expanded("Q4_1", 32, 20),
    4: _scaled("MXFP4", 17, Form.MXFP4, neighbours=True),  # only in Ollama's first blobs
    6: _scaled("Q5_0", 22, Form.Q8, _q5_0),
    7: _expanded("Q5_1", 32, 24),
    8: _scaled("Q8_0", 34, Form.Q8),
    10: _expanded("Q2_K", 256, 84),
    11: _expanded("Q3_K", 256, 110),
    12: _expanded("Q4_K", 256, 144),
    13: _expanded("Q5_K", 256, 176),
    14: _expanded("Q6_K", 256, 210),
    16: _expanded("IQ2_XXS", 256, 66),
    17: _expanded("IQ2_XS", 256, 74),
    18: _expanded("IQ3_XXS", 256, 98),
    19: _expanded("IQ1_S", 256, 50),
    20: _scaled("IQ4_NL", 18, Form.Q8, _iq4_nl),
    21: _expanded("IQ3_S", 256, 110),
    22: _expanded("IQ2_S", 256, 82),
    23: _expanded("IQ4_XS", 256, 136),
    29: _expanded("IQ1_M", 256, 56),
    30: BF16,
    39: _scaled("MXFP4", 17, Form.MXFP4),
}
