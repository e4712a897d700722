"""The innermost product: a few tiles of weights by a few tokens, with every sum in a register.

It is written once, and compiled for each form of weights and each count of tokens. A token's sums
run in the same order whatever the count, so batching does not change its result.
"""

from collections.abc import Callable
from functools import cache

from halfbyte.backends.cpu.kernels.inputs import BLOCK_BYTES, FIRST_SUM, SCALE
from halfbyte.backends.cpu.simd.forms import (
    MXFP4,
    Q8,
    block_scales,
    dot4,
    dot_word,
    finish_sums,
    start_sums,
    weight_bytes,
)
from halfbyte.backends.cpu.simd.grid import across, down
from halfbyte.backends.cpu.simd.lanes import fma, zeros
from halfbyte.backends.cpu.simd.memory import get_long, load_words, prefetch, splat, splat_word, store
from halfbyte.backends.cpu.simd.processor import PROCESSOR
from halfbyte.formats.tensor import BLOCK, Form
from halfbyte.jit import inline
from halfbyte.model.layout import ROW_MULTIPLE, TILE

TILES, MOST_TOKENS = PROCESSOR.product_tile
EXPANDED_BYTES = TILE * BLOCK


@inline
def expand(codes: int, blocks: int, target: int) -> None:
    """Turn MXFP4 tiles into bytes once, for many passes to share."""
    for block in range(TILES * blocks):
        for word in range(4):
            at = target + block * EXPANDED_BYTES + 64 * word
            store(at, weight_bytes(MXFP4, codes + block * 16 * TILE, word, 0))
            store(at + 256, weight_bytes(MXFP4, codes + block * 16 * TILE, word, 1))


@cache
def tile_product(weights: Form, tokens: int, expanded: bool = False) -> Callable[..., None]:
    form, words, input_bytes = int(weights), weights.code_bytes // 4, BLOCK_BYTES[weights]
    code_bytes, scale_bytes = TILE * weights.code_bytes, TILE * weights.scale_bytes
    is_integer, word_inputs, lines = form <= Q8, input_bytes // words, words // 4

    def product(
        codes: int, scales: int, copy: int, blocks: int, inputs: int, out: int, lead: int, pace: int
    ) -> None:
        """`inputs` lists each token's address. `copy` is what `expand` made, if the weights are `expanded`.

        Each tile is a stream of prefetches, `lead` bytes in front and `pace` bytes for each line read.
        """
        tile_bytes = blocks * code_bytes
        w, s = down(codes, tile_bytes, TILES), down(scales, blocks * scale_bytes, TILES)
        x = get_long(across(inputs, 8, tokens))
        totals = zeros(w, x)
        for block in range(blocks):
            w_block, x_block = w + block * code_bytes, x + block * input_bytes
            if lead == tile_bytes:  # on to the next call's tiles
                lead = TILES * tile_bytes
            if is_integer:
                prefetch(s + (lead >> 4))  # scales take a sixteenth of the room that codes do
                sums = start_sums(form, w, x_block + FIRST_SUM)
                for word in range(4):
                    prefetch(w + across(lead, pace, lines))
                    lead += lines * pace
                    if expanded:
                        at = down(copy + block * EXPANDED_BYTES + 64 * word, blocks * EXPANDED_BYTES, TILES)
                        low, high = load_words(at), load_words(at + 256)
                    else:
                        low, high = weight_bytes(form, w_block, word, 0), weight_bytes(form, w_block, word, 1)
                    sums = dot4(form, sums, low, splat_word(x_block + 4 * word))
                    sums = dot4(form, sums, high, splat_word(x_block + (16 + 4 * word)))
                scale = block_scales(form, s + block * scale_bytes, splat(x_block + SCALE))
                totals = fma(finish_sums(form, sums), scale, totals)
            else:
                for word in range(words):
                    prefetch(w + lead)
                    lead += pace
                    weight = load_words(w_block + 64 * word)
                    totals = dot_word(form, totals, weight, x_block + word * word_inputs)
        store(down(out, 4 * TILE, TILES) + across(0, 4 * ROW_MULTIPLE, tokens), totals)

    return product
