"""Box overlaps: a formula of boxes, weights and scalars, such as an IoU loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.ops.boxes.public import BOX_OVERLAP

__all__ = ["box_overlap"]


def box_overlap(
    operands: Sequence[Tensor],
    formula: str,
    reduction: str = "none",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`formula` for each row, computed in float32, and then "none", "sum" or "mean" of them.

    `x1[2]` is `operands[1][..., 2]`, and `x1` is `operands[1]` itself; these broadcast together.
    """
    return BOX_OVERLAP(list(operands), formula, reduction, dtype)
