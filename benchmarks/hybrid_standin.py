"""The stand-ins of `tools.standin` with no file: the same shapes, distributions and routing skew."""

from dataclasses import replace
from functools import cache

import numpy as np

from halfbyte.formats.tensor import BLOCK, Form, InMemory, Rows, Tensor
from halfbyte.model.config import HEAD_DIM
from halfbyte.model.weights import Attention, Expert, Experts, Layer, Matrix, Normed, Weights
from halfbyte.placement.published import published_config
from tools.standin import Noise, Shape
from tools.vocabulary import VOCAB_SIZE

PERIOD = 200_003  # blocks after which a matrix repeats: a prime, so its rows do not


class Repeating(Tensor):
    def __init__(self, pool: Rows, start: int, rows: int, columns: int) -> None:
        self.form, self.rows, self.columns = pool.form, rows, columns
        self._pool, self._start = pool, start

    def read(self, first: int, last: int) -> Rows:
        blocks = self.columns // BLOCK
        cut = self._pool[(self._start + first * blocks) % PERIOD :][: (last - first) * blocks]
        return Rows(self.form, *(x.reshape(last - first, blocks, -1) for x in (cut.codes, cut.scales)))


def standin(shape: Shape, seed: int = 0) -> Weights:
    noise, width, gain, unit = Noise(seed), shape.width, shape.gain, shape.width**-0.5
    sizes = {"width": width, "expert_width": width, "heads": shape.heads, "kv_heads": shape.kv_heads}
    config = replace(published_config(shape.layers, shape.experts), **sizes)

    @cache
    def pool(form: Form, std: float) -> Rows:
        make = noise.q8_0 if form == Form.Q8 else noise.mxfp4
        blocks = np.tile(make((PERIOD, BLOCK), std), (2, 1))[:, None]
        return Rows(form, *(part.copy() for part in np.split(blocks, [form.scale_bytes], -1)[::-1]))

    def matrix(form: Form, rows: list[int], columns: int, std: float, bias: float = 0) -> Matrix:
        parts = [Repeating(pool(form, std), int(noise.rng.integers(PERIOD)), n, columns) for n in rows]
        biases = tuple(noise.f32((n,), bias) for n in rows if bias)
        return Matrix(form, tuple(parts), biases, alternate=len(rows) == 2)

    def norm() -> np.ndarray:
        return noise.f32((width,), 0.1, 1.0)

    def expert() -> Expert:
        gate_up = matrix(Form.MXFP4, [width, width], width, 2 * unit, 0.1 * gain)
        return Expert(gate_up, matrix(Form.MXFP4, [width], width, gain * unit / 2, 0.1 * gain))

    def layer(number: int) -> Layer:
        sizes = [HEAD_DIM * heads for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        qkv = matrix(Form.Q8, sizes, width, unit, 0.1)
        out = matrix(Form.Q8, [width], sizes[0], 2 * gain * sizes[0] ** -0.5, 0.1 * gain)
        scores = InMemory(Rows.of(noise.f32((shape.experts, width), unit), Form.F32))
        return Layer(
            Attention(number, norm(), qkv, noise.f32((shape.heads,), 1.5, 2.0), out),
            Normed(norm(), Matrix(Form.F32, (scores,), (noise.f32((shape.experts,), 0.5),))),
            Experts(number, tuple(expert() for _ in range(shape.experts))),
        )

    embedding, head = (matrix(Form.Q8, [VOCAB_SIZE], width, std) for std in (1.0, 3 * unit))
    return Weights(config, embedding, tuple(map(layer, range(shape.layers))), Normed(norm(), head))
