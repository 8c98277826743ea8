"""Hamming distance: the number of positions at which two rows differ."""

import torch
from torch import Tensor

from fused_backend.ops.hamming.public import HAMMING_DISTANCE

__all__ = ["hamming_distance"]


def hamming_distance(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Tensor:
    """`(a != b).sum(-1)` as `dtype` (int64 by default). The other dimensions broadcast.

    With `by_difference`, a count is NaN if any `a - b` in it is, as in `torch.cdist(p=0)`.
    """
    return HAMMING_DISTANCE(a, b, dtype, by_difference)
