"""Launches csrc/conv/narrow.cu, for convolutions of few input channels."""

import math
from typing import NamedTuple

from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops._layout import Ints
from fused_backend.ops.conv.geometry import ConvGeometry, Convolving, channel_sums
from fused_backend.ops.plan import Plan

_SHARED_BYTES = 99 * 1024  # what a block can have on every GPU from sm_80 on
_MAX_INPUTS = 64
_MAX_SIDE = 2**30  # positions are 32-bit
_LEAST_TILE = 8, 16
_THREADS, _BLOCKS = 256, 2  # threads per block, and blocks per SM
_MOST_WARPS = 32  # per SM, when each warp writes partial sums for a batch norm
_IN_FLIGHT = 32  # words that a thread loads before it waits for them


class Tuning(NamedTuple):
    pixel_tiles: int
    channel_tiles: int
    pixels: int  # the most pixels in a block's tile


def _tuning(geometry: ConvGeometry) -> Tuning:
    """The times below are from an H100. They compare the chosen warp tile with one of 4 x 4."""
    most = 1 << (ceil_div(geometry.filters[0], 8) - 1).bit_length()
    if geometry.channels_last and most >= 8:  # 3 to 64 channels, 7x7: 315 us against 366
        return Tuning(2, 8, 2048)
    if geometry.channels_last:
        return Tuning(4, most, 2048)
    # Long runs of pixels leave fewer sectors half written. With 3 to 64 channels on 254 x 254
    # images, this takes 122 us against 145.
    if _planes(geometry) * geometry.taps <= 48:
        return Tuning(8, min(most, 2), 4096)
    return Tuning(4, min(most, 4), 1280)


def _planes(geometry: ConvGeometry) -> int:
    """The number of 32-bit words that one pixel's input channels take."""
    return ceil_div(geometry.filters[1] * geometry.dtype.itemsize, 4)


def _patch_room(geometry: ConvGeometry, tuning: Tuning) -> int:
    """How many pixels of the input patch fit in shared memory beside the kernel's `Shared`."""
    steps, width = ceil_div(_planes(geometry) * geometry.taps, 8), 8 * tuning.channel_tiles
    outputs = round_up(geometry.filters[0], width)
    staged = 128 if geometry.channels_last else _THREADS * (16 * tuning.pixel_tiles + 4)
    taken = 32 * steps * (outputs + 1) + 8 * outputs + staged
    return (_SHARED_BYTES - taken) // (4 * _planes(geometry)) - 31


def _patch_side(geometry: ConvGeometry, dim: int, size: int) -> int:
    window = geometry.window
    return (
        (size - 1) * window.stride[dim] + (geometry.filters[2 + dim] - 1) * window.dilation[dim] + 1
    )


def accepts(geometry: ConvGeometry) -> bool:
    if geometry.window.groups > 1 or geometry.filters[1] > _MAX_INPUTS or geometry.before:
        return False
    rows, columns = (_patch_side(geometry, *side) for side in enumerate(_LEAST_TILE))
    fits = rows * columns <= _patch_room(geometry, _tuning(geometry))
    return fits and max(geometry.images[2:]) < _MAX_SIDE


def _tile(geometry: ConvGeometry, tuning: Tuning, sms: int) -> Ints:
    """Chooses the size of a block's tile, as (images, rows, columns)."""
    images, _, height, width = geometry.result
    room, at_once = _patch_room(geometry, tuning), _THREADS // 2 * tuning.pixel_tiles
    pixels = min(tuning.pixels, max(images * height * width // (2 * _BLOCKS * sms), 256))
    whole = _patch_side(geometry, 0, height) * _patch_side(geometry, 1, width)
    if height * width <= pixels and whole <= room:
        return min(pixels // (height * width), room // whole), height, width

    def cost(tile: tuple[int, int]) -> float:
        """The pixels that are computed, counting idle warps, plus a charge for those loaded."""
        rows, columns = tile
        loaded = _patch_side(geometry, 0, rows) * _patch_side(geometry, 1, columns)
        loaded //= geometry.window.stride[0] * geometry.window.stride[1]
        work = ceil_div(rows * columns, at_once) * at_once + loaded / 2
        # If a tile's rows are not contiguous in memory, each may end in a partly written sector.
        ragged = not geometry.channels_last and columns < width and width % 8
        return ceil_div(height, rows) * ceil_div(width, columns) * work * (1.25 if ragged else 1)

    tiles = []
    for most in (width, 512, 256, 128, 64, 32, _LEAST_TILE[1]):
        columns = min(round_up(ceil_div(width, ceil_div(width, most)), 8), width)
        spare = room // _patch_side(geometry, 1, columns) - _patch_side(geometry, 0, 1)
        rows = min(spare // geometry.window.stride[0] + 1, pixels // columns, height)
        tiles += [(n, columns) for n in {rows, rows & -2, rows & -4, rows & -8} if n > 0]
    return 1, *min(tiles, key=cost)


def convolve(plan: Plan, geometry: ConvGeometry, work: Convolving) -> None:
    tuning = _tuning(geometry)
    kernel = geometry.kernel(
        "narrow",
        INPUTS=geometry.filters[1],
        OUTPUTS=geometry.filters[0],
        CHANNELS_LAST=geometry.channels_last,
        PIXEL_TILES=tuning.pixel_tiles,
        CHANNEL_TILES=tuning.channel_tiles,
        THREADS=_THREADS,
        BLOCKS=_BLOCKS,
        IN_FLIGHT=_IN_FLIGHT,
        SHARED_BYTES=_SHARED_BYTES,
        SUMS=work.totals is not None,
    )
    images, rows, columns = _tile(geometry, tuning, plan.multiprocessors)
    pixels = math.prod(geometry.result) // geometry.filters[0]
    plan.launch(
        kernel,
        "convolve",
        **work.tensors(),
        after=work.after,
        padding=geometry.padding,
        images=images,
        rows=rows,
        columns=columns,
        moments=channel_sums(work.totals, _MOST_WARPS * plan.multiprocessors, pixels),
    )
