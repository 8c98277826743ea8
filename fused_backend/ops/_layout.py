"""Describes strided tensors of one shape to a kernel, as csrc/common/layout.cuh expects them."""

from collections.abc import Sequence
from typing import Any

from fused_backend.build import constant

_MAX_DIMS = constant("common/layout.cuh", "kMaxDims")

Ints = tuple[int, ...]


def layout(shape: Ints, *strides: Ints) -> dict[str, Any] | None:
    """Returns the fields of a `Layout<N>`, with dimensions merged wherever all tensors allow it.

    Returns None if more than `kMaxDims` dimensions remain. The caller then makes its tensors dense.
    """
    dims: list[list[int]] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if dims and steps == [step * dims[-1][0] for step in dims[-1][1:]]:
            dims[-1][0] *= size
        elif size != 1:
            dims.append([size, *steps])
    if len(dims) > _MAX_DIMS:
        return None
    padded = dims + [[1] + [0] * len(strides)] * (_MAX_DIMS - len(dims))
    sizes, *merged = zip(*padded, strict=True)
    return dict(dims=max(len(dims), 1), size=sizes, stride=merged)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], ndim: int) -> Ints:
    """The strides that a tensor has once it is expanded to `ndim` dimensions."""
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (ndim - len(shape)) + tuple(own)
