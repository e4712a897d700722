"""How each kernel's work is cut into programs. `benchmarks/gpu_tiles.py` times the alternatives."""

from dataclasses import dataclass, replace
from functools import cache

from halfbyte.formats.tensor import BLOCK, Form

VECTOR_TOKENS = 4
"""Up to here the vector kernels multiply, and beyond it the tensor cores."""

FEW_TOKENS = 64
"""Up to here launching costs as much as running, so steps are captured."""

SPLIT_TOKENS = 1024
"""Tokens times splits that attention has room for."""

SAMPLING_CHUNK = 2048


@dataclass(frozen=True)
class Target:
    """What the kernels know of a card at compile time."""

    arch: int  # an NVIDIA card's compute capability, such as 90; otherwise 0
    matrix_units: bool  # Triton can multiply 16-bit floats on them


@dataclass(frozen=True)
class Tile:
    rows: int = 1
    tokens: int = 1
    depth: int = 1  # taken in one turn along the axis that is summed
    warps: int = 4
    stages: int = 1  # turns whose loads are in flight
    # For the vector kernels:
    spread: int = 1  # threads that share a block of a row
    early: bool = False  # let the next kernel start before this one has its input
    evict: str = ""
    fence: bool = True


def _vector(rows: int, warps: int, stages: int, spread: int, early: bool = False) -> Tile:
    return Tile(rows, 1, 128 * warps // rows, warps, stages, spread, early, "evict_first")


# Names that end in a number are for about that many tokens, in all or for each expert.
TUNED = {
    "qkv": _vector(16, 4, 4, 2),
    "out": _vector(16, 8, 4, 2),
    "head": _vector(16, 4, 3, 2),
    "gate_up": _vector(64, 8, 4, 1),
    "down": _vector(16, 4, 4, 2),
    "dense16": Tile(64, 16, 256, 4, 5),
    "dense64": Tile(64, 32, 128, 4, 4),
    "dense512": Tile(128, 128, 64, 8, 5),
    "grouped16": Tile(128, 16, 128, 8, 5),
    "grouped64": Tile(128, 64, 64, 8, 5),
    "grouped512": Tile(128, 128, 64, 4, 5),
    "embed": Tile(warps=8),
    "normalize": Tile(warps=8),
    "route_one": Tile(depth=64),
    "route_many": Tile(tokens=16, depth=64, warps=2, stages=3),
    "sort": Tile(depth=1024),
    "remember": Tile(rows=8),
    "attend_one": Tile(rows=16, depth=64, stages=3),
    "attend_many": Tile(rows=128, depth=64, warps=8, stages=5),
    "merge": Tile(depth=64),
    "sample": Tile(depth=SAMPLING_CHUNK, warps=8),
}


def choose_tiles(target: Target, shared_bytes: int) -> dict[str, Tile]:
    """The tuned tiles, cut down where a card has less room or multiplies without matrix units."""
    tiles = dict(TUNED)
    if shared_bytes < 96 << 10:
        tiles["attend_many"] = Tile(rows=64, depth=32, stages=2)
        tiles["route_many"] = Tile(tokens=16, depth=32, stages=2)
    if not target.arch:  # Triton's pipelines for AMD are made for two stages
        tiles |= {
            name: replace(tile, stages=2)
            for name, tile in tiles.items()
            if tile.stages > 2 and not tile.evict
        }
    if not target.matrix_units:
        for name in tiles:
            if name.startswith(("dense", "grouped")):
                tiles[name] = Tile(64, min(tiles[name].tokens, 64), 32, 4, 2)
    return tiles


def interpreter_tiles() -> dict[str, Tile]:
    """The interpreter pays for each operation and not for its size, so it wants few, large programs."""
    tiles = dict(TUNED)
    for name, tile in TUNED.items():
        if name in ("qkv", "out", "gate_up", "down", "head"):
            tiles[name] = replace(tile, rows=16384 if name == "head" else 512, depth=16, stages=1, spread=4)
        elif name.startswith(("dense", "grouped")):
            tiles[name] = replace(tile, rows=512, depth=256)
        elif name in ("embed", "normalize", "route_many"):
            tiles[name] = replace(tile, tokens=32, depth=128)
    tiles["remember"] = tiles["merge"] = Tile(rows=128, depth=2)
    tiles["route_one"], tiles["sample"] = Tile(depth=128), Tile(depth=32768)
    tiles["attend_many"] = Tile(rows=512, depth=64)
    return tiles


@cache
def fit(tile: Tile, form: Form, shared_bytes: int) -> Tile:
    """Shorten a matrix kernel's pipeline and turns until its loads fit in shared memory."""
    weights = tile.rows * (form.code_bytes + 4 * form.scale_bytes) / BLOCK
    while tile.stages * tile.depth * (weights + 2 * tile.tokens) > shared_bytes:
        if tile.stages > 3 or tile.depth == BLOCK:
            tile = replace(tile, stages=tile.stages - 1)
        else:
            tile = replace(tile, depth=tile.depth // 2)
    return tile
