"""Launches csrc/conv/depthwise.cu and depthwise_gradient.cu.

csrc/conv/strip.cuh explains how the images are divided into strips and segments.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import constant
from fused_backend.ops._grid import ceil_div
from fused_backend.ops._layout import Ints
from fused_backend.ops.conv.geometry import ConvGeometry, Convolving, channel_sums, tensor4
from fused_backend.ops.conv.stage import NO_AFFINE
from fused_backend.ops.conv.window import Window, memory_format
from fused_backend.ops.plan import Plan, Struct

_THREADS = constant("conv/strip.cuh", "kThreads")
_MAX_TAPS, _MAX_STRIDE = 33, 2  # in each direction
# Output channels per input channel. More than one is supported only in planar forward passes.
_MAX_MULTIPLIER = 4
_RESIDENT_WEIGHTS = 128  # the most weights that a thread holds in registers
_MAX_SIDE = 2**30  # row indices, and offsets within a row, must fit in 32 bits


class Tuning(NamedTuple):
    # A thread's strip: its number of channels, and its width in pixels.
    channels: int
    width: int
    blocks: int  # blocks per SM, which limits the registers of a thread


def accepts(geometry: ConvGeometry, backward: bool = False) -> bool:
    window, (outputs, depth, *_) = geometry.window, geometry.filters
    multiplier = 1 if backward or _is_last(geometry) else _MAX_MULTIPLIER
    side = max(window.dilation) * max(geometry.images[2], geometry.images[3] * outputs)
    is_depthwise = depth == 1 and outputs <= multiplier * window.groups
    return is_depthwise and accepts_window(window, geometry.filters) and side < _MAX_SIDE


def accepts_window(window: Window, filters: Sequence[int]) -> bool:
    dilation = max(window.dilation)
    return (
        max(filters[2:]) <= _MAX_TAPS
        and max(window.padding) <= _MAX_TAPS * dilation
        and max(window.stride) <= _MAX_STRIDE
        and (dilation == 1 or (max(window.stride) == 1 and window.border == "zeros"))
    )


def _is_last(geometry: ConvGeometry) -> bool:
    return geometry.channels_last and geometry.filters[0] > 1


def interleaves_filters(channels_last: bool, taps: int) -> bool:
    """Whether the kernel needs channels-last filters, because it reloads the taps for each row.

    Up to 7x7, torch's own layout was as fast on an H200, and it needs no copy.
    """
    return channels_last and taps > _RESIDENT_WEIGHTS


def _has_a_costly_prologue(geometry: ConvGeometry) -> bool:
    """Whether the prologue makes an otherwise memory-bound kernel instruction-bound."""
    is_dense = max(*geometry.window.stride, *geometry.window.dilation) == 1
    return geometry.before is not None and is_dense and 9 < geometry.taps <= 25


def _tuning(geometry: ConvGeometry, part: str) -> Tuning:
    """Tunes the kernel that computes `part`: "result", or the gradient of "input" or "weight"."""
    taps, strided = geometry.taps, max(geometry.window.stride) > 1
    dilation = geometry.window.dilation[1]
    width = ceil_div((geometry.images if part == "input" else geometry.result)[3], dilation)
    if geometry.is_separable:
        return Tuning(1, 4, 4 if max(geometry.filters[2:]) <= 11 and not strided else 2)
    if not _is_last(geometry):
        if part == "weight" and taps <= 49 and width % 8 == 0 and not strided:
            return Tuning(1, 8, 3)
        is_light = taps <= 25 and not strided
        return Tuning(1, 16 // geometry.dtype.itemsize if is_light else 4, 4 if taps <= 49 else 2)
    # Most networks have images of width 224 / 2^n, which strips of 7 pixels cover without waste. A
    # dilation splits the images into sub-images of any width, so there the waste may be up to an
    # eighth. On an H100, strips of 7 are then up to 5% faster at widths 19 and 27, but 6 to 10%
    # slower at width 22.
    in_sevens = -width % 7 <= (width // 8 if dilation > 1 else 0)
    if 25 < taps <= 49 and not strided and (in_sevens or part == "weight"):
        return Tuning(1, 7 if in_sevens else 8, 3)
    # Where strips overlap, each applies the prologue to the same pixels, and wide strips overlap
    # less. At 5x5 on an H100, they take 11% less time on images 28 pixels wide, and 22% less at 14.
    if _has_a_costly_prologue(geometry) and width % 14 == 0:
        return Tuning(1, 14, 2)
    most = 8 // geometry.dtype.itemsize if taps <= 9 else 2 if taps <= 49 else 1
    channels = math.gcd(geometry.filters[0], most)
    if taps <= 9:
        return Tuning(channels, 2, 3 if strided or part == "weight" else 4)
    return Tuning(channels, 2 if strided else 4, 3 if taps <= 25 else 2)


def _strip_macros(geometry: ConvGeometry, tuning: Tuning, step: int) -> dict[str, Any]:
    """The macros of strip.cuh, for a kernel whose strips start `step` source pixels apart."""
    last, widest = _is_last(geometry), 16 // geometry.dtype.itemsize
    common = math.gcd(geometry.images[3], geometry.result[3])
    is_aligned = common % math.gcd(max(step, tuning.width), widest) == 0
    in_vectors = is_aligned and not last and geometry.window.border == "zeros"
    in_vectors &= max(geometry.window.dilation) == 1
    is_bound_by_instructions = geometry.taps > 25 or _has_a_costly_prologue(geometry)
    return {
        "CHANNELS_LAST": last,
        "CHANNELS": tuning.channels,
        "WIDTH": tuning.width,
        "LEFT": geometry.window.padding[0],
        "VECTOR": math.gcd(step, widest) if in_vectors else 1,
        # A constant pitch needs a build per channel count, which only pays if instruction-bound.
        "PITCH": geometry.filters[0] if last and is_bound_by_instructions else 0,
        "BLOCKS": tuning.blocks,
    }


def _undilated(geometry: ConvGeometry, shape: Ints) -> Ints:
    """The shape as a batch of the interleaved sub-images that a dilated filter never mixes."""
    (images, channels, height, width), (down, across) = shape, geometry.window.dilation
    return images * down * across, channels, ceil_div(height, down), ceil_div(width, across)


def _segment_rows(geometry: ConvGeometry, tuning: Tuning, shape: Ints, sms: int) -> int:
    """Chooses the number of rows in a segment.

    Short segments fill the last wave of blocks better, but each rereads the rows around it.
    """
    images, channels, height, width = _undilated(geometry, shape)
    strips = images * channels // tuning.channels * ceil_div(width, tuning.width)
    overhead = ceil_div(geometry.filters[2], geometry.window.stride[0]) + 1

    def steps(rows: int) -> int:
        waves = ceil_div(strips * ceil_div(height, rows), sms * tuning.blocks * _THREADS)
        return waves * (rows + (overhead if rows < height else 2))

    counts = (*range(1, 17), 24, 32, 48, 64, 96, 128, 192, 256)
    return min((ceil_div(height, count) for count in counts), key=steps)


def convolve(
    plan: Plan, geometry: ConvGeometry, work: Convolving, transposed: bool = False
) -> None:
    tuning, stride = (
        _tuning(geometry, "input" if transposed else "result"),
        geometry.window.stride[1],
    )
    if work.totals is not None and _is_last(geometry):  # the norm's sums need more registers
        tuning = tuning._replace(blocks=min(tuning.blocks, 3))
    result = geometry.images if transposed else geometry.result
    step = tuning.width // stride if transposed else tuning.width * stride
    last = _is_last(geometry)
    interleaved = interleaves_filters(last, geometry.taps) and not geometry.is_separable
    kernel = geometry.kernel(
        "depthwise",
        is_trained=work.normalised is not None,
        TRANSPOSED=transposed,
        SUMS=work.totals is not None,
        SEPARABLE=geometry.is_separable,
        RESIDENT=geometry.is_separable or geometry.taps <= _RESIDENT_WEIGHTS,
        **_strip_macros(geometry, tuning, step),
    )
    source = plan.dense(work.source, memory_format(last))
    weight = _dense_filters(plan, work.weight, interleaved)
    rows, (down, across) = (
        _segment_rows(geometry, tuning, result, plan.multiprocessors),
        geometry.window.dilation,
    )
    batch, _, height, width = result
    segments = down * ceil_div(height, down * rows)
    parts = batch * segments * across * ceil_div(width, across * tuning.width)
    plan.launch(
        kernel,
        "convolve",
        **work._replace(source=source, weight=weight).tensors(),
        before=work.before,
        after=work.after,
        column=None if work.column is None else _dense_filters(plan, work.column, False),
        top=geometry.window.padding[2],
        segment_rows=rows,
        normalised=work.normalised,
        sums=channel_sums(work.totals, parts, 0 if transposed else batch * height * width),
    )


def filter_gradients(
    plan: Plan,
    geometry: ConvGeometry,
    for_weight: Tensor,
    for_bias: Tensor,
    grad: Tensor,
    input: Tensor,
    before: Struct = NO_AFFINE,
) -> None:
    tuning, (channels, _, height, width) = _tuning(geometry, "weight"), geometry.filters
    bands = ceil_div(height, max(_RESIDENT_WEIGHTS // (width * tuning.channels), 1))
    vectors, lanes = channels // tuning.channels, 1
    if _is_last(geometry):  # the most lanes of which at most an eighth are idle
        lanes = next(n for n in (32, 16, 8, 4, 2, 1) if -vectors % n <= vectors // 7)
    kernel = geometry.kernel(
        "depthwise_gradient",
        BAND=ceil_div(height, bands),
        LANES=lanes,
        RAGGED=geometry.result[3] % (tuning.width * geometry.window.dilation[1]) != 0,
        **_strip_macros(geometry, tuning, tuning.width),
    )
    images, _, result_height, result_width = _undilated(geometry, geometry.result)
    sms = plan.multiprocessors
    rows = _segment_rows(geometry, tuning, geometry.result, sms)
    strips = images * ceil_div(result_height, rows) * ceil_div(result_width, tuning.width)
    # A thread takes several strips if they are short, or the block's final reduction would
    # dominate.
    slices = ceil_div(strips, _THREADS // lanes * ceil_div(4 * height, rows))
    filling = max(sms * tuning.blocks // (bands * ceil_div(vectors, lanes)), 1)
    slices = min(max(slices, filling), 8 * filling, ceil_div(strips, _THREADS // lanes))
    layout = memory_format(_is_last(geometry))
    plan.launch(
        kernel,
        "filter_gradient",
        filter=tensor4(for_weight),
        upstream=tensor4(plan.dense(grad, layout)),
        in_=tensor4(plan.dense(input, layout)),
        before=before,
        bias=for_bias,
        partials=grad.new_empty(slices * (geometry.taps + 1) * channels, dtype=torch.float32),
        top=geometry.window.padding[2],
        segment_rows=rows,
        slices=slices,
    )


def _dense_filters(plan: Plan, weight: Tensor, interleaved: bool) -> Tensor:
    (channels, _, rows, columns), (outer, _, down, across) = weight.shape, weight.stride()
    apart, step = (1, channels) if interleaved else (rows * columns, 1)
    has_rows = (rows == 1 or down == columns * step) and (columns == 1 or across == step)
    if has_rows and (outer == apart or channels == 1) and plan.is_aligned(weight):
        return weight
    dense = weight.new_empty_strided(weight.shape, (apart, 1, columns * step, step))
    plan.call(Tensor.copy_, dense, weight)
    return dense
