"""The thread that does the CPU's share, and the watch that is kept on both sides.

With a thread of its own the CPU answers the card whatever the launching thread is waiting for, and
that one can queue the next step meanwhile.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from halfbyte.backends.hybrid.mailbox import ANSWERED, FAILED, POSTED
from halfbyte.errors import DeviceError

PATIENCE = 60  # seconds for one layer: then the CPU gives the card up


class Server:
    def __init__(self, flags: np.ndarray) -> None:
        self._flags, self._failure = flags, ""
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[tuple[int, Future[Any], Callable[[Any], None]]] = deque()
        self.started = 0  # tasks so far, and so the number of the latest

    def start(self, task: Callable[[], Any], then: Callable[[Any], None] = lambda result: None) -> None:
        """`then` gets the task's result, on the thread that calls `finish`."""
        self.started += 1
        self._pending.append((self.started, self._thread.submit(task), then))

    def finish(self, last: int | None = None) -> None:
        """Wait for the tasks up to some number, or for all, as long as they make progress."""
        while self._pending and (last is None or self._pending[0][0] <= last):
            self._watch(self._pending[0][1])
            _, future, then = self._pending.popleft()
            if error := future.exception():
                self._fail(f"the CPU's share of a step failed ({error})")
            self.check()
            then(future.result())
        self.check()

    def check(self) -> None:
        """A failed step leaves wrong keys and values in the cache, so the failure is for good."""
        if self._flags[FAILED]:
            cause = self._failure or "the GPU gave up waiting for the CPU, which was stalled or suspended"
            raise DeviceError(f"{cause}; load the model again")

    def abandon(self, keep: int, drain_card: Callable[[], None]) -> None:
        """Drop the tasks after number `keep`, whose step was cut short, and start the flags afresh."""
        self.finish(keep)
        self._flags[FAILED] = 1
        wait([future for _, future, _ in self._pending])
        self._pending.clear()
        drain_card()
        self._flags[:] = 0

    def close(self) -> None:
        self._flags[FAILED] = 1
        self._thread.shutdown()

    def _watch(self, future: Future[Any]) -> None:
        # Seconds are counted one by one, so that time spent suspended does not count.
        flags, still, answered = self._flags, 0, -1
        while not wait([future], timeout=1).done:
            still, answered = still + 1 if flags[ANSWERED] == answered else 1, flags[ANSWERED]
            if still >= PATIENCE:
                self._fail(
                    f"the {'GPU' if flags[POSTED] == answered else 'CPU'} did not answer for {PATIENCE} s"
                )
            self.check()

    def _fail(self, cause: str) -> None:
        self._failure, self._flags[FAILED] = self._failure or cause, 1
