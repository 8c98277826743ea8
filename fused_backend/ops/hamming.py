"""Hamming distance: the number of positions at which two rows differ."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.build import Kernel
from fused_backend.ops._launch import entry
from fused_backend.ops._layout import Ints, broadcast_strides, layout
from fused_backend.ops._library import FLOATS, check_devices, define_raw

ELEMENTS = (*FLOATS, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16) + (
    torch.int32,
    torch.int64,
)
COUNTS = (*FLOATS, torch.float64, torch.int32, torch.int64)

# A warp takes at most this much of a row, so that a few long rows still fill the card.
_SEGMENT = 16384


def hamming(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`(a != b).sum(-1)` as `dtype` (int64 by default). The other dimensions broadcast."""
    return HAMMING(a, b, dtype)


def _result_shape(a: Tensor, b: Tensor, dtype: torch.dtype | None) -> torch.Size:
    check_devices("hamming", a=a, b=b)
    for name, tensor in (("a", a), ("b", b)):
        if tensor.dtype not in ELEMENTS:
            raise TypeError(f"hamming: {name} must be bool, integer or float, not {tensor.dtype}")
        if tensor.ndim == 0:
            raise ValueError(f"hamming: {name} must have a dimension to count along")
    if dtype and dtype not in COUNTS:
        raise TypeError(f"hamming: dtype must be int32, int64 or a float, not {dtype}")
    check_value(
        a.shape[-1] == b.shape[-1],
        lambda: f"hamming: b has rows of {b.shape[-1]} elements, but a of {a.shape[-1]}",
    )
    return torch.broadcast_shapes(a.shape[:-1], b.shape[:-1])


def _empty_result(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return a.new_empty(_result_shape(a, b, dtype), dtype=dtype or torch.int64)


def _reference(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _empty_result(a, b, dtype).copy_((a != b).sum(-1))


def _kernels(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> list[Kernel]:
    """Segments are counted in int64, and a symbolic length may come to need them."""
    length, element = a.shape[-1], torch.promote_types(a.dtype, b.dtype)
    short = isinstance(length, int) and length <= _SEGMENT
    return [_kernel(element, out) for out in {dtype or torch.int64, *[torch.int64] * (not short)}]


def _kernel(element: torch.dtype, out: torch.dtype) -> Kernel:
    return Kernel.of("hamming/rows.cu", T=torch.uint8 if element == torch.bool else element, OUT=out)


class _Plan(NamedTuple):
    """All that follows from the operands' metadata. Small calls are bound by the host."""

    kernel: Kernel
    shape: Ints  # of the counts, with a last dimension of segments if there are several
    dtype: torch.dtype
    arguments: Ints | None


@functools.lru_cache(maxsize=1024)
def _plan(
    a: torch.Size, a_strides: Ints, b: torch.Size, b_strides: Ints, element: torch.dtype, out: torch.dtype
) -> _Plan:
    shape, length = tuple(torch.broadcast_shapes(a[:-1], b[:-1])), a[-1]
    rows = (broadcast_strides(x[:-1], s[:-1], len(shape)) for x, s in ((a, a_strides), (b, b_strides)))
    flat = layout(shape, *rows)
    arguments = flat and (length, a_strides[-1], b_strides[-1], min(length, _SEGMENT), *flat)
    if length > _SEGMENT:
        shape, out = (*shape, -(-length // _SEGMENT)), torch.int64
    return _Plan(_kernel(element, out), shape, out, arguments)


def _cuda(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    shape, dtype = _result_shape(a, b, dtype), dtype or torch.int64
    if a.numel() == 0 or b.numel() == 0:
        return a.new_zeros(shape, dtype=dtype)
    if a.dtype != b.dtype:
        element = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(element), b.to(element)
    plan = _plan(a.shape, a.stride(), b.shape, b.stride(), a.dtype, dtype)
    if plan.arguments is None:
        return _cuda(a.expand(*shape, -1).contiguous(), b.expand(*shape, -1).contiguous(), dtype)
    counts = a.new_empty(plan.shape, dtype=plan.dtype)
    launch = entry(plan.kernel, "count", a.get_device())
    launch(counts.data_ptr(), a.data_ptr(), b.data_ptr(), *plan.arguments)
    return counts if counts.ndim == len(shape) else counts.sum(-1).to(dtype)


HAMMING = define_raw(
    "hamming(Tensor a, Tensor b, ScalarType? dtype=None) -> Tensor",
    cpu=_reference,
    cuda=_cuda,
    fake=_empty_result,
    kernels=_kernels,
)
