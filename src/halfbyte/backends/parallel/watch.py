"""Notices a rank that has died, stalled or been cut off, wherever the others are waiting for it.

Rank 0 calls the roll twice a second, on a link and threads of their own. A rank that has failed answers
with the reason. One that only lost a link goes on answering, so the blame falls where it belongs.
"""

import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from halfbyte.backends.parallel.link import HostLink, LinkError

INTERVAL = 0.5
SILENCE = 30.0  # seconds without an answer
LONGEST_STEP = 600.0  # for a rank that answers but is stuck, as on a card that has hung


class RollCall:
    """Rank 0's side. `on_failure` runs once, on the watch's thread, after `failure` is set."""

    def __init__(self, link: HostLink, on_failure: Callable[[], None]) -> None:
        self.failure: str | None = None
        self.busy_since = math.inf
        self._link, self._on_failure = link, on_failure
        self._stopped, self._failed = threading.Event(), threading.Event()
        link.patience = timedelta(seconds=SILENCE)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def explain(self, error: LinkError) -> str:
        """Why a link broke."""
        self._failed.wait(SILENCE + 2 * INTERVAL)
        return self.failure or f"the link between the ranks broke ({error})"

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self.failure:
            last = self._stopped.wait(INTERVAL)
            self.failure = next(filter(None, (self._ask(rank, last) for rank in self._link.others)), None)
            if last:
                return
            if time.monotonic() - self.busy_since > LONGEST_STEP:
                self.failure = f"the ranks did not finish a step in {LONGEST_STEP:g} s"
        self._failed.set()
        self._link.abort()
        self._on_failure()

    def _ask(self, rank: int, last: bool) -> str | None:
        asked = time.monotonic()
        try:
            self._link.post(last, [rank])
            reason = self._link.take(rank)
        except LinkError:
            silent = time.monotonic() - asked >= SILENCE
            return f"rank {rank} did not answer for {SILENCE:g} s" if silent else f"rank {rank} died"
        return reason and f"rank {rank} failed: {reason}"


class Answering:
    """Another rank's side. `on_loss` has to end the process, whose main thread may be stuck anywhere."""

    def __init__(self, link: HostLink, on_loss: Callable[[str], None], remote: bool) -> None:
        self.failure: str | None = None
        self._link, self._on_loss = link, on_loss
        if remote:  # on one machine a death closes the connection, and silence may only be Ctrl-Z
            link.patience = timedelta(seconds=SILENCE)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Until rank 0 has called the roll for the last time."""
        self._thread.join()

    def _run(self) -> None:
        try:
            last = False
            while not last:
                last = self._link.take(0)
                self._link.post(self.failure, [0])
        except LinkError:
            self._on_loss(self.failure or "rank 0 has stopped, or cannot be reached")
