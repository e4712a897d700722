"""The whole CPU back end against the float64 model."""

from dataclasses import replace

import numpy as np
import pytest

from halfbyte.backends.cpu.backend import CpuBackend
from halfbyte.engine.engine import Engine
from halfbyte.engine.job import Job, Sampling
from halfbyte.formats.tensor import Form
from halfbyte.model.step import Capacity
from tests import reference
from tests.reference import GPT_OSS, GRANITE

TOKENS = np.random.default_rng(0).integers(0, GPT_OSS.vocab_size, 700)


@pytest.fixture
def start():
    engines = []

    def start(weights, threads=1, tokens=256, speculate=False, ctx_size=2048, **types):
        capacity = Capacity.sized(ctx_size, weights.config.window, tokens, 4)
        engines.append(Engine(CpuBackend(weights, Capacity(**vars(capacity) | types), threads), speculate))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("config", [GPT_OSS, GRANITE], ids=lambda config: config.family)
@pytest.mark.parametrize(
    ("dense", "experts", "bound"),
    [(Form.F32, Form.F16, 2e-6), (Form.BF16, Form.BF16, 2e-4), (Form.Q8, Form.MXFP4, 2e-3)],
)
def test_logits_match_the_reference(start, config, dense, experts, bound):
    weights = reference.random_weights(config, dense, experts)
    divergence = reference.divergence(reference.logits(weights, TOKENS), start(weights, 2).logits(TOKENS))
    assert np.median(divergence) < bound
    assert np.quantile(divergence, 0.9) < 10 * bound


@pytest.mark.parametrize(
    ("keys", "values", "bound"), [("bf16", "bf16", 1e-4), ("q8_0", "q8_0", 5e-4), ("q8_0", "f16", 5e-4)]
)
def test_cache_types_lose_little(start, keys, values, bound):
    weights = reference.random_weights(GPT_OSS, Form.F32, Form.F16)
    actual = start(weights, key_type=keys, value_type=values).logits(TOKENS[:300])
    assert np.median(reference.divergence(reference.logits(weights, TOKENS[:300]), actual)) < bound


def generate(engine, prompt):
    job = Job(prompt, Sampling(seed=3, logprobs=2), max_tokens=40)
    return [update.sampled for update in engine.stream(job) if update.sampled]


def test_a_seed_repeats_bit_for_bit_whatever_the_threads_chunks_batch_and_cache(start):
    weights = reference.random_weights()
    expected = generate(start(weights), TOKENS)
    engine = start(weights, threads=3, tokens=100, speculate=True)
    neighbour = engine.stream(Job(TOKENS[::-1][:90], max_tokens=200))
    next(neighbour)
    assert generate(engine, TOKENS) == expected
    assert generate(engine, TOKENS) == expected


def test_decoding_after_a_prefill_matches_the_reference(start):
    weights = reference.random_weights(GPT_OSS, Form.F32, Form.F16)
    sampled = generate(start(weights), TOKENS)
    tokens = [one.token for one in sampled]
    expected = np.log(reference.softmax(reference.logits(weights, [*TOKENS, *tokens[:-1]])[-40:]))
    errors = np.abs(expected[range(40), tokens] - [one.logprob for one in sampled])
    assert np.median(errors) < 2e-3


def test_the_whole_context(start):
    config = replace(GPT_OSS, width=64, heads=2, kv_heads=1, sliding=(False, True), score_scale=0.5)
    weights, length = reference.random_weights(config, Form.F32, Form.F16), config.context_length
    tokens = np.random.default_rng(0).integers(0, config.vocab_size, length - 1)
    *_, end = start(weights, 2, 2048, ctx_size=length).stream(Job(tokens, Sampling(logprobs=20)))
    expected = np.log(reference.softmax(reference.logits(weights, tokens, last=config.window)[-1]))
    assert end.finish == "length"
    assert dict(end.sampled.top) == pytest.approx(
        {token: expected[token] for token, _ in end.sampled.top}, abs=5e-3
    )
