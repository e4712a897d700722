"""Finds graphics cards without importing PyTorch, and says what is wrong with one that cannot be used."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from halfbyte.placement.host import ROOT, read
from halfbyte.sizes import GIB, MIB

_VENDORS: dict[str, Literal["NVIDIA", "AMD"]] = {"0x10de": "NVIDIA", "0x1002": "AMD"}


@dataclass(frozen=True)
class Card:
    name: str
    vendor: Literal["NVIDIA", "AMD", ""] = ""
    total: int = 0
    free: int = 0  # before this process takes any
    driver_bytes: int = 400 * MIB  # what the driver takes for any process that uses the card
    problem: str | None = None  # why it cannot be used, and the cure
    uuid: str = ""


def find_cards(root: Path = ROOT, environment: Mapping[str, str] = os.environ) -> tuple[Card, ...]:
    """The cards that the user has not hidden, the usable and the large ones first."""
    slots: dict[str, list[Path]] = {"NVIDIA": [], "AMD": []}
    for slot in sorted((root / "sys/bus/pci/devices").glob("*")):
        if read(slot / "class").startswith(("0x03", "0x12")) and read(slot / "vendor") in _VENDORS:
            slots[_VENDORS[read(slot / "vendor")]].append(slot)
    amd = [card for slot in slots["AMD"] if (card := _amd(slot, root))]
    hip = next(
        (f"{x}_VISIBLE_DEVICES" for x in ("HIP", "ROCR") if f"{x}_VISIBLE_DEVICES" in environment), None
    )
    cards = [
        *_visible(_nvidia(len(slots["NVIDIA"]), root), environment.get("CUDA_VISIBLE_DEVICES")),
        *_visible(amd, environment.get(hip or "CUDA_VISIBLE_DEVICES")),
    ]
    return tuple(sorted(cards, key=lambda card: card.problem is not None))


def _visible(cards: list[Card], chosen: str | None) -> list[Card]:
    if chosen is None:
        return sorted(cards, key=lambda card: -card.total)
    names = [name.strip() for name in chosen.split(",") if name.strip()]
    return [c for n in names for i, c in enumerate(cards) if n == str(i) or c.uuid.startswith(n)]


def _nvidia(on_the_bus: int, root: Path) -> list[Card]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            problem = "its driver was updated while running; restart the machine"
        elif error.value == nvml.NVML_ERROR_NO_PERMISSION:
            problem = "this user may not open /dev/nvidia*; join the group that owns those files"
        elif (root / "proc/driver/nvidia").exists():
            problem = f"its driver is out of reach ({error}); start a container with --gpus all"
        else:
            problem = f"NVIDIA's driver is not loaded ({error}); install it, and check with nvidia-smi"
        return [Card("NVIDIA card", "NVIDIA", problem=problem)] * on_the_bus
    try:
        return [_ask_nvml(index) for index in range(nvml.nvmlDeviceGetCount())]
    finally:
        nvml.nvmlShutdown()


def _ask_nvml(index: int) -> Card:
    import pynvml as nvml

    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        card = Card(
            nvml.nvmlDeviceGetName(handle),
            "NVIDIA",
            memory.total,
            memory.free,
            uuid=nvml.nvmlDeviceGetUUID(handle),
        )
        if nvml.nvmlDeviceGetCudaComputeCapability(handle) < (7, 5):
            return replace(card, problem="it is older than Turing (GTX 16, RTX 20), the oldest supported")
    except nvml.NVMLError as error:
        return Card("NVIDIA card", "NVIDIA", problem=f"it does not answer ({error}); check with nvidia-smi")
    return card


def _amd(slot: Path, root: Path) -> Card | None:
    total, used = (int(read(slot / f"mem_info_vram_{name}") or 0) for name in ("total", "used"))
    card = Card(read(slot / "product_name") or "AMD card", "AMD", total, total - used)
    if not total:
        return replace(
            card, problem="the amdgpu driver is not loaded for it; install it, and check with rocminfo"
        )
    if total <= 2 * GIB:  # graphics built into the processor, which would only share its memory
        return None
    if not (root / "dev/kfd").exists():
        return replace(
            card, problem="/dev/kfd is missing; start a container with --device /dev/kfd --device /dev/dri"
        )
    if not os.access(root / "dev/kfd", os.R_OK | os.W_OK):
        return replace(card, problem="this user may not open /dev/kfd; join the groups render and video")
    return card
