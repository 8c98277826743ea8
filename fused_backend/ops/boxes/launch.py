"""The CUDA side of the box ops: all pairs where the operands are such, and otherwise row by row."""

import torch
from torch import Tensor

from fused_backend.ops.boxes import pairs, reference
from fused_backend.ops.boxes import rows as by_rows


def forward(operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype) -> Tensor:
    result = pairs.forward(operands, formula, reduction, dtype)
    return by_rows.forward(operands, formula, reduction, dtype) if result is None else result


def backward(
    grad: Tensor, operands: list[Tensor], formula: str, reduction: str, trained: list[int]
) -> list[Tensor]:
    arguments = (grad, operands, formula, reduction, trained)
    return pairs.backward(*arguments) or by_rows.backward(*arguments)


def best(
    operands: list[Tensor], formula: str, rows: str, columns: str, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    found = pairs.best(operands, formula, rows, columns, dtype)
    return found or reference.best_of(
        by_rows.forward(operands, formula, "none", dtype), rows, columns
    )
