"""What ranks say to one another, on torch.distributed's process groups."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from halfbyte import system

FOREVER = timedelta(days=3650)  # an idle rank waits for as long as it takes; `watch` notices a lost one

# A ring (reduce-scatter, then all-gather) moves the fewest bytes but takes 2 (ranks - 1) hops. While a
# rank has no more than this to send, it is quicker to send its whole part straight to every other.
DIRECT_BYTES = 1 << 20

Wait = Callable[[], object]
_TENSOR, _MESSAGE, _NEVER = range(3)  # tags


class LinkError(Exception):
    """Another rank has gone. The watch knows which, and why."""


class Link:
    """Collectives on a process group. Every rank has to make the same calls in the same order."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.others = [other for other in range(self.size) if other != self.rank]

    def reduction(self, values: torch.Tensor) -> Callable[[], Wait]:
        """Get ready to sum the ranks' values in place, once they have been computed.

        The function returned starts the sum, and the one that it returns waits for it. Every rank gets
        the same bits, which is what keeps their routing the same.
        """
        return lambda: self._begin(self.group.allreduce, [values])

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's values, stacked."""
        parts = values.new_empty(self.size * values.numel())
        self._begin(self.group._allgather_base, parts, values.reshape(-1))()
        return parts.view(self.size, *values.shape)

    def send(self, values: torch.Tensor, rank: int) -> None:
        self._begin(self.group.send, [values], rank, _TENSOR)()

    def receive(self, values: torch.Tensor, rank: int) -> None:
        self._begin(self.group.recv, [values], rank, _TENSOR)()

    def abort(self) -> None:
        """Make every call end, on whichever thread it is waiting."""
        self.group.abort()

    def _begin(self, call: Callable[..., Any], *arguments: object) -> Wait:
        with _translated():
            work = call(*arguments)

        def wait() -> None:
            with _translated():
                self._wait(work)

        return wait

    def _wait(self, work: Any) -> None:
        work.wait()


class HostLink(Link):
    """Gloo, between the ranks' RAM."""

    def __init__(self, store: dist.Store, rank: int, size: int, address: str, timeout: float) -> None:
        """Listens on `address` alone. `timeout` is for connecting."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._threads, options._timeout = 1, timedelta(seconds=timeout)
        interface = None if address == "127.0.0.1" else os.environ.get("GLOO_SOCKET_IFNAME")
        # Gloo's thread spins if it interrupts a thread that is sending, which costs a whole time slice.
        with system.patient_threads(), _translated():
            options._devices = [
                gloo.create_device(**{"interface": interface} if interface else {"hostname": address})
            ]
            super().__init__(gloo(store, rank, size, options))
        self.group._set_default_timeout(FOREVER)
        self.patience = FOREVER

    def reduction(self, values: torch.Tensor) -> Callable[[], Wait]:
        if values.nbytes * len(self.others) > DIRECT_BYTES:
            return super().reduction(values)
        exchange, array = self._exchange(values), values.numpy()

        def start() -> Wait:
            finish = exchange()
            return lambda: np.add.reduce(finish(), out=array)

        return start

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._exchange(values)()())

    def post(self, message: object, ranks: list[int]) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message, pickle.HIGHEST_PROTOCOL)), dtype=torch.uint8)
        parts = torch.tensor([len(data)]), data
        for wait in [
            self._begin(self.group.send, [part], rank, _MESSAGE) for rank in ranks for part in parts
        ]:
            wait()

    def take(self, rank: int) -> Any:
        """The next message from a rank."""
        length = torch.zeros(1, dtype=torch.int64)
        self._begin(self.group.recv, [length], rank, _MESSAGE)()
        data = torch.empty(int(length), dtype=torch.uint8)
        self._begin(self.group.recv, [data], rank, _MESSAGE)()
        return pickle.loads(data.numpy().data)

    def abort(self) -> None:
        # Gloo has no abort, but any wait that times out closes all of the group's connections.
        for rank in self.others:
            with suppress(RuntimeError):
                self.group.recv([torch.zeros(1)], rank, _NEVER).wait(timedelta(milliseconds=1))

    def _exchange(self, values: torch.Tensor) -> Callable[[], Callable[[], np.ndarray]]:
        """An all-gather in one hop. Gloo sends nothing until it is asked, so ask before computing."""
        array = values.numpy()
        parts = np.empty((self.size, *array.shape), array.dtype)
        waits = [self._begin(self.group.recv, [torch.from_numpy(parts[r])], r, _TENSOR) for r in self.others]

        def start() -> Callable[[], np.ndarray]:
            waits.extend(self._begin(self.group.send, [values], rank, _TENSOR) for rank in self.others)
            parts[self.rank] = array
            return finish

        def finish() -> np.ndarray:
            for wait in waits:
                wait()
            return parts

        return start

    def _wait(self, work: Any) -> None:
        work.wait(self.patience)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LinkError(str(error)) from error
