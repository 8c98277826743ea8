"""How a loss's work is cut up: into blocks of rows that are stored at once, and split-K parts."""

import functools
from typing import NamedTuple

import torch

from fused_backend.build import constant
from fused_backend.ops._grid import ceil_div, even_piece_size, round_up
from fused_backend.ops.contrastive.kernels import Variant
from fused_backend.ops.plan import by_size

BOX = constant("common/tile.cuh", "kBox")  # how much of the inner dimension a step takes
_STREAM_HEIGHT = constant("contrastive/stream_tiles.cuh", "kHeight")
# So many blocks add up the gradient of b in 16 bits, before it joins a float32 sum.
# Each rounds the sum once more, and this many roundings stay within three times eager's error.
BLOCKS_IN_16_BITS = 8
_PART_BYTES = 2**26  # of what the tiles of one launch leave to be merged
_WORTH_ROUNDING = 0.7  # the share of their waves that the tiles of rounded_product.cu must fill


class _Cut(NamedTuple):
    """A cut of a product's inner dimension."""

    steps: int  # that the busiest multiprocessor then takes
    parts: int


@functools.lru_cache(maxsize=1024)
def _best_cut(tiles: int, steps: int, overhead: int, waves: int, slots: int) -> _Cut:
    """Cuts the `steps` of each tile into parts, so that whole waves, about `waves` at most, fill
    the GPU.

    `slots` is the number of multiprocessors, here and below. `overhead` is what starting and
    ending a part costs, in steps.
    """
    return min(
        _Cut(ceil_div(tiles * parts, slots) * (ceil_div(steps, parts) + overhead), parts)
        for parts in range(1, min(steps, ceil_div(waves * slots, tiles)) + 1)
    )


def product_cut(variant: Variant, rows: int, width: int, inner: int, slots: int) -> _Cut:
    """That of product.cu, for a result of `rows` by `width`."""
    tile = variant.product_tile
    down = round_up(ceil_div(rows, tile.block_height), max(tile.cluster, 1))
    return _best_cut(down * ceil_div(width, tile.width), ceil_div(inner, BOX), 6, 6, slots)


def rounds(variant: Variant, m: int, n: int, d: int, slots: int) -> bool:
    """Whether all of dz is one block, and rounded_product.cu keeps the GPU busy with it."""
    if variant.split or not variant.hopper or d == 0 or d % 8:
        return False
    height, width = variant.product_tile.block_height, variant.product_tile.width
    tiles = (round_up(ceil_div(rows, height), 2) * ceil_div(d, width) for rows in (m, n))
    paid = sum(
        round_up(own, slots) * height * width * k for own, k in zip(tiles, (n, m), strict=True)
    )
    return by_size(
        "rounds", 2 * m * n * d >= _WORTH_ROUNDING * paid and gradient_rows(variant, m, n, d) == m
    )


def stream_parts(variant: Variant, rows: int, others: int, slots: int) -> int:
    overhead = 2 if variant.split else 4
    tiles, steps = ceil_div(rows, _STREAM_HEIGHT), ceil_div(others, variant.stream_length)
    return _best_cut(tiles, steps, overhead, 4, slots).parts


def statistics_rows(variant: Variant, m: int, n: int) -> int:
    """How many rows one launch of the statistics takes."""
    return _even_blocks(m, _PART_BYTES // (8 * ceil_div(n, variant.tile.width)))


def gradient_rows(
    variant: Variant,
    m: int,
    n: int,
    d: int,
    trains_b: bool = True,
    stores_exponentials: bool = False,
) -> int:
    """How many rows of dz are stored at once: 128 MiB, or beyond that a multiple of b at most.

    Each block reads and writes the sums for b. With fewer than 2048 rows that costs more than its
    product hides. With stored exponentials a frozen b is only read, and half as many rows will do.
    Their blocks grow until a trained b needs no float32 sum, if that takes less memory.
    """
    most = 4 * d if variant.split else 8 * d
    least = 1024 if stores_exponentials and not trains_b else 2048
    rows = block_rows(m, n * variant.dtype.itemsize, most, least)
    enough = round_up(ceil_div(m, BLOCKS_IN_16_BITS), 256)
    may_grow = stores_exponentials and trains_b and variant.adds_in_16_bits
    return _even_blocks(m, enough) if may_grow and rows < enough <= rows + 2 * d else rows


def block_rows(m: int, row_bytes: int, most: int, least: int) -> int:
    """Those of 384 MiB or of a quarter of the matrix, within the two bounds, but never fewer than
    those of 128 MiB. A larger share of it would save too little of Inductor's memory.
    """
    wanted = min(3 * 2**27 // row_bytes, round_up(ceil_div(m, 4), 256))
    return _even_blocks(m, max(min(most, max(least, wanted)), 2**27 // row_bytes))


def sums_in_float32(m: int, height: int, dtype: torch.dtype) -> bool:
    """Whether b's gradient needs a wider sum. A few blocks may add to a 16-bit one itself."""
    return dtype.itemsize == 2 and m > height * BLOCKS_IN_16_BITS


def exponential_rows(variant: Variant, m: int, n: int, d: int, trains_b: bool, slots: int) -> int:
    """`gradient_rows`, or for a frozen b up to a quarter fewer if those fill whole waves better."""
    most = gradient_rows(variant, m, n, d, trains_b, True)
    if trains_b or most == m or not variant.has_own_products:
        return most

    def steps(rows: int) -> int:
        heights = (min(rows, m - first) for first in range(0, m, rows))
        return sum(product_cut(variant, height, max(d, 1), n, slots).steps for height in heights)

    return min(range(most, 3 * most // 4 - 1, -256), key=steps)


def _even_blocks(m: int, most: int) -> int:
    """Whole tiles of a cluster, in blocks as equal as that allows."""
    return even_piece_size(m, most, 256)
