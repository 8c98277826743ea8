"""What the Hamming ops accept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.ops._layout import cached_unless_symbolic
from fused_backend.ops._library import FLOATS, arithmetic_dtype, check_devices

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
ELEMENTS = (*FLOATS, torch.float64, torch.bool, *_INTEGERS)
COUNTS = (*FLOATS, torch.float64, torch.int16, torch.int32, torch.int64)


def checked_shape(
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[torch.dtype],
    dtype: torch.dtype,
    by_difference: bool,
) -> torch.Size:
    """The shape of the counts, given the shapes and dtypes of `a` and `b`."""
    for name, shape, element in zip("ab", shapes, dtypes, strict=True):
        if element not in ELEMENTS:
            raise TypeError(f"hamming: {name} must be bool, integer or float, not {element}")
        if not shape:
            raise ValueError(f"hamming: {name} must have a dimension to count along")
    if dtype not in COUNTS:
        raise TypeError(f"hamming: dtype must be int16, int32, int64 or a float, not {dtype}")
    if by_difference and not all(kind.is_floating_point for kind in (*dtypes, dtype)):
        raise TypeError("hamming: by_difference needs floats for a, b and dtype")
    a, b = shapes
    check_value(
        a[-1] == b[-1], lambda: f"hamming: b has rows of {b[-1]} elements, but a of {a[-1]}"
    )
    try:
        return torch.broadcast_shapes(a[:-1], b[:-1])
    except RuntimeError:
        raise ValueError(
            f"hamming: the rows of a {list(a)} and of b {list(b)} do not broadcast"
        ) from None


def searched_dtype(a: Tensor, b: Tensor, by_difference: bool) -> torch.dtype:
    """That of the distances that a search returns."""
    return arithmetic_dtype(a.dtype, b.dtype) if by_difference else torch.int64


def checked_queries(a: Tensor, b: Tensor, by_difference: bool, k: int = 0) -> torch.Size:
    """The shape of one result for each query, for a search that needs `k` entries."""
    check_devices("hamming", a=a, b=b)
    metadata = a.shape, b.shape, a.dtype, b.dtype, searched_dtype(a, b, by_difference)
    return _queries(*metadata, by_difference, k)


@cached_unless_symbolic
def _queries(
    a: torch.Size,
    b: torch.Size,
    a_dtype: torch.dtype,
    b_dtype: torch.dtype,
    dtype: torch.dtype,
    by_difference: bool,
    k: int,
) -> torch.Size:
    for name, given in (("a", a), ("b", b)):
        if len(given) < 2:
            raise ValueError(f"hamming: {name} must be [..., rows, length], not {[*given]}")
    shapes = (*a[:-1], 1, a[-1]), (*b[:-2], 1, *b[-2:])
    shape = checked_shape(shapes, (a_dtype, b_dtype), dtype, by_difference)
    check_value(k >= 0, lambda: f"hamming: k must not be negative, but is {k}")
    check_value(k <= shape[-1], lambda: f"hamming: b has {shape[-1]} rows, too few to pick {k}")
    return shape[:-1]


def check_bounds(a: Tensor, low: Tensor, high: Tensor) -> None:
    check_devices("hamming", a=a, low=low, high=high)
    for name, bound in (("low", low), ("high", high)):
        if bound.ndim != 0 or bound.dtype != torch.int64:
            raise TypeError(f"hamming: {name} must be an int64 tensor of no dimensions")
