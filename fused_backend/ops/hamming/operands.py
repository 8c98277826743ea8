"""What the Hamming ops accept."""

from collections.abc import Sequence

import torch

from fused_backend._torch import check_value
from fused_backend.ops._library import FLOATS

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
ELEMENTS = (*FLOATS, torch.float64, torch.bool, *_INTEGERS)
COUNTS = (*FLOATS, torch.float64, torch.int32, torch.int64)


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
        raise TypeError(f"hamming: dtype must be int32, int64 or a float, not {dtype}")
    if by_difference and not all(kind.is_floating_point for kind in (*dtypes, dtype)):
        raise TypeError("hamming: by_difference needs floats for a, b and dtype")
    a, b = shapes
    check_value(a[-1] == b[-1], lambda: f"hamming: b has rows of {b[-1]} elements, but a of {a[-1]}")
    try:
        return torch.broadcast_shapes(a[:-1], b[:-1])
    except RuntimeError:
        raise ValueError(
            f"hamming: the rows of a {list(a)} and of b {list(b)} do not broadcast"
        ) from None
