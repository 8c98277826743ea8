"""Launches csrc/conv/stem_gradient.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.build import constant
from fused_backend.ops._grid import ceil_div, even_piece_size
from fused_backend.ops.conv.geometry import Arguments, tensor4
from fused_backend.ops.conv.window import Window
from fused_backend.ops.plan import Plan

_THREADS, _TILE_PIXELS, _PATCH_ENTRIES = (
    constant("conv/stem_gradient.cu", name) for name in ("kThreads", "kTilePixels", "kPatchEntries")
)
_WARPS, _BLOCKS = _THREADS // 32, 3  # warps per block, and blocks per SM
_MOST_PAIRS = 7  # pairs of taps per warp; with 64 outputs, their accumulators take 112 registers
_MOST_STRIDE = 4


def accepts(dtype: torch.dtype, filters: Sequence[int], window: Window) -> bool:
    """Whether the kernel supports the layer. The window must be plain (`Window.is_plain`)."""
    if not all(isinstance(size, int) for size in filters):
        return False
    outputs, inputs, rows, columns = filters
    is_dense = window.groups == 1 == max(window.dilation) and max(window.stride) <= _MOST_STRIDE
    fits = inputs <= 4 and outputs % 8 == 0 and rows * ceil_div(columns, 2) <= _MOST_PAIRS * _WARPS
    return dtype.itemsize == 2 and is_dense and fits and rows * columns > 1


def _tile(
    filters: Sequence[int], stride: Sequence[int], height: int, width: int
) -> tuple[int, int]:
    """The rows and columns of the largest tile whose input patch fits in shared memory."""
    step = 1 if stride[1] % 2 else 2

    def entries(rows: int, columns: int) -> int:
        across = ((columns - 1) * stride[1] + (filters[3] - 1) // 2 * 2) // step + 1
        return ((rows - 1) * stride[0] + filters[2]) * across

    columns = even_piece_size(width, _TILE_PIXELS // 2)
    while entries(1, columns) > _PATCH_ENTRIES:
        columns = ceil_div(columns, 2)
    fitting = (
        x for x in range(_TILE_PIXELS // columns, 0, -1) if entries(x, columns) <= _PATCH_ENTRIES
    )
    return even_piece_size(height, next(fitting)), columns


def filter_gradient(plan: Plan, out: Tensor, given: Arguments, grad: Tensor) -> None:
    if not grad.numel():
        plan.call(Tensor.zero_, out)
        return
    geometry, (images, outputs, height, width) = given.geometry, grad.shape
    pairs = out.shape[2] * ceil_div(out.shape[3], 2)
    across = next(x for x in (1, 2, 4) if pairs <= _MOST_PAIRS * x)
    tiles = even_piece_size(ceil_div(outputs, 16), 4)
    rows, columns = _tile(geometry.filters, geometry.window.stride, height, width)
    filling = max(_BLOCKS * plan.multiprocessors // ceil_div(outputs, 16 * tiles), 1)
    slices = min(filling, images * ceil_div(height, rows) * ceil_div(width, columns))
    shape = slices * _WARPS // across, outputs, out.shape[2], pairs // out.shape[2] * 2, 4
    partials = grad.new_empty(shape, dtype=torch.float32)
    macros = dict(INPUTS=out.shape[1], OUTPUT_TILES=tiles, WARPS_ACROSS=across, BLOCKS=_BLOCKS)
    plan.launch(
        geometry.kernel("stem_gradient", is_trained=False, **macros),
        "stem_gradient",
        upstream=tensor4(plan.dense(grad, torch.channels_last)),
        in_=tensor4(given.input),
        partials=partials,
        padding=geometry.padding,
        rows=rows,
        columns=columns,
        slices=slices,
    )
    plan.call(_add_up, out, partials)


def _add_up(out: Tensor, partials: Tensor) -> None:
    out.copy_(partials.sum(0).permute(0, 3, 1, 2)[:, : out.shape[1], :, : out.shape[3]])
