"""From a checkpoint to Weights. Norms and biases are read here; matrices stay in their files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfbyte.errors import InputError
from halfbyte.formats.checkpoint import Checkpoint
from halfbyte.formats.stored import Reordered
from halfbyte.formats.tensor import Form, Tensor
from halfbyte.model.catalogue import Catalogue
from halfbyte.model.config import HEAD_DIM
from halfbyte.model.settings import read_config
from halfbyte.model.weights import Attention, Expert, Experts, Layer, Matrix, Normed, Weights

# For each value of --quantize, the widest form of a dense matrix and of an expert's.
_WIDEST = {None: (None, None), "q8": (Form.Q8, Form.Q8), "mxfp4": (Form.Q8, Form.MXFP4)}


class _Linear(NamedTuple):
    tensor: Tensor
    bias: np.ndarray | None

    def part(self, rows: slice) -> "_Linear":
        return _Linear(self.tensor.part(rows), None if self.bias is None else self.bias[rows].copy())


def read_weights(checkpoint: Checkpoint, quantize: str | None = None) -> Weights:
    """Check a model's every setting and shape. `quantize` only chooses forms; packing converts."""
    if quantize not in _WIDEST:
        raise InputError(f"quantize must be q8 or mxfp4, not {quantize!r}")
    return _Reader(checkpoint, *_WIDEST[quantize]).weights()


def _form(parts: Sequence[_Linear], widest: Form | None) -> Form:
    """The smallest form that holds all of the parts, or `widest` if that is smaller."""
    forms = {part.tensor.form for part in parts}
    form = max(forms) if len(forms) == 1 or forms == {Form.Q8, Form.F16} else Form.F32
    return form if widest is None else min(form, widest)


def _matrix(form: Form, *parts: _Linear, alternate: bool = False) -> Matrix:
    biases = tuple(part.bias for part in parts if part.bias is not None)
    return Matrix(form, tuple(part.tensor for part in parts), biases, alternate)


def _unpermuted(linear: _Linear) -> _Linear:
    """llama.cpp's converter puts Granite's rotary pairs side by side; the kernels want them 32 apart."""
    order = np.arange(linear.tensor.rows).reshape(-1, HEAD_DIM // 2, 2).swapaxes(1, 2).ravel()
    return _Linear(Reordered(linear.tensor, order), linear.bias)


class _Reader:
    def __init__(self, checkpoint: Checkpoint, widest_dense: Form | None, widest_expert: Form | None) -> None:
        self.checkpoint, self.catalogue = checkpoint, Catalogue(checkpoint)
        self.config = read_config(checkpoint, vocab_size=self.catalogue.require("embedding").shape[0])
        self.gpt_oss = self.config.family == "gpt-oss"  # Granite has no biases and no sinks
        self.widest_dense, self.widest_expert = widest_dense, widest_expert

    def weights(self) -> Weights:
        config, catalogue = self.config, self.catalogue
        tied = not self.gpt_oss or self.checkpoint.metadata.get("tie_word_embeddings") is True
        embedding = self.table("embedding")
        head = embedding if tied and not catalogue.find("head") else self.table("head")
        layers = tuple(
            Layer(self.attention(layer), self.router(layer), self.experts(layer))
            for layer in range(config.layers)
        )
        norm = catalogue.floats("head_norm", None, config.width)
        catalogue.finish()
        return Weights(config, embedding, layers, Normed(norm, head))

    def dense(self, *parts: _Linear) -> Matrix:
        return _matrix(_form(parts, self.widest_dense), *parts)

    def table(self, role: str) -> Matrix:
        stored = self.catalogue.take(role, None, self.config.vocab_size, self.config.width)
        return self.dense(_Linear(stored.matrix(), None))

    def linear(self, role: str, layer: int, rows: int, columns: int) -> _Linear:
        tensor = self.catalogue.take(role, layer, rows, columns).matrix()
        return _Linear(tensor, self.catalogue.floats(role, layer, rows, bias=True) if self.gpt_oss else None)

    def attention(self, layer: int) -> Attention:
        config, catalogue = self.config, self.catalogue
        q_rows, kv_rows = config.heads * HEAD_DIM, config.kv_heads * HEAD_DIM
        if catalogue.find("qkv", layer):
            fused = self.linear("qkv", layer, q_rows + 2 * kv_rows, config.width)
            q, k, v = map(fused.part, (slice(q_rows), slice(q_rows, -kv_rows), slice(-kv_rows, None)))
        else:
            q = self.linear("q", layer, q_rows, config.width)
            k, v = (self.linear(role, layer, kv_rows, config.width) for role in "kv")
        if self.gpt_oss:
            sinks = catalogue.floats("sinks", layer, config.heads)
        else:
            sinks = np.full(config.heads, -np.inf, np.float32)
            if self.checkpoint.format == "gguf":
                q, k = _unpermuted(q), _unpermuted(k)
        norm = catalogue.floats("attention_norm", layer, config.width)
        out = self.linear("out", layer, config.width, q_rows)
        return Attention(layer, norm, self.dense(q, k, v), sinks, self.dense(out))

    def router(self, layer: int) -> Normed:
        scores = self.linear("router", layer, self.config.experts, self.config.width)
        return Normed(
            self.catalogue.floats("router_norm", layer, self.config.width), _matrix(Form.F32, scores)
        )

    def stack(self, role: str, layer: int, rows: int, columns: int) -> list[_Linear]:
        """One matrix for each expert."""
        catalogue, count = self.catalogue, self.config.experts
        stored = catalogue.require(role, layer)
        # The down matrix is square, so only its name shows that transformers saved it transposed.
        if ".mlp.experts." in stored.name and stored.name.endswith("_proj") and stored.type.values == 1:
            tensors = map(catalogue.take(role, layer, count, columns, rows).transposed, range(count))
        else:
            tensors = map(catalogue.take(role, layer, count, rows, columns).matrix, range(count))
        biases = catalogue.floats(role, layer, count, rows, bias=True) if self.gpt_oss else [None] * count
        return list(map(_Linear, tensors, biases))

    def experts(self, layer: int) -> Experts:
        width, inner = self.config.width, self.config.expert_width
        if self.catalogue.find("gate_up", layer):
            fused = self.stack("gate_up", layer, 2 * inner, width)
            interleaved, halves = (slice(0, None, 2), slice(1, None, 2)), (slice(inner), slice(inner, None))
            gates, ups = ([x.part(rows) for x in fused] for rows in (interleaved if self.gpt_oss else halves))
        else:
            gates, ups = (self.stack(role, layer, inner, width) for role in ("gate", "up"))
        downs = self.stack("down", layer, width, inner)
        first, second = _form([gates[0], ups[0]], self.widest_expert), _form(downs[:1], self.widest_expert)
        each = (
            Expert(_matrix(first, gate, up, alternate=True), _matrix(second, down))
            for gate, up, down in zip(gates, ups, downs, strict=True)
        )
        return Experts(layer, tuple(each))
