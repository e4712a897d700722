"""The model in float64 NumPy, as plainly as it can be written, and random models to run it on."""

from dataclasses import replace

import numpy as np

from halfbyte.formats.tensor import BLOCK, Form, InMemory, Rows
from halfbyte.model.config import HEAD_DIM, Config, Rope
from halfbyte.model.layout import TILE
from halfbyte.model.weights import Attention, Expert, Experts, Layer, Matrix, Normed, Weights

GPT_OSS = Config(
    *("gpt-oss", 160, 16, 2, 8, 4, 96, 1003, 131072, (True, False), 128, Rope(150000.0, 32.0), 1e-5, 0.125),
    swiglu_alpha=1.702,
    swiglu_limit=7.0,
    up_offset=1.0,
)
GRANITE = replace(
    GPT_OSS,
    **{"family": "granite-moe", "heads": 6, "kv_heads": 3, "experts": 11, "experts_used": 8, "window": 0},
    **{"sliding": (False, False), "rope": Rope(1.5e6), "score_scale": 1 / 64, "swiglu_limit": np.inf},
    **{
        "swiglu_alpha": 1.0,
        "up_offset": 0.0,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 1 / 6,
    },
)


def random_rows(rng, form, rows, columns, spread=1.0, exponents=None):
    """Values of about this spread, exact in their form. `exponents` bounds MXFP4's scale bytes instead."""
    blocks = (rows, columns // BLOCK)
    if form == Form.MXFP4:
        middle = 127 + round(np.log2(spread / 3))
        low, high = exponents or (middle - 1, middle + 1)
        scales = rng.integers(low, high + 1, (*blocks, 1), np.uint8)
        return Rows(form, rng.integers(0, 256, (*blocks, 16), np.uint8), scales)
    if form == Form.Q8:
        scales = (rng.uniform(0.5, 1.5, (*blocks, 1)) * spread / 74).astype(np.float16)
        return Rows(form, rng.integers(0, 256, (*blocks, 32), np.uint8), scales.view(np.uint8))
    values = rng.normal(0, spread, (rows, columns)).astype(np.float16 if form == Form.F16 else np.float32)
    return Rows.of((values.view(np.uint32) >> 16).astype(np.uint16) if form == Form.BF16 else values, form)


def random_matrix(rng, form, sizes, columns, gain=1.0, alternate=False, exponents=None):
    parts = tuple(InMemory(random_rows(rng, form, n, columns, gain / columns**0.5, exponents)) for n in sizes)
    return Matrix(form, parts, tuple(rng.normal(0, 0.1, n).astype(np.float32) for n in sizes), alternate)


def random_weights(config=GPT_OSS, dense=Form.Q8, experts=Form.MXFP4, seed=0):
    rng, width, inner = np.random.default_rng(seed), config.width, config.expert_width

    def norm():
        return rng.normal(1, 0.1, width).astype(np.float32)

    def expert():
        gate_up = random_matrix(rng, experts, [inner, inner], width, 2, alternate=True)
        return Expert(gate_up, random_matrix(rng, experts, [width], inner, 0.25))

    def layer(index):
        sizes = [HEAD_DIM * n for n in (config.heads, config.kv_heads, config.kv_heads)]
        sinks = rng.normal(2, 1.5, config.heads) if config.window else np.full(config.heads, -np.inf)
        qkv, out = random_matrix(rng, dense, sizes, width), random_matrix(rng, dense, [width], sizes[0])
        router = Normed(norm(), random_matrix(rng, Form.F32, [config.experts], width))
        each = tuple(expert() for _ in range(config.experts))
        return Layer(
            Attention(index, norm(), qkv, sinks.astype(np.float32), out), router, Experts(index, each)
        )

    def table(gain):
        return replace(random_matrix(rng, dense, [config.vocab_size], width, gain), biases=())

    embedding = table(width**0.5 / config.embedding_scale)
    head = embedding if config.family == "granite-moe" else table(3)
    return Weights(config, embedding, tuple(map(layer, range(config.layers))), Normed(norm(), head))


def values_of(matrix):
    """The weights and the bias as float64, with the rows in the order that they are packed in."""

    def join(parts):
        if not matrix.alternate:
            return np.concatenate(parts).astype(np.float64)
        tiles = np.stack([part.reshape(-1, TILE, *part.shape[1:]) for part in parts], 1)
        return tiles.reshape(-1, *parts[0].shape[1:]).astype(np.float64)

    weights = join([part.read(0, part.rows).floats() for part in matrix.parts])
    return weights, join(matrix.biases) if matrix.biases else np.zeros(len(weights))


def round_to_int8(x):
    """Activations as the kernels round them for MXFP4 and Q8 weights."""
    blocks = x.reshape(*x.shape[:-1], -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-15) / 127
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


def linear(x, matrix):
    weights, bias = values_of(matrix)
    return x @ weights.T + bias


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def rotate(heads, positions, rope):
    """[tokens, heads, 64]."""
    angles = (positions[:, None, None].astype(np.float32) * rope.frequencies()).astype(np.float64)
    cos, sin, (a, b) = np.cos(angles) * rope.scale, np.sin(angles) * rope.scale, np.split(heads, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attend(q, k, v, sinks, window, scale):
    """The queries are the last of the keys' positions. A window of 0 sees everything."""
    k, v = (np.repeat(t, q.shape[1] // t.shape[1], 1).transpose(1, 0, 2) for t in (k, v))
    gap = np.arange(k.shape[1] - len(q), k.shape[1])[:, None] - np.arange(k.shape[1])
    scores = q.transpose(1, 0, 2) @ k.transpose(0, 2, 1) * scale
    scores = np.where((gap >= 0) & (gap < (window or np.inf)), scores, -np.inf)
    scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))], -1)
    return (softmax(scores)[..., :-1] @ v).transpose(1, 0, 2).reshape(len(q), -1)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def swiglu(rows, config):
    gate, up = np.moveaxis(rows.reshape(len(rows), -1, 2, TILE), 2, 0).reshape(2, len(rows), -1)
    gate, up = np.minimum(gate, config.swiglu_limit), up.clip(-config.swiglu_limit, config.swiglu_limit)
    return gate * (0.5 + 0.5 * np.tanh(config.swiglu_alpha * gate / 2)) * (up + config.up_offset)


