"""The shapes of the published gpt-oss files, so that a plan can be made before 63 GB are downloaded."""

import numpy as np

from halfbyte.errors import ModelError
from halfbyte.formats.tensor import Form, Rows, Tensor
from halfbyte.model.config import Config, Rope
from halfbyte.model.weights import Attention, Expert, Experts, Layer, Matrix, Normed, Weights

SIZES = {"gpt-oss:20b": (24, 32), "gpt-oss:120b": (36, 128)}  # layers, and experts in each
WIDTH, VOCAB_SIZE = 2880, 201088


class _Absent(Tensor):
    def __init__(self, form: Form, rows: int, columns: int) -> None:
        self.form, self.rows, self.columns = form, rows, columns

    def read(self, first: int, last: int) -> Rows:
        raise ModelError("this model has not been downloaded")


def published_config(layers: int, experts: int) -> Config:
    return Config(
        family="gpt-oss",
        width=WIDTH,
        heads=64,
        kv_heads=8,
        experts=experts,
        experts_used=4,
        expert_width=WIDTH,
        vocab_size=VOCAB_SIZE,
        context_length=131072,
        sliding=(True, False) * (layers // 2),
        window=128,
        rope=Rope(theta=150000.0, factor=32.0),
        norm_eps=1e-5,
        score_scale=0.125,
        swiglu_alpha=1.702,
        swiglu_limit=7.0,
        up_offset=1.0,
    )


def published_weights(name: str) -> Weights:
    """As in ggml-org's GGUF, with nothing behind them."""
    layers, experts = SIZES[name]

    def matrix(form: Form, *rows: int, columns: int = WIDTH, alternate: bool = False) -> Matrix:
        return Matrix(form, tuple(_Absent(form, count, columns) for count in rows), alternate=alternate)

    def layer(number: int) -> Layer:
        qkv, out = matrix(Form.Q8, 4096, 512, 512), matrix(Form.Q8, WIDTH, columns=4096)
        attention = Attention(number, vector, qkv, vector, out)
        router = Normed(vector, matrix(Form.F32, experts))
        return Layer(attention, router, Experts(number, (expert,) * experts))

    vector = np.zeros(0)
    expert = Expert(matrix(Form.MXFP4, WIDTH, WIDTH, alternate=True), matrix(Form.MXFP4, WIDTH))
    embedding, head = matrix(Form.Q8, VOCAB_SIZE), Normed(vector, matrix(Form.Q8, VOCAB_SIZE))
    return Weights(published_config(layers, experts), embedding, tuple(map(layer, range(layers))), head)
