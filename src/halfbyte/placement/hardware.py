"""A machine as plain data, whether it was found or a user described it."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

from halfbyte.placement.cards import Card, find_cards
from halfbyte.placement.host import default_threads, free_ram


@dataclass(frozen=True)
class Hardware:
    ram: int  # bytes free
    threads: int
    threads_reason: str = "one for each physical core"
    cards: tuple[Card, ...] = ()
    gpu_extra: bool = True  # are PyTorch and Triton installed?


def find_hardware(cards: bool = True) -> Hardware:
    """This machine. Asking the drivers about `cards` takes a moment."""
    gpu_extra = all(find_spec(package) for package in ("torch", "triton"))
    return Hardware(free_ram(), *default_threads(), find_cards() if cards else (), gpu_extra)


def interpreted() -> bool:
    """Does Triton run its kernels on the CPU? That stands in for a card in tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"
