"""Steps to time on a GPU back end, with no engine around it."""

import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from halfbyte.backends.gpu.backend import GpuBackend
from halfbyte.backends.interface import Draw
from halfbyte.model.step import Capacity, Span, pages_for

CAPACITY = Capacity.sized(34816, 128, tokens=8192, sequences=32)


@dataclass(frozen=True)
class Case:
    sequences: int = 1
    tokens: int = 1  # new in each sequence
    depth: int = 0

    def __str__(self) -> str:
        return f"{self.sequences} x {self.tokens} tokens at depth {self.depth}"

    def spans(self, backend: GpuBackend, seed: int = 0) -> list[Span]:
        count, random = pages_for(self.depth + self.tokens), np.random.default_rng(seed)
        pages = np.arange(self.sequences * count, dtype=np.int32).reshape(self.sequences, count)
        tables = np.stack([pages % max(pool, 1) for pool in backend.capacity.pages], 1)
        tokens = random.integers(backend.config.vocab_size, size=(self.sequences, self.tokens)).tolist()
        return [Span(row, self.depth, 1, table) for row, table in zip(tokens, tables, strict=True)]

    def run(self, backend: GpuBackend, repeats: int) -> float:
        """Seconds for each step, sampling included, queued one ahead as the engine does."""
        steps = [self.spans(backend, seed) for seed in range(repeats)]
        draws = [Draw(row, 1.0, 0, 1.0, 0.0, 0.5) for row in range(self.sequences)]
        backend.card.synchronize()
        start, wait = time.perf_counter(), backend.sample([])
        for spans in steps:
            backend.forward(spans)
            wait()
            wait = backend.sample(draws)
        wait()
        return (time.perf_counter() - start) / repeats

    def time(self, backend: GpuBackend, seconds: float = 0.05) -> float:
        self.run(backend, 1)
        first = self.run(backend, 1)
        return min(first, self.run(backend, int(seconds / first))) if first < seconds else first

    def profile(self, backend: GpuBackend) -> list[tuple[str, int, float]]:
        """Each kernel's launches and microseconds in a step. Kernels overlap, so each is charged the
        time from the end of the last one to its own end."""
        self.run(backend, 2)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.run(backend, 4)
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        events.sort(key=lambda event: event.time_range.end)
        spent = defaultdict(list)
        for last, event in zip(events[len(events) // 2 - 1 :], events[len(events) // 2 :], strict=False):
            spent[f"{event.name[:20]} after {last.name[:20]}"] += [event.time_range.end - last.time_range.end]
        return [(name, len(times) // 2, sum(times) / 2) for name, times in spent.items()]


def fill_cache(backend: GpuBackend) -> None:
    """Random keys and values, in place of a long prompt."""
    for pool in backend.scratch.pools:
        pool.view(torch.float16).normal_()
