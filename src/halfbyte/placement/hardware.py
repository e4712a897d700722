"""A machine as plain data, whether it was found or a user described it."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec

from halfbyte.options import Options
from halfbyte.placement.cards import Card, find_cards
from halfbyte.placement.host import default_threads, free_ram
from halfbyte.placement.opening import open_card
from halfbyte.sizes import format_size


@dataclass(frozen=True)
class Hardware:
    ram: int  # bytes free
    threads: int
    threads_reason: str = "one for each physical core"
    cards: tuple[Card, ...] = ()  # the one to use comes first
    gpu_extra: bool = True  # are PyTorch and Triton installed?


def find_hardware(options: Options) -> Hardware:
    """This machine. PyTorch is imported only if there is a card for it to open."""
    hardware = Hardware(free_ram(), *default_threads())
    if options.wants_cpu:
        return hardware
    if options.device == "gpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return replace(hardware, cards=(Card("Triton's interpreter", "", hardware.ram, hardware.ram, 0),))
    cards, gpu_extra = find_cards(), all(find_spec(package) for package in ("torch", "triton"))
    if cards and gpu_extra and not cards[0].problem:
        opened = open_card(cards)
        same = next(card for card in cards if (card.vendor, card.uuid) == (opened.vendor, opened.uuid))
        cards = (opened, *(card for card in cards if card is not same))
    return replace(hardware, cards=cards, gpu_extra=gpu_extra)


def assume_hardware(options: Options) -> Hardware:
    """This machine, but with the amounts of memory that the options give, whether it has them or not."""
    hardware, ram, vram = find_hardware(options), options.size("ram"), options.size("gpu_memory")
    if ram is not None:
        hardware = replace(hardware, ram=ram)
    if vram is None:
        return hardware
    card = hardware.cards[0] if hardware.cards and hardware.gpu_extra else None
    if not card or card.problem or card.total < vram:
        card = Card(f"a card with {format_size(vram)}", total=vram)
    return replace(hardware, cards=(replace(card, free=vram),) * (options.ranks or 1), gpu_extra=True)
