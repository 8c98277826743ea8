"""Launches csrc/hamming/rows.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import Entry, entry
from fused_backend.ops._layout import Ints, broadcast_strides, layout
from fused_backend.ops._library import check_devices
from fused_backend.ops.hamming.operands import checked_shape

# A warp takes at most this much of a row, so that a few long rows still fill the card.
_SEGMENT = 16384


def kernels(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> list[Kernel]:
    """A symbolic length may come to need segments."""
    length, element = a.shape[-1], torch.promote_types(a.dtype, b.dtype)
    outs = {dtype or torch.int64}
    if not isinstance(length, int) or length > _SEGMENT:
        outs.add(_segment_dtype(by_difference))
    return [_kernel(element, out, by_difference) for out in outs]


def _segment_dtype(by_difference: bool) -> torch.dtype:
    return torch.float64 if by_difference else torch.int64


def _kernel(element: torch.dtype, out: torch.dtype, by_difference: bool) -> Kernel:
    element = torch.uint8 if element == torch.bool else element
    return Kernel.of("hamming/rows.cu", T=element, OUT=out, BY_DIFFERENCE=by_difference)


class _Plan(NamedTuple):
    """All that follows from the operands' metadata. Small calls are bound by the host."""

    shape: Ints
    launch: Entry | None = None  # None if the operands are not fit for the kernel as they are
    arguments: Ints = ()
    segments: int = 1


@functools.lru_cache(maxsize=1024)
def _plan(
    shapes: tuple[Ints, Ints],
    strides: tuple[Ints, Ints],
    dtypes: tuple[torch.dtype, torch.dtype],
    dtype: torch.dtype,
    by_difference: bool,
    device: int,
) -> _Plan:
    shape, length = checked_shape(shapes, dtypes, dtype, by_difference), shapes[0][-1]
    rows = (broadcast_strides(x[:-1], s[:-1], len(shape)) for x, s in zip(shapes, strides, strict=True))
    flat = layout(shape, *rows)
    if flat is None or dtypes[0] != dtypes[1] or 0 in (*shape, length):
        return _Plan(shape)
    segments = -(-length // _SEGMENT)
    made = _kernel(dtypes[0], dtype if segments == 1 else _segment_dtype(by_difference), by_difference)
    arguments = (length, strides[0][-1], strides[1][-1], min(length, _SEGMENT), *flat)
    return _Plan(shape, entry(made, "count", device), arguments, segments)


def count(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Tensor:
    dtype, device = dtype or torch.int64, a.get_device()
    if device != b.get_device():
        check_devices("hamming", a=a, b=b)
    shape, launch, arguments, segments = _plan(
        (a.shape, b.shape), (a.stride(), b.stride()), (a.dtype, b.dtype), dtype, by_difference, device
    )
    if launch is None:
        if a.numel() == 0 or b.numel() == 0:
            return a.new_zeros(shape, dtype=dtype)
        if a.dtype != b.dtype:
            element = torch.promote_types(a.dtype, b.dtype)
            return count(a.to(element), b.to(element), dtype, by_difference)
        dense = (t.expand(*shape, -1).contiguous() for t in (a, b))
        return count(next(dense), next(dense), dtype, by_difference)
    if segments == 1:
        counts = a.new_empty(shape, dtype=dtype)
    else:
        counts = a.new_empty((*shape, segments), dtype=_segment_dtype(by_difference))
    launch(counts.data_ptr(), a.data_ptr(), b.data_ptr(), *arguments)
    return counts if segments == 1 else counts.sum(-1).to(dtype)
