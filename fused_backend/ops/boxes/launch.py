"""The box ops on a GPU: over all pairs where the operands are such, and otherwise row by row."""

import torch
from torch import Tensor

from fused_backend.ops.boxes import pairs, reference, rows
from fused_backend.ops.boxes.operands import Operands
from fused_backend.ops.boxes.reference import Maxima
from fused_backend.ops.plan import Plan, by_size


def forward(plan: Plan, out: Tensor, operands: Operands, reduction: str, _: torch.dtype) -> None:
    tiling = pairs.Tiling.of(operands)
    if tiling and by_size("all pairs", operands.shape[-1] >= pairs.FEWEST_COLUMNS):
        pairs.forward(plan, out, tiling, reduction)
    else:
        rows.forward(plan, out, operands, reduction)


def backward(
    plan: Plan,
    out: list[Tensor],
    operands: Operands,
    reduction: str,
    trained: list[int],
    grad: Tensor,
) -> None:
    results = dict(zip(trained, out, strict=True))
    divisor = operands.shape.numel() if reduction == "mean" else 1
    # A number of boxes that depends on data may come to be one, or none.
    if (tiling := pairs.Tiling.of(operands, grad)) and by_size("all pairs", True):
        pairs.backward(plan, results, tiling, grad, divisor)
    else:
        rows.backward(plan, results, operands, grad, divisor)


def best(
    plan: Plan, out: Maxima, operands: Operands, of_rows: str, of_columns: str, dtype: torch.dtype
) -> None:
    # The threads run along the longer axis.
    tiling = pairs.Tiling.of(operands, swapped=operands.shape[-2] > operands.shape[-1])
    if tiling and by_size("all pairs", True):
        pairs.best(plan, out, tiling, of_rows, of_columns)
        return
    rows.forward(plan, matrix := out[0].new_empty(operands.shape, dtype=dtype), operands, "none")
    plan.compute(out, reference.best_of, matrix, of_rows, of_columns)
