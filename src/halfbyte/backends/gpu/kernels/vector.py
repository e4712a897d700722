"""Products for one token at a time. They are bound by memory, so their work is to keep loads in flight."""

import triton
import triton.language as tl

from halfbyte.backends.gpu.kernels.activations import BF16, F16, MXFP4, Q8, int8_row, write
from halfbyte.backends.gpu.kernels.slabs import biases, finish, slab_at, swiglu, tiled
from halfbyte.backends.gpu.kernels.vendor import bf16_halves, dot_fp4, dot_int8, halves, release, wait

# A chunk is TILE.depth lanes along each row. TILE.spread lanes take turns over one group of words,
# which is a block where there are scales. So a thread holds four rows and all its words of a group.


@triton.jit
def _lanes(CHUNK: tl.constexpr, SHAPE: tl.constexpr, TILE: tl.constexpr) -> tuple:
    """Each lane's group, its first word, and whether it is inside the row."""
    lanes = CHUNK * TILE.depth + tl.arange(0, TILE.depth)[:, None]
    groups = lanes // TILE.spread
    return groups, groups * SHAPE.group + lanes % TILE.spread, groups < SHAPE.words // SHAPE.group


@triton.jit
def _fetch(
    matrix: tl.tensor, rows: tl.tensor, CHUNK: tl.constexpr, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tuple:
    """A chunk's words, and then its scales."""
    groups, words, live = _lanes(CHUNK, SHAPE, TILE)
    live &= rows < SHAPE.padded_rows
    at = matrix.to(tl.pointer_type(tl.int32)) + tiled(rows, words, SHAPE.words)
    loaded = ()
    for i in tl.static_range(0, SHAPE.group, TILE.spread):
        loaded = loaded + (tl.load(at + i * 16, live, 0, eviction_policy=TILE.evict),)
    if SHAPE.form <= Q8:
        scales = (matrix + SHAPE.scales_at).to(
            tl.pointer_type(tl.uint8 if SHAPE.form == MXFP4 else tl.float16)
        )
        loaded = loaded + (
            tl.load(scales + tiled(rows, groups, SHAPE.blocks), live, 0, eviction_policy=TILE.evict),
        )
    return loaded


@triton.jit
def _multiply(
    loaded: tuple,
    inputs: tl.tensor,
    row: tl.tensor,
    CHUNK: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    CARD: tl.constexpr,
) -> tl.tensor:
    """A chunk's sums, [lanes, rows]."""
    groups, words, live = _lanes(CHUNK, SHAPE, TILE)
    COUNT: tl.constexpr = SHAPE.group // TILE.spread
    if SHAPE.form <= Q8:
        codes, scales = int8_row(inputs, row, SHAPE.blocks * 32)
        at = codes.to(tl.pointer_type(tl.int64 if SHAPE.form == MXFP4 else tl.int32)) + words
        dots = tl.zeros(loaded[0].shape, tl.int32)
        for i in tl.static_range(COUNT):
            x = tl.load(at + i * TILE.spread, live, 0)
            dots = (
                dot_fp4(loaded[i], x, dots, CARD)
                if SHAPE.form == MXFP4
                else dot_int8(loaded[i], x, dots, CARD)
            )
        scale = tl.load(scales + groups, live, 0.0)
        if SHAPE.form == MXFP4:
            scale = scale * 0.5 * (loaded[COUNT].to(tl.int32) << 23).to(tl.float32, bitcast=True)
        else:
            scale = scale * loaded[COUNT].to(tl.float32)
        sums = dots.to(tl.float32) * scale
    else:
        sums = tl.zeros(loaded[0].shape, tl.float32)
        values = inputs + row * SHAPE.blocks * 32
        for i in tl.static_range(COUNT):
            word = words + i * TILE.spread
            if SHAPE.form == BF16 or SHAPE.form == F16:
                low, high = bf16_halves(loaded[i]) if SHAPE.form == BF16 else halves(loaded[i], tl.float16)
                both = tl.load(values.to(tl.pointer_type(tl.int64)) + word, live, 0)
                sums += low.to(tl.float32) * both.to(tl.int32).to(tl.float32, bitcast=True)
                sums += high.to(tl.float32) * (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)
            else:
                sums += loaded[i].to(tl.float32, bitcast=True) * tl.load(values + word, live, 0.0)
    return sums


@triton.jit
def _product(
    matrix: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    row: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    CARD: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:
    """Some rows of `matrix @ inputs[row] + bias`, as [1, rows]. Loads run TILE.stages chunks ahead."""
    CHUNKS: tl.constexpr = (SHAPE.words // SHAPE.group * TILE.spread + TILE.depth - 1) // TILE.depth
    chunks = ()
    for i in tl.static_range(TILE.stages if TILE.stages < CHUNKS else CHUNKS):
        chunks = chunks + (_fetch(matrix, rows, i, SHAPE, TILE),)
    bias = biases(matrix, rows, SHAPE)
    if WAIT:
        wait(CARD)
        if not TILE.early:
            release(CARD)
    sums = tl.zeros((TILE.depth, TILE.rows), tl.float32)
    for i in tl.static_range(CHUNKS):
        sums += _multiply(chunks[i], inputs, row, i, SHAPE, TILE, CARD)
        if i + TILE.stages < CHUNKS:
            chunks = chunks + (_fetch(matrix, rows, i + TILE.stages, SHAPE, TILE),)
    return tl.sum(sums, 0, keep_dims=True) + bias


@triton.jit
def dense(
    matrix: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    CARD: tl.constexpr,
) -> None:
    """Grid: tokens, row tiles."""
    if TILE.early:
        release(CARD)
    token, rows = tl.program_id(0), tl.program_id(1) * TILE.rows + tl.arange(0, TILE.rows)[None, :]
    values = _product(matrix, rows, inputs, token, SHAPE, TILE, CARD, True)
    finish(out, token, rows, values, True, SCALE, ADD, SHAPE, CARD)


@triton.jit
def gate_up(
    table: tl.tensor,
    chosen: tl.tensor,
    inputs: tl.tensor,
    hidden: tl.tensor,
    MIX: tl.constexpr,
    TILE: tl.constexpr,
    CARD: tl.constexpr,
) -> None:
    """Grid: picks, row tiles."""
    pick, first = tl.program_id(0), tl.program_id(1) * TILE.rows
    wait(CARD)
    release(CARD)  # only now, since `down` reads the routing before it waits
    address = tl.load(table + tl.load(chosen + pick))
    if address != 0:
        rows = first + tl.arange(0, TILE.rows)[None, :]
        values = _product(slab_at(address), rows, inputs, pick // MIX.used, MIX.gate_up, TILE, CARD, False)
        row = tl.full((1, 1), 0, tl.int32) + pick
        write(hidden, row, first // 2, swiglu(values, MIX), True, MIX.down.blocks * 32, MIX.down.form, CARD)


@triton.jit
def down(
    table: tl.tensor,
    chosen: tl.tensor,
    hidden: tl.tensor,
    out: tl.tensor,
    MIX: tl.constexpr,
    TILE: tl.constexpr,
    CARD: tl.constexpr,
) -> None:
    """Grid: picks, row tiles. Must follow `gate_up`."""
    if TILE.early:
        release(CARD)
    pick, rows = tl.program_id(0), tl.program_id(1) * TILE.rows + tl.arange(0, TILE.rows)[None, :]
    address = tl.load(table + tl.load(chosen + pick))
    if address != 0:
        values = _product(slab_at(address + MIX.down_at), rows, hidden, pick, MIX.down, TILE, CARD, True)
        finish(out, pick, rows, values, True, 1.0, False, MIX.down, CARD)
    else:
        wait(CARD)
