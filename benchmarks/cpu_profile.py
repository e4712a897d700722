"""Where a CPU step's time goes, kernel by kernel.

python -m benchmarks.cpu_profile MODEL --steps 1 512 1@8192 16x1     # [SEQUENCESx]TOKENS[@DEPTH]
"""

import argparse
import re
import time
from collections import Counter

import numpy as np

from halfbyte import runtime
from halfbyte.backends.cpu.backend import CpuBackend
from halfbyte.model.step import PAGE, Capacity, Span, pages_for
from halfbyte.options import Options


def spans_of(step: str, vocab_size: int, rng: np.random.Generator) -> list[Span]:
    """The cache holds whatever earlier steps left there, which takes as long to read as real keys."""
    match = re.fullmatch(r"(?:(\d+)x)?(\d+)(?:@(\d+))?", step)
    sequences, tokens, depth = int(match[1] or 1), int(match[2]), int(match[3] or 0)
    pages = np.arange(pages_for(depth + tokens), dtype=np.int32)
    return [
        Span(
            rng.integers(vocab_size, size=tokens).tolist(),
            *(depth, 1, np.stack([pages + i * len(pages), (pages + i * len(pages)) % 64])),
        )
        for i in range(sequences)
    ]


def profile(backend: CpuBackend, step: str, seconds: float) -> None:
    rng, table = np.random.default_rng(0), backend.ops.table
    spent, whole, end = Counter[str](), [], time.perf_counter() + seconds
    while not whole or time.perf_counter() < end:
        spans = spans_of(step, backend.config.vocab_size, rng)
        start = time.perf_counter()
        backend.forward(spans)
        whole.append(time.perf_counter() - start)
        start = time.perf_counter()
        backend.ops.begin(spans_of(step, backend.config.vocab_size, rng))
        spent["python"] += time.perf_counter() - start
        for index, name in enumerate(table.names):
            start = time.perf_counter()
            backend.workers.run(table.rows[index : index + 1])
            # Products share a kernel; the next row tells them apart.
            after = table.names[index + 1] if index + 1 < len(table) else "sampling"
            spent[f"{name}>{after}" if name == "product" else name] += time.perf_counter() - start
    median, tokens = np.median(whole), sum(len(span.tokens) for span in spans)
    print(f"{step}: {median * 1e3:.2f} ms, {tokens / median:.1f} tokens/s")
    print("   ", ", ".join(f"{name} {total / len(whole) * 1e3:.2f}" for name, total in spent.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", nargs="+", default=["1", "512"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--quantize")
    parser.add_argument("--seconds", type=float, default=1.5)
    args = parser.parse_args()
    start = time.perf_counter()
    _, weights = runtime.open_model(args.model, Options(quantize=args.quantize))
    steps = [spans_of(step, 1, np.random.default_rng()) for step in args.steps]
    deepest = max(sum(span.start + len(span.tokens) + PAGE for span in spans) for spans in steps)
    backend = CpuBackend(weights, Capacity.sized(deepest, weights.config.window, 2048, 16), args.threads)
    print(f"loaded in {time.perf_counter() - start:.1f} s")
    for pool in backend.ops.pools.values():
        pool.memory[:] = 0x30  # untouched pages would all be the one page of zeros
    for step in args.steps:
        profile(backend, step, args.seconds)
    backend.close()


if __name__ == "__main__":
    main()
