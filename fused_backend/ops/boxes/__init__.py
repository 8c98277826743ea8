"""Box overlaps: a formula of boxes, weights and scalars, such as an IoU loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.ops.boxes.public import BOX_BEST, BOX_OVERLAP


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


def box_best(
    operands: Sequence[Tensor],
    formula: str,
    rows: str = "max",
    columns: str = "max",
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(*m.max(-1), *m.max(-2))` of `m = box_overlap(operands, formula)`, which is never stored.

    `rows` and `columns` say what is wanted for each: "max", "amax" (no positions) or "none". What
    is not wanted is empty. There is no gradient.
    """
    return BOX_BEST(list(operands), formula, rows, columns, dtype)
