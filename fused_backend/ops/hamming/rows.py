"""Launches csrc/hamming/rows.cu."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fused_backend._torch import allocator
from fused_backend.build import Kernel
from fused_backend.ops._grid import ceil_div
from fused_backend.ops._launch import entry
from fused_backend.ops._layout import Ints, broadcast_strides, layout
from fused_backend.ops._library import check_devices
from fused_backend.ops.hamming.operands import checked_shape

# A warp takes at most this much of a row, so that a few long rows still fill the card.
SEGMENT = 16384


def kernels(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> list[Kernel]:
    """A symbolic length may come to need segments."""
    length, element = a.shape[-1], torch.promote_types(a.dtype, b.dtype)
    outs = {dtype or torch.int64}
    if not isinstance(length, int) or length > SEGMENT:
        outs.add(_segment_dtype(by_difference))
    return [kernel(element, out, by_difference) for out in outs]


def _segment_dtype(by_difference: bool) -> torch.dtype:
    return torch.float64 if by_difference else torch.int64


def kernel(element: torch.dtype, out: torch.dtype, by_difference: bool) -> Kernel:
    element = torch.uint8 if element == torch.bool else element
    return Kernel.of("hamming/rows.cu", T=element, OUT=out, BY_DIFFERENCE=by_difference)


def prepare(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The launch for such operands, or None if they are not fit for the kernel as they are."""
    metadata = (a.shape, b.shape), (a.stride(), b.stride()), (a.dtype, b.dtype)
    return _prepare(*metadata, dtype or torch.int64, by_difference, a.get_device())


@functools.lru_cache(maxsize=1024)
def _prepare(
    shapes: tuple[Ints, Ints],
    strides: tuple[Ints, Ints],
    dtypes: tuple[torch.dtype, torch.dtype],
    dtype: torch.dtype,
    by_difference: bool,
    device: int,
) -> Callable[[Tensor, Tensor], Tensor] | None:
    shape, length = checked_shape(shapes, dtypes, dtype, by_difference), shapes[0][-1]
    rows = (
        broadcast_strides(x[:-1], s[:-1], len(shape)) for x, s in zip(shapes, strides, strict=True)
    )
    flat = layout(shape, *rows)
    if flat is None or dtypes[0] != dtypes[1] or 0 in (*shape, length):
        return None
    segments = ceil_div(length, SEGMENT)
    out = dtype if segments == 1 else _segment_dtype(by_difference)
    launch = entry(kernel(dtypes[0], out, by_difference), "count", device)
    allocate = allocator(shape if segments == 1 else (*shape, segments), out, device)
    arguments = (length, strides[0][-1], strides[1][-1], min(length, SEGMENT), *flat)

    def run(a: Tensor, b: Tensor) -> Tensor:
        counts = allocate()
        launch(counts.data_ptr(), a.data_ptr(), b.data_ptr(), *arguments)
        return counts if segments == 1 else counts.sum(-1).to(dtype)

    return run


def count(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Tensor:
    check_devices("hamming", a=a, b=b)
    if run := prepare(a, b, dtype, by_difference):
        return run(a, b)
    shape = torch.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    if a.numel() == 0 or b.numel() == 0:
        return a.new_zeros(shape, dtype=dtype or torch.int64)
    if a.dtype != b.dtype:
        element = torch.promote_types(a.dtype, b.dtype)
        return count(a.to(element), b.to(element), dtype, by_difference)
    return count(
        a.expand(*shape, -1).contiguous(), b.expand(*shape, -1).contiguous(), dtype, by_difference
    )
