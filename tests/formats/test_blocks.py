"""Each stored type against the gguf package's decoders, on arbitrary bits."""

import gguf
import numpy as np
import pytest

from halfbyte.formats.blocks import GGUF_TYPES
from halfbyte.formats.tensor import FP4_VALUES, Form


@pytest.mark.parametrize("number", sorted(set(GGUF_TYPES) - {4}))
def test_a_type_decodes_as_the_reference_does(number):
    ours, kind = GGUF_TYPES[number], gguf.GGMLQuantizationType(number)
    assert (ours.name, (ours.values, ours.nbytes)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])
    raw = np.random.default_rng(number).integers(
        256, size=(37, 768 // ours.values * ours.nbytes), dtype=np.uint8
    )
    with np.errstate(all="ignore"):
        wanted = gguf.dequantize(raw, kind)
        if ours.form is Form.F16:
            wanted = wanted.astype(np.float16)
        rows = ours.decode(raw)
        found = rows.floats()
    finite = np.isfinite(wanted)
    assert rows.form is ours.form and finite.mean() > 0.3
    np.testing.assert_array_equal(found[finite], wanted[finite])


@pytest.mark.parametrize(
    ("number", "packed"),
    [(4, "1032547698BADCFEEFCDAB8967452301"), (39, "F0E1D2C3B4A5968778695A4B3C2D1E0F")],
)
def test_the_type_alone_decides_the_order_of_nibbles(number, packed):
    raw = np.frombuffer(bytes.fromhex("80" + packed), np.uint8)[None]
    np.testing.assert_array_equal(
        GGUF_TYPES[number].decode(raw).floats()[0], 2 * np.r_[FP4_VALUES, FP4_VALUES[::-1]]
    )
