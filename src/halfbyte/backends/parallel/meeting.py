"""How ranks find one another: rank 0 starts them on this machine, or torchrun has started them all."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from halfbyte import system
from halfbyte.backends.parallel.link import LOOPBACK, HostLink
from halfbyte.errors import DeviceError

START_SECONDS = 120.0  # for a process to start and import PyTorch
_POLL = 0.02


@dataclass
class Meeting:
    store: dist.Store
    rank: int
    size: int
    address: str = LOOPBACK  # this rank's own
    folder: str | None = None  # holds the store of ranks that rank 0 started
    processes: dict[int, subprocess.Popen[bytes]] = field(default_factory=dict)
    cores: set[int] = field(default_factory=set)  # rank 0's own, if the ranks keep apart

    def part(self, name: str) -> dist.Store:
        return dist.PrefixStore(name, self.store)

    def link(self, name: str) -> HostLink:
        return HostLink(self.part(name), self.rank, self.size, self.address, START_SECONDS)

    def arrive(self) -> None:
        """Rank 0 waits here for all the others, so that it can name one that does not come."""
        self.store.set(f"arrived {self.rank}", "")
        for rank in range(self.size if self.rank == 0 else 0):
            _await(self.store, f"arrived {rank}", rank, self.processes.get(rank))

    def tidy(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def kill(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()


def start_here(size: int, cores: Sequence[set[int]] = ()) -> Meeting:
    """Start the other ranks. They meet through a private folder, and listen on loopback only."""
    folder = tempfile.mkdtemp(prefix="halfbyte-ranks-")
    meeting, cores = meet_here(folder, 0, size), cores or [set()] * size
    meeting.cores = cores[0]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    for rank in range(1, size):
        command = [sys.executable, "-Pm", "halfbyte.backends.parallel", folder, str(rank), str(size)]
        with system.on_cores(cores[rank]):  # and whatever a library prints must not end up in an answer
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=2)
        meeting.processes[rank] = process
    return meeting


def meet_here(folder: str, rank: int, size: int) -> Meeting:
    return Meeting(dist.FileStore(os.path.join(folder, "store"), -1), rank, size, folder=folder)


class Torchrun:
    """The ranks that torchrun started. They outlive a model, since rank 0 may load one several times."""

    def __init__(self) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with _reaching_torchrun():
            store = dist.TCPStore(host, port, timeout=timedelta(seconds=START_SECONDS))
        self._store = dist.PrefixStore(f"halfbyte {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        one_machine = int(os.environ["LOCAL_WORLD_SIZE"]) == self.size
        self._address = LOOPBACK if one_machine else _address_towards(host, port)

    def introduce(self, description: object) -> None:
        with _reaching_torchrun():
            self._store.set(f"description {self.rank}", pickle.dumps(description))  # type: ignore[arg-type]

    def descriptions(self) -> list[Any]:
        with _reaching_torchrun():
            for rank in range(self.size):
                _await(self._store, f"description {rank}", rank)
            return [pickle.loads(self._store.get(f"description {rank}")) for rank in range(self.size)]

    def call(self, verdict: str = "meet") -> Meeting:
        """Rank 0 calls the next meeting."""
        with _reaching_torchrun():
            number = self._store.add("meetings", 1)
            self._store.set(f"meeting {number}", verdict)
        return self._meeting(number)

    def dismiss(self) -> None:
        self.call("leave")

    def meetings(self) -> Iterator[Meeting]:
        """For the other ranks: each meeting as it is called."""
        for number in range(1, sys.maxsize):
            with _reaching_torchrun():
                while not self._store.check([f"meeting {number}"]):
                    time.sleep(5 * _POLL)
                if self._store.get(f"meeting {number}") == b"leave":
                    return
            yield self._meeting(number)

    def _meeting(self, number: int) -> Meeting:
        return Meeting(dist.PrefixStore(str(number), self._store), self.rank, self.size, self._address)


def _await(store: dist.Store, key: str, rank: int, process: subprocess.Popen[bytes] | None = None) -> None:
    for _ in range(round(START_SECONDS / _POLL)):
        if store.check([key]):
            return
        if process and process.poll() is not None:
            raise DeviceError(f"rank {rank} died while starting, with status {process.returncode}")
        time.sleep(_POLL)
    raise DeviceError(f"rank {rank} did not join within {START_SECONDS:g} s")


def _address_towards(host: str, port: int) -> str:
    """This machine's address on the way to another. Its host name often stands for loopback."""
    family, *_, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # sends nothing
        return probe.getsockname()[0]


@contextmanager
def _reaching_torchrun() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise DeviceError(f"cannot reach torchrun on {os.environ['MASTER_ADDR']}") from error
