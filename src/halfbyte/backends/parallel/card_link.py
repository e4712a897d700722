"""Links between the ranks' cards."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from halfbyte.backends.parallel.link import LOOPBACK, HostLink, Link, Wait
from halfbyte.backends.parallel.meeting import Meeting
from halfbyte.errors import DeviceError


def use_card(uuid: str, rank: int) -> None:
    """Make a card PyTorch's current one. Cards without a UUID go to a machine's ranks in order."""
    if not torch.cuda.is_available():
        return  # the back end says so, unless Triton's interpreter stands in
    if not uuid:
        return torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
    for index in range(torch.cuda.device_count()):
        if uuid.endswith(str(torch.cuda.get_device_properties(index).uuid)):
            return torch.cuda.set_device(index)
    raise DeviceError(f"PyTorch does not see the card {uuid}")


def card_link(meeting: Meeting) -> Link:
    """NCCL, or RCCL under the same name. Its calls only queue their work, so a graph can hold them."""
    if not dist.is_nccl_available():
        raise DeviceError("this PyTorch has no NCCL or RCCL, which several cards need; install a Linux build")
    if meeting.address == LOOPBACK:
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    # Or a thread of PyTorch's polls the store, and hangs on one that has gone.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options(is_high_priority_stream=True)  # or a prompt's kernels would hold its sums up
    link = Link(nccl(meeting.part("cards"), meeting.rank, meeting.size, options))

    # Each route is set up on its first use, which needs the store and cannot be captured.
    probe = torch.zeros(1, device="cuda")
    link.reduction(probe)()()
    for sender in range(1, link.size):
        for receiver in sorted({0, sender - 1}):
            if link.rank == sender:
                link.send(probe, receiver)
            elif link.rank == receiver:
                link.receive(probe, sender)
    torch.cuda.synchronize()
    return link


class StagedLink(Link):
    """Through RAM, for ranks that share a card."""

    def __init__(self, host: HostLink) -> None:
        super().__init__(host.group)
        self._host = host

    def reduction(self, values: torch.Tensor) -> Callable[[], Wait]:
        def start() -> Wait:
            staged = values.to("cpu", copy=True)
            wait = self._host.reduction(staged)()
            return lambda: (wait(), values.copy_(staged))

        return start

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        return self._host.gather(values.cpu().contiguous()).to(values.device)

    def send(self, values: torch.Tensor, rank: int) -> None:
        self._host.send(values.cpu(), rank)

    def receive(self, values: torch.Tensor, rank: int) -> None:
        staged = torch.empty_like(values, device="cpu")
        self._host.receive(staged, rank)
        values.copy_(staged)

    def abort(self) -> None:
        self._host.abort()
