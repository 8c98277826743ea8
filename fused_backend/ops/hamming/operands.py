"""What the Hamming ops accept."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.ops._checks import FLOATS, arithmetic_dtype, check_devices

WORDS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
ELEMENTS = (*FLOATS, torch.float64, torch.bool, *WORDS)
COUNTS = (*FLOATS, torch.float64, torch.int16, torch.int32, torch.int64)


class Rule(NamedTuple):
    """How two rows are compared."""

    by_difference: bool = False  # a count is NaN if a difference in it is
    packed: bool = False  # each bit of an integer is a position

    def positions(self, codes: Tensor) -> int:
        """The number of positions in one row."""
        return codes.shape[-1] * (8 * codes.itemsize if self.packed else 1)


def checked_shape(a: Tensor, b: Tensor, dtype: torch.dtype, rule: Rule) -> torch.Size:
    """Checks the operands, and returns the shape of the counts."""
    check_devices("hamming", a=a, b=b)
    for name, codes in (("a", a), ("b", b)):
        if codes.dtype not in ELEMENTS:
            raise TypeError(f"hamming: {name} must be bool, integer or float, not {codes.dtype}")
        if not codes.ndim:
            raise ValueError(f"hamming: {name} must have a dimension to count along")
    if dtype not in COUNTS:
        raise TypeError(f"hamming: dtype must be int16, int32, int64 or a float, not {dtype}")
    if rule.by_difference and not all(kind.is_floating_point for kind in (a.dtype, b.dtype, dtype)):
        raise TypeError("hamming: by_difference needs floats for a, b and dtype")
    if rule.packed and (a.dtype != b.dtype or a.dtype not in WORDS):
        raise TypeError(
            f"hamming: packed codes need one integer dtype, not {a.dtype} and {b.dtype}"
        )
    check_value(
        a.shape[-1] == b.shape[-1],
        lambda: f"hamming: b has rows of {b.shape[-1]} elements, but a of {a.shape[-1]}",
    )
    try:
        return torch.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    except RuntimeError:
        raise ValueError(
            f"hamming: the rows of a {list(a.shape)} and of b {list(b.shape)} do not broadcast"
        ) from None


def searched_dtype(a: Tensor, b: Tensor, rule: Rule) -> torch.dtype:
    """The dtype of the distances that a search returns."""
    return arithmetic_dtype(a.dtype, b.dtype) if rule.by_difference else torch.int64


def checked_queries(a: Tensor, b: Tensor, rule: Rule, k: int = 0) -> torch.Size:
    """Checks a search that needs `k` entries, and returns the shape of one result per query."""
    for name, codes in (("a", a), ("b", b)):
        if codes.ndim < 2:
            raise ValueError(f"hamming: {name} must be [..., rows, length], not {[*codes.shape]}")
    dtype = searched_dtype(a, b, rule)
    shape = checked_shape(a.unsqueeze(-2), b.unsqueeze(-3), dtype, rule)
    check_value(k >= 0, lambda: f"hamming: k must not be negative, but is {k}")
    check_value(k <= shape[-1], lambda: f"hamming: b has {shape[-1]} rows, too few to pick {k}")
    return shape[:-1]


def check_bounds(a: Tensor, low: Tensor, high: Tensor) -> None:
    check_devices("hamming", a=a, low=low, high=high)
    for name, bound in (("low", low), ("high", high)):
        if bound.ndim != 0 or bound.dtype != torch.int64:
            raise TypeError(f"hamming: {name} must be an int64 tensor of no dimensions")
