"""The GPU back end's figures that `halfbyte bench` does not give.

    python -m benchmarks.gpu MODEL [--profile]

It times start-up, several streams at once and each kind of sampling, all through the engine.
With --profile it shows where the time of some typical steps goes.
"""

import argparse
import time
from dataclasses import replace

import numpy as np

from halfbyte import runtime
from halfbyte.engine.engine import Engine
from halfbyte.engine.job import Job, Sampling
from halfbyte.options import Options

PLAIN = Sampling(seed=0)
SAMPLERS = {
    "greedy": replace(PLAIN, temperature=0),
    "top-p": replace(PLAIN, top_p=0.95),
    "top-k, top-p and min-p": replace(PLAIN, top_k=40, top_p=0.95, min_p=0.05),
    "penalties": replace(PLAIN, repeat_penalty=1.1, presence_penalty=0.5),
    "logprobs": replace(PLAIN, logprobs=5),
}


class Mask:
    """A grammar that bans one token in 32 and costs no time of its own."""

    def __init__(self, vocab_size: int) -> None:
        self._mask = np.full(-(-vocab_size // 32), -2, np.int32)

    def mask(self) -> np.ndarray:
        return self._mask

    def advance(self, token: int) -> None:
        pass

    def forced(self) -> list[int]:
        return []


def decode_speed(engine: Engine, streams: int = 1, sampling: Sampling = PLAIN, masked: bool = False) -> float:
    """Tokens a second in all, between each stream's 16th token and its 144th."""
    vocab_size, random = engine.backend.config.vocab_size, np.random.default_rng()
    for seed in range(streams):
        prompt, constraint = (
            random.integers(vocab_size, size=8).tolist(),
            Mask(vocab_size) if masked else None,
        )
        engine.submit(Job(prompt, replace(sampling, seed=seed), max_tokens=160, constraint=constraint))
    times = []
    while engine.busy:
        times += [time.perf_counter() for update in engine.step() if update.sampled]
    return 128 * streams / (times[144 * streams] - times[16 * streams])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()

    start = time.perf_counter()
    running = runtime.start(arguments.model, Options(device="gpu", ctx_size=0, parallel=32, speculate=False))
    engine = running.engine
    list(engine.stream(Job([0], max_tokens=1)))
    print(*running.plan.summary(), f"first token after {time.perf_counter() - start:.1f} s", sep="\n")
    for streams in (1, 2, 4, 8, 16, 32):
        print(f"{streams} streams: {decode_speed(engine, streams):,.0f} tokens/s")
    print(f"with a grammar's mask: {decode_speed(engine, masked=True):,.0f} tokens/s")
    for name, sampling in SAMPLERS.items():
        print(f"{name}: {decode_speed(engine, sampling=sampling):,.0f} tokens/s")

    if arguments.profile:
        from benchmarks.gpu_steps import Case

        for case in (Case(depth=64), Case(32, depth=64), Case(tokens=engine.backend.capacity.tokens)):
            print(case)
            for name, launches, microseconds in case.profile(engine.backend):
                print(f"  {name:48} {launches:4} launches {microseconds:10.1f} us")
    running.close()


if __name__ == "__main__":
    main()
