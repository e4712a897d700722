"""halfbyte beside llama.cpp on the CPU, one axis at a time. Linux only.

python -m benchmarks.cpu MODELS --peer LLAMA/bin [--peer-avx2 LLAMA_AVX2/bin] [--only GROUP ...]

docs/performance.md lists the files that MODELS holds. Each group's results replace those in --out,
and `python -m benchmarks.cpu_report` turns them into the tables and the plot.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

import halfbyte
from benchmarks.bandwidth import read_bandwidth
from benchmarks.servers import HALFBYTE, Server, complete, serving

FULL, SMALL = "20b.gguf", "20b-4.gguf"
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}
PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
NUMBERS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": 200}
SAMPLERS = {
    "greedy": {"temperature": 0.0},
    "plain": {},
    "top-p 0.9": {"top_p": 0.9},
    "top-k 40, top-p, min-p": {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8},
    "penalties": {"repeat_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "5 logprobs": {"n_probs": 5},
    "a schema": {"json_schema": NUMBERS, "ignore_eos": False},
}


class Cell(NamedTuple):
    name: str
    ours: float
    peer: float | None
    unit: str = "tokens/s"


@dataclass
class Matrix:
    models: Path
    peer: Path
    peer_avx2: Path | None
    threads: int
    rng: np.random.Generator = field(default_factory=np.random.default_rng)

    def headline(self) -> Iterator[Cell]:
        yield from self._bench("20b", FULL, "-p 512 -n 64", repeats=3)
        yield Cell("read bandwidth", read_bandwidth(self.threads) / 1e9, None, "GB/s")

    def prompts(self) -> Iterator[Cell]:
        yield from self._bench("4 layers", SMALL, "-p 1,16,128,512 -n 64", repeats=3)
        yield from self._bench("4 layers", SMALL, "-p 4096 -n 0")

    def depth(self) -> Iterator[Cell]:
        yield from self._bench("4 layers", SMALL, "-p 512 -n 32 -d 8192")
        yield from self._bench("4 layers", SMALL, "-p 512 -n 32 -d 32768", attention="on")

    def weights(self) -> Iterator[Cell]:
        for kind in ("Q4_K_M", "F16", "BF16"):
            yield from self._bench(f"4 layers, {kind}", f"20b-4-{kind}.gguf", "-p 512 -n 32")
        for kind in ("BF16", "Q8_0"):
            yield from self._bench(f"Granite, {kind}", f"granite-{kind}.gguf", "-p 512 -n 64")

    def avx2(self) -> Iterator[Cell]:
        if self.peer_avx2:
            yield from self._bench("20b, AVX2", FULL, "-p 512 -n 32", peer=self.peer_avx2, environment=AVX2)

    def neighbour(self) -> Iterator[Cell]:
        spin = "import os\nos.sched_setaffinity(0, {min(os.sched_getaffinity(0))})\nwhile True: pass"
        with subprocess.Popen([sys.executable, "-c", spin]) as busy:
            try:
                yield from self._bench("4 layers, one core busy", SMALL, "-p 512 -n 64", repeats=3)
            finally:
                busy.kill()

    def streams(self) -> Iterator[Cell]:
        def measure(server: Server) -> list[float]:
            return [self._decode(server, count, 48) for count in (1, 4, 16)]

        for count, ours, peer in zip((1, 4, 16), *self._on_both(FULL, measure), strict=True):
            yield Cell(f"20b, HTTP, {count} at once", ours, peer)

    def sampling(self) -> Iterator[Cell]:
        def measure(server: Server) -> list[float]:
            return [
                statistics.median(self._decode(server, 1, 64, s) for _ in range(3)) for s in SAMPLERS.values()
            ]

        results = dict(zip(SAMPLERS, zip(*self._on_both(SMALL, measure), strict=True), strict=True))
        for name, (ours, peer) in results.items():
            yield Cell(f"4 layers, HTTP, {name}", ours, peer)
        with halfbyte.load(self.models / SMALL, device="cpu", threads=self.threads, speculate=False) as model:
            times = [time.perf_counter() for _ in model.generate([1], 193, ignore_eos=True)]
        yield Cell("4 layers, Python, plain", 192 / (times[-1] - times[0]), results["plain"][1])

    def start(self) -> Iterator[Cell]:
        """From launching a server to the first token for a 16-token prompt."""

        def measure(server: Server) -> tuple[float, float]:
            first, _, _ = complete(server.url, prompt=self._prompt(16), n_predict=1)
            complete(server.url, prompt=self._prompt(64), n_predict=8)
            return first - server.started, server.peak_bytes() / 1e9

        for cached in (False, True):
            ours, peer = np.median([self._on_both(FULL, measure, cached) for _ in range(3)], 0).tolist()
            yield Cell(f"20b, first token, file {'cached' if cached else 'on disk'}", ours[0], peer[0], "s")
        yield Cell("20b, the server's peak memory", ours[1], peer[1], "GB")

    def command_line(self) -> Iterator[Cell]:
        def seconds(*words: object, **environment: str) -> float:
            start = time.perf_counter()
            subprocess.run(
                [*HALFBYTE, *map(str, words)],
                check=True,
                input=b"",
                capture_output=True,
                env=os.environ | environment,
            )
            return time.perf_counter() - start

        run = (
            "run",
            self.models / SMALL,
            "Hello",
            "--device",
            "cpu",
            "-t",
            self.threads,
            *("--seed", 0, "--speculate", "off"),
            "-n",
        )
        with tempfile.TemporaryDirectory() as empty:
            compiling = seconds(*run, 1, NUMBA_CACHE_DIR=empty)
        short, long = (min(seconds(*run, tokens) for _ in range(2)) for tokens in (1, 401))
        yield Cell("4 layers, `run`", 400 / (long - short), None)
        yield Cell("4 layers, `run` to its first token and exit", short, None, "s")
        yield Cell("compiling the kernels, once", compiling - short, None, "s")
        yield Cell("`halfbyte --help`", statistics.median(seconds("--help") for _ in range(5)), None, "s")

    def _bench(
        self,
        label: str,
        file: str,
        tests: str,
        repeats: int = 2,
        peer: Path | None = None,
        environment: dict[str, str] | None = None,
        attention: str = "off,on",
    ) -> Iterator[Cell]:
        def speeds(*command: object) -> dict[str, float]:
            """The best for each test, where several settings were tried."""
            flags = (
                "-m",
                self.models / file,
                *tests.split(),
                "-r",
                repeats,
                "-t",
                self.threads,
                "-o",
                "json",
            )
            words, best = [str(word) for word in (*command, *flags)], {}
            for row in json.loads(subprocess.check_output(words, env=os.environ | (environment or {}))):
                name = f"pp{row['n_prompt']}" if row["n_prompt"] else "decode"
                name += f" at depth {row['n_depth']}" * bool(row["n_depth"])
                best[name] = max(best.get(name, 0), statistics.median(row["samples_ts"]))
            return best

        theirs = speeds((peer or self.peer) / "llama-bench", "-fa", attention)
        for name, ours in speeds(*HALFBYTE, "bench", "--device", "cpu").items():
            yield Cell(f"{label}, {name}", ours, theirs[name])

    def _on_both(self, file: str, measure, cached: bool = True) -> list:
        results = []
        for command in (
            [*HALFBYTE, "serve", "--device", "cpu", "--speculate", "off"],
            [self.peer / "llama-server"],
        ):
            _set_cached(self.models / file, cached)
            time.sleep(5)  # in a virtual machine, memory just freed is quicker to get back
            with self._serving(command, file) as server:
                results.append(measure(server))
        return results

    def _serving(self, command: list, file: str) -> AbstractContextManager[Server]:
        return serving(command, self.models / file, "-t", self.threads, "-np", 16, "-c", 16384)

    def _prompt(self, length: int) -> list[int]:
        return self.rng.integers(1000, 40000, length).tolist()

    def _decode(self, server: Server, streams: int, tokens: int, settings: dict | None = None) -> float:
        body = PLAIN | {"n_predict": tokens, "ignore_eos": True} | (settings or {})
        with ThreadPoolExecutor(streams) as pool:
            prompts = [self._prompt(1) for _ in range(streams)]
            firsts, lasts, counts = zip(
                *pool.map(lambda p: complete(server.url, prompt=p, **body), prompts), strict=True
            )
        return (sum(counts) - streams) / (max(lasts) - min(firsts))


def _set_cached(path: Path, cached: bool) -> None:
    with path.open("rb", buffering=0) as file:
        if not cached:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while cached and file.read(1 << 22):
            pass


def main() -> None:
    groups = [name for name, value in vars(Matrix).items() if callable(value) and not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--peer-avx2", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--out", type=Path, default=Path("cpu.json"))
    args = parser.parse_args()
    matrix = Matrix(args.models, args.peer, args.peer_avx2, args.threads)
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    for group in args.only:
        results[group] = []
        for cell in getattr(matrix, group)():
            print(cell, flush=True)
            results[group].append(cell._asdict())
        args.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
