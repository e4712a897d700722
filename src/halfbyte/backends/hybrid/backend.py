"""The back end for a card that is too small: attention on the card, experts in RAM, and a cache between."""

import contextlib
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch

from halfbyte.backends.gpu.backend import GpuBackend
from halfbyte.backends.gpu.ops import GpuOps, Size
from halfbyte.backends.gpu.tiles import FEW_TOKENS
from halfbyte.backends.hybrid.cache import Cache
from halfbyte.backends.hybrid.costs import Rates
from halfbyte.backends.hybrid.footprint import CPU_TOKENS, Split
from halfbyte.backends.hybrid.mailbox import Mailbox
from halfbyte.backends.hybrid.measuring import measure_rates
from halfbyte.backends.hybrid.ops import HybridOps
from halfbyte.backends.hybrid.serving import Server
from halfbyte.backends.hybrid.store import Store
from halfbyte.backends.hybrid.streaming import Stream
from halfbyte.backends.interface import Draw, Sampled
from halfbyte.errors import DeviceError
from halfbyte.model.step import Capacity, Span
from halfbyte.model.weights import Weights
from halfbyte.progress import Progress, silent


class HybridBackend(GpuBackend):
    ops: HybridOps

    def __init__(
        self, weights: Weights, capacity: Capacity, threads: int, split: Split, progress: Progress = silent
    ) -> None:
        config, self._split = weights.config, split
        addresses = np.zeros((config.layers, config.experts), np.int64)
        self.store = Store(weights, split.layers, split.ram_slots, addresses)
        self.mailbox = Mailbox(weights, self.store, min(capacity.tokens, CPU_TOKENS), threads, progress)
        self._server, self._tokens = Server(self.mailbox.flags), 0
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
        return HybridOps(
            self.card, self.resident, self.scratch, self.store, self.mailbox, self._server, self.cache
        )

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
        self.rates, self.ops.stream = rates, Stream(self.cache, self.store, rates)
        if self._pinned and self.store.whole:
            shares = [rates.link_share(misses) for misses in range(self.config.experts_used + 1)]
            self.card.send(np.array(shares, np.int32), self.ops.link_shares)

    def forward(self, spans: Sequence[Span]) -> None:
        self._tokens = sum(len(span.tokens) for span in spans)
        # A short step may queue behind the last one, unless that can change which experts RAM holds.
        behind = self._tokens <= FEW_TOKENS and self.store.whole
        self._server.finish(self._server.started - behind)
        super().forward(spans)

    def run(self, size: Size) -> None:
        earlier = self._server.started
        try:
            if size.tokens <= FEW_TOKENS:
                self.cache.improve()
                tokens, cached = self._tokens, self.cache.table != 0
                self._server.start(
                    lambda: self.mailbox.serve(tokens, cached),
                    then=lambda counts: self.cache.observe(counts, tokens, cached),
                )
            elif self.ops.stream:
                self.ops.stream.begin(size.tokens)
            super().run(size)
        except BaseException:  # such as Ctrl-C: bring both sides back in step
            self._server.abandon(earlier, self.card.synchronize)
            self.ops.turn.zero_()
            self.cache.clear()
            raise

    def sample(self, draws: Sequence[Draw]) -> Callable[[], list[Sampled]]:
        drawn, step = super().sample(draws), self._server.started

        def checked() -> list[Sampled]:
            self._server.finish(step)
            sampled = drawn()
            self._server.check()
            return sampled

        return checked

    def logits(self) -> np.ndarray:
        self._server.finish()
        logits = super().logits()
        self._server.check()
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

    def close(self) -> None:
        if "mailbox" in vars(self):
            self._server.close()
            self.mailbox.workers.close()
            vars(self).pop("cache", None)
            super().close()
            del self.mailbox, self.store
