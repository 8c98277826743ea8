"""How a loss's work is divided: into blocks of rows that are stored at once, and split-K parts.

A "step" is one iteration of a kernel's main loop, and `slots` is the number of multiprocessors.
"""

import functools
from typing import NamedTuple

import torch

from fused_backend.build import constant
from fused_backend.ops._grid import ceil_div, even_piece_size, round_up
from fused_backend.ops.contrastive.kernels import Variant
from fused_backend.ops.plan import by_size

BOX = constant("common/tile.cuh", "kBox")  # the inner-dimension elements in a GEMM step
_STREAM_HEIGHT = constant("contrastive/stream_tiles.cuh", "kHeight")
# The gradient of b is accumulated in 16 bits over at most this many blocks, and then added to a
# float32 sum. Each block rounds it once more, and this many roundings stay within three times
# eager's error.
BLOCKS_IN_16_BITS = 8
_PART_BYTES = 2**26  # the limit on the partial row sums that one launch writes for merging
# rounded_product.cu is used if useful work fills at least this fraction of its waves of tiles.
_WORTH_ROUNDING = 0.7


class _Cut(NamedTuple):
    """A split-K plan: how many parts the inner dimension is cut into, and what that costs."""

    steps: int  # the steps that the busiest multiprocessor runs, including overhead
    parts: int


@functools.lru_cache(maxsize=1024)
def _best_cut(tiles: int, steps: int, overhead: int, waves: int, slots: int) -> _Cut:
    """Finds the split-K plan that finishes soonest, for `tiles` tiles of `steps` steps each.

    It considers plans of up to about `waves` waves. `overhead` is the cost of starting and ending a
    part, in steps.
    """
    return min(
        _Cut(ceil_div(tiles * parts, slots) * (ceil_div(steps, parts) + overhead), parts)
        for parts in range(1, min(steps, ceil_div(waves * slots, tiles)) + 1)
    )


def product_cut(variant: Variant, rows: int, width: int, inner: int, slots: int) -> _Cut:
    """The split-K plan of product.cu, for a result of `rows` by `width`."""
    tile = variant.product_tile
    down = round_up(ceil_div(rows, tile.block_height), max(tile.cluster, 1))
    return _best_cut(down * ceil_div(width, tile.width), ceil_div(inner, BOX), 6, 6, slots)


def uses_rounded_product(variant: Variant, m: int, n: int, d: int, slots: int) -> bool:
    """Whether rounded_product.cu computes the gradients straight from dz.

    All of dz must fit in one block, and the tiles of the two GEMMs must keep the GPU busy.
    """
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
    """How many rows one launch of statistics.cuh's GEMM processes."""
    return _even_blocks(m, _PART_BYTES // (8 * ceil_div(n, variant.tile.width)))


def gradient_rows(
    variant: Variant,
    m: int,
    n: int,
    d: int,
    trains_b: bool = True,
    stores_exponentials: bool = False,
) -> int:
    """How many rows of dz are stored at once, as one block.

    A block may always take 128 MiB. Beyond that, it takes at most 8 times the memory of b, or 4
    times in float32.

    Each block reads and writes the accumulated gradient of b. With fewer than 2048 rows, the
    block's GEMM is too short to hide that traffic. With stored exponentials, a frozen b is only
    read, so half as many rows are enough. If b requires grad, blocks of stored exponentials grow
    until its gradient needs no float32 sum, provided that this takes less memory than the sum
    would.
    """
    most = 4 * d if variant.split else 8 * d
    least = 1024 if stores_exponentials and not trains_b else 2048
    rows = block_rows(m, n * variant.dtype.itemsize, most, least)
    enough = round_up(ceil_div(m, BLOCKS_IN_16_BITS), 256)
    may_grow = stores_exponentials and trains_b and variant.adds_in_16_bits
    return _even_blocks(m, enough) if may_grow and rows < enough <= rows + 2 * d else rows


def block_rows(m: int, row_bytes: int, most: int, least: int) -> int:
    """How many of the `m` rows of a matrix go into one block.

    The target is 384 MiB or a quarter of the matrix, whichever is less; a larger fraction would
    save too little of Inductor's memory. That is raised to `least` rows, then limited to `most`
    rows, and finally raised to 128 MiB.
    """
    wanted = min(3 * 2**27 // row_bytes, round_up(ceil_div(m, 4), 256))
    return _even_blocks(m, max(min(most, max(least, wanted)), 2**27 // row_bytes))


def sums_in_float32(m: int, height: int, dtype: torch.dtype) -> bool:
    """Whether a 16-bit gradient of b needs a float32 sum, with blocks of `height` rows.

    Up to `BLOCKS_IN_16_BITS` blocks can be accumulated in the 16-bit gradient itself.
    """
    return dtype.itemsize == 2 and m > height * BLOCKS_IN_16_BITS


def exponential_rows(variant: Variant, m: int, n: int, d: int, trains_b: bool, slots: int) -> int:
    """How many rows of exponentials are stored at once.

    This is `gradient_rows`, or for a frozen b up to a quarter fewer if those fill the waves of
    product.cu better.
    """
    most = gradient_rows(variant, m, n, d, trains_b, True)
    if trains_b or most == m or not variant.has_own_products:
        return most

    def steps(rows: int) -> int:
        heights = (min(rows, m - first) for first in range(0, m, rows))
        return sum(product_cut(variant, height, max(d, 1), n, slots).steps for height in heights)

    return min(range(most, 3 * most // 4 - 1, -256), key=steps)


def _even_blocks(m: int, most: int) -> int:
    """The height of nearly equal blocks of at most `most` rows, in whole tiles of a cluster."""
    return even_piece_size(m, most, 256)
