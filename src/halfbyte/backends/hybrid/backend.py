"""The back end for a card that is too small: attention on the card, experts in RAM, and a cache between."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch

from halfbyte.backends.gpu.backend import GpuBackend
from halfbyte.backends.gpu.ops import GpuOps, Size
from halfbyte.backends.gpu.tiles import FEW_TOKENS
from halfbyte.backends.hybrid.cache import Cache
from halfbyte.backends.hybrid.costs import Rates
from halfbyte.backends.hybrid.footprint import CPU_TOKENS, Split
from halfbyte.backends.hybrid.mailbox import ANSWERED, FAILED, POSTED, Mailbox
from halfbyte.backends.hybrid.measuring import measure_rates
from halfbyte.backends.hybrid.ops import HybridOps
from halfbyte.backends.hybrid.store import Store
from halfbyte.backends.hybrid.streaming import Stream
from halfbyte.backends.interface import Draw, Sampled
from halfbyte.errors import DeviceError
from halfbyte.model.step import Capacity, Span
from halfbyte.model.weights import Weights
from halfbyte.progress import Progress, silent

PATIENCE = 60  # seconds for one layer: then the CPU gives the card up


class HybridBackend(GpuBackend):
    ops: HybridOps

    def __init__(
        self, weights: Weights, capacity: Capacity, threads: int, split: Split, progress: Progress = silent
    ) -> None:
        config, self._split = weights.config, split
        self.store = Store(
            weights, split.layers, split.ram_slots, np.zeros((config.layers, config.experts), np.int64)
        )
        self.mailbox = Mailbox(weights, self.store, min(capacity.tokens, CPU_TOKENS), threads, progress)
        # The CPU's side has a thread of its own, so that it answers whatever the launching thread waits for.
        self._server = ThreadPoolExecutor(1)
        self._serving: Future[None] | None = None
        self._tokens, self._failure = 0, ""
        super().__init__(weights, capacity, threads, progress, absent=split.layers)
        try:
            self.store.load(threads, progress)
            self._pinned = self._pin_experts()
            self.use(measure_rates(self.store, self.mailbox, self.cache.link, self.cache.make_way(0)[0]))
            self.cache.fill()
        except BaseException:
            self.close()
            raise

    def make_ops(self) -> GpuOps:
        self.cache = Cache(
            self.card, self.config, self.capacity.tokens, self.scratch, self.store, self._split
        )
        return HybridOps(self.card, self.resident, self.scratch, self.store, self.mailbox, self.cache)

    def _pin_experts(self) -> bool:
        try:
            self.ops.host_slabs = self.card.pin(self.store.memory)
        except DeviceError as error:
            with contextlib.suppress(RuntimeError):  # PyTorch's next launch takes the error for its own
                torch.zeros(1, device=self.card.device)
            warnings.warn(
                f"{error}, so experts go through its small buffer and prompts are slower", stacklevel=1
            )
            return False
        self.card.send(self.store.addresses - self.store.memory.ctypes.data, self.ops.offsets)
        return True

    def use(self, rates: Rates) -> None:
        """Share the work out by these rates from now on."""
        self.rates = rates
        if self._pinned and self.store.whole:
            shares = [
                misses - rates.cpu_share(np.ones(misses)) for misses in range(self.config.experts_used + 1)
            ]
            self.card.send(np.array(shares, np.int32), self.ops.link_shares)

    def forward(self, spans: Sequence[Span]) -> None:
        self._finish()
        self._tokens = sum(len(span.tokens) for span in spans)
        super().forward(spans)

    def run(self, size: Size) -> None:
        try:
            if size.tokens <= FEW_TOKENS:
                self.cache.improve()
                self._serving = self._server.submit(self.mailbox.serve, self._tokens, self.cache.table != 0)
            else:
                self.ops.stream = Stream(self.cache, self.store, self.rates, size.tokens)
            super().run(size)
        except BaseException:
            self._abandon()
            raise
        finally:
            self.ops.stream = None

    def sample(self, draws: Sequence[Draw]) -> Callable[[], list[Sampled]]:
        drawn, serving = super().sample(draws), self._serving

        def checked() -> list[Sampled]:
            if self._serving is serving:
                self._finish()
            sampled = drawn()
            self._check()
            return sampled

        return checked

    def logits(self) -> np.ndarray:
        self._finish()
        logits = super().logits()
        self._check()
        return logits

    def statistics(self) -> dict[str, float]:
        """Picks are counted in short steps only, since a prompt uses nearly every expert."""
        cache = self.cache
        counts = {
            "expert_cache_picks": cache.picks,
            "expert_cache_hits": cache.hits,
            "expert_cache_copies": cache.policy.copies,
        }
        return {**(counts if cache.slots else {}), **self.store.statistics()}

    def _finish(self) -> None:
        """Wait for the CPU's side of the latest step, as long as it makes progress."""
        if serving := self._serving:
            flags, still, answered = self.mailbox.flags, 0, -1
            # Seconds are counted one by one, so that time spent suspended does not count.
            while not wait([serving], timeout=1).done:
                still, answered = still + 1 if flags[ANSWERED] == answered else 1, flags[ANSWERED]
                if still >= PATIENCE and not flags[FAILED]:
                    side = "GPU" if flags[POSTED] == answered else "CPU"
                    self._failure, flags[FAILED] = f"the {side} did not answer for {PATIENCE} s", 1
                self._check()
            self._serving = None
            if error := serving.exception():
                self._failure = f"the CPU's share of a step failed ({error})"
            self.cache.observe(self.mailbox.counts, self._tokens)
        self._check()

    def _check(self) -> None:
        """A failed step leaves wrong keys and values in the cache, so the failure is for good."""
        if self.mailbox.flags[FAILED]:
            cause = self._failure or "the GPU gave up waiting for the CPU, which was stalled or suspended"
            raise DeviceError(f"{cause}; load the model again")

    def _abandon(self) -> None:
        """Bring both sides back in step after one that was cut short, as by Ctrl-C."""
        flags, failed = self.mailbox.flags, self.mailbox.flags[FAILED]
        flags[FAILED] = 1
        if self._serving:
            wait([self._serving])
        self.card.synchronize()
        self.ops.turn.zero_()
        self.cache.clear()
        self._serving, flags[:] = None, 0
        flags[FAILED] = failed

    def close(self) -> None:
        if "mailbox" in vars(self):
            self.mailbox.flags[FAILED] = 1
            self._server.shutdown()
            self.mailbox.workers.close()
            vars(self).pop("cache", None)
            super().close()
            del self.mailbox, self.store
