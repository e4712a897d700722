import gguf
import numpy as np
import pytest

from halfbyte.errors import ModelError
from halfbyte.formats.tensor import Form, InMemory, Rows
from halfbyte.model import packing
from halfbyte.model.config import Rope
from halfbyte.model.quantize import convert
from halfbyte.model.weights import Matrix
from tests import reference


def round_trip(matrix):
    slab, layout = np.full(matrix.nbytes, 0xFF, np.uint8), matrix.layout
    packing.pack([(matrix, slab)], 2)
    return packing.unpack(layout, slab, np.arange(layout.padded_rows)).floats(), slab[layout.bias_at :].view(
        np.float32
    )


@pytest.mark.parametrize("form", Form, ids=lambda form: form.name)
@pytest.mark.parametrize(("sizes", "alternate"), [([5], False), ([48, 16, 37], False), ([96, 96], True)])
def test_every_row_lands_in_its_place_and_the_padding_is_zero(monkeypatch, form, sizes, alternate):
    monkeypatch.setattr(packing, "PIECE_BYTES", 1000)
    matrix = reference.random_matrix(np.random.default_rng(0), form, sizes, 96, alternate=alternate)
    for actual, expected in zip(round_trip(matrix), reference.values_of(matrix), strict=True):
        np.testing.assert_array_equal(actual[: sum(sizes)], expected)
        assert not actual[sum(sizes) :].any()


@pytest.mark.parametrize(
    ("data", "neighbours"),
    [("1032547698BADCFEEFCDAB8967452301", True), ("F0E1D2C3B4A5968778695A4B3C2D1E0F", False)],
)
def test_both_nibble_orders(data, neighbours):
    codes = np.frombuffer(bytes.fromhex(data), np.uint8).reshape(1, 1, 16)
    tensor = InMemory(Rows(Form.MXFP4, codes, np.full((1, 1, 1), 128, np.uint8), neighbours))
    rising = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
    assert round_trip(Matrix(Form.MXFP4, (tensor,)))[0][0].tolist() == rising + rising[::-1]


@pytest.mark.parametrize(("form", "name"), [(Form.Q8, "Q8_0"), (Form.MXFP4, "MXFP4")])
def test_quantising_agrees_with_ggml(form, name):
    values = np.random.default_rng(0).normal(0, np.logspace(-4, 2, 40)[:, None], (40, 256)).astype(np.float32)
    values[3, :32], kind = 0, gguf.GGMLQuantizationType[name]
    expected = gguf.dequantize(gguf.quantize(values, kind), kind)
    np.testing.assert_array_equal(convert(Rows.of(values, Form.F32), form).floats(), expected)


def test_a_nan_is_not_quantised_away():
    with pytest.raises(ModelError, match="nan"):
        convert(Rows.of(np.float32([[1, np.nan] * 16]), Form.F32), Form.Q8)


def test_yarn_keeps_its_bounds_unrounded():
    expected = [6.8904431e-01, 5.0813275e-02, 3.1705696e-02, 1.2931870e-04, 3.8308812e-05, 3.0235114e-07]
    np.testing.assert_allclose(Rope(150000.0, 32.0).frequencies()[[1, 8, 9, 17, 18, 31]], expected, rtol=1e-6)