def mix_experts(x, chosen, shares, experts, config, rounding=lambda x: x):
    result = np.zeros_like(x)
    for index in np.unique(chosen):
        (tokens, picks), expert = np.nonzero(chosen == index), experts.each[index]
        hidden = swiglu(linear(rounding(x[tokens]), expert.gate_up), config)
        result[tokens] += shares[tokens, picks, None] * linear(rounding(hidden), expert.down)
    return result


def logits(weights, tokens, last=0):
    """With `last`, only so many tokens get past the first layer's keys. Later layers must then slide."""
    config, positions = weights.config, np.arange(len(tokens))
    x = values_of(weights.embedding)[0][tokens] * config.embedding_scale
    for layer, sliding in zip(weights.layers, config.sliding, strict=True):
        attention = layer.attention
        qkv = linear(rms_norm(x, attention.norm, config.norm_eps), attention.qkv).reshape(
            len(x), -1, HEAD_DIM
        )
        q, k, v = np.split(qkv, [config.heads, config.heads + config.kv_heads], 1)
        q, k = rotate(q, positions, config.rope), rotate(k, positions, config.rope)
        q, x, positions = q[-last:], x[-last:], positions[-last:]
        heads = attend(q, k, v, attention.sinks, config.window * sliding, config.score_scale)
        x = x + config.residual_scale * linear(heads, attention.out)
        normed = rms_norm(x, layer.router.norm, config.norm_eps)
        scores = linear(normed, layer.router.matrix)
        chosen = np.argsort(-scores)[:, : config.experts_used]
        shares = softmax(np.take_along_axis(scores, chosen, 1))
        x = x + config.residual_scale * mix_experts(normed, chosen, shares, layer.experts, config)
    return linear(rms_norm(x, weights.head.norm, config.norm_eps), weights.head.matrix) * config.logit_scale


def divergence(expected, actual):
    """KL(expected || actual) for each row of logits."""

    def one(p, q):
        p, q = (row.astype(np.float64) - row.max() for row in (p, q))
        p, q = p - np.log(np.exp(p).sum()), q - np.log(np.exp(q).sum())
        return np.exp(p) @ (p - q)

    return np.array([one(p, q) for p, q in zip(expected, actual, strict=True)])
