"""Box formulas in plain torch ops: the CPU kernels, and the oracle for the CUDA ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.formula import UPSTREAM, evaluate, gradients
from fused_backend.ops._library import arithmetic_dtype
from fused_backend.ops.boxes.signature import signature

# What `box_best` finds along an axis: nothing, the maxima, or their positions too.
WANTED = ("none", "amax", "max")


def row_shape(operands: list[Tensor], formula: str) -> torch.Size:
    return signature(formula).row_shape([t.shape for t in operands])


def empty_result(
    operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype
) -> Tensor:
    shape = row_shape(operands, formula)
    return operands[0].new_empty(shape if reduction == "none" else (), dtype=dtype)


def empty_gradients(
    grad: Tensor, operands: list[Tensor], formula: str, reduction: str, trained: list[int]
) -> list[Tensor]:
    return [operands[n].new_empty(operands[n].shape) for n in trained]


def forward(operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype) -> Tensor:
    used, result = signature(formula), empty_result(operands, formula, reduction, dtype)
    wide = arithmetic_dtype(*(t.dtype for t in operands))
    (values,) = evaluate([used.root], used.inputs(operands), wide)
    if reduction != "none":
        values = values.sum() if reduction == "sum" else values.mean()
    return result.copy_(values)


def backward(
    grad: Tensor, operands: list[Tensor], formula: str, reduction: str, trained: list[int]
) -> list[Tensor]:
    used, shape = signature(formula), row_shape(operands, formula)
    wide = arithmetic_dtype(*(t.dtype for t in operands))
    upstream = (grad.to(wide) / (shape.numel() if reduction == "mean" else 1)).expand(shape)
    derived = gradients(used.root, tuple(trained))
    values = evaluate(derived.values(), used.inputs(operands) | {UPSTREAM: upstream}, wide)
    results = [t.new_zeros(t.shape) for t in operands]
    targets = used.inputs(results)
    for name, value in zip(derived, values, strict=True):
        targets[name].copy_(value.expand(shape).sum_to_size(targets[name].shape))
    return [results[n] for n in trained]


def as_wanted(sides: Sequence[Sequence[Tensor]], rows: str, columns: str) -> tuple[Tensor, ...]:
    """The values and positions for the rows and for the columns, less what was not asked for."""
    return tuple(
        tensor if level < WANTED.index(wanted) else tensor.new_empty(0)
        for side, wanted in zip(sides, (rows, columns), strict=True)
        for level, tensor in enumerate(side)
    )


def best_of(matrix: Tensor, rows: str, columns: str) -> tuple[Tensor, ...]:
    nothing = matrix.new_empty(0), matrix.new_empty(0, dtype=torch.int64)
    sides = [
        nothing if wanted == "none" else matrix.max(dim)
        for wanted, dim in ((rows, -1), (columns, -2))
    ]
    return as_wanted(sides, rows, columns)


def empty_best(
    operands: list[Tensor], formula: str, rows: str, columns: str, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    *batch, height, width = row_shape(operands, formula)
    kinds = (dtype, torch.int64)
    sides = [
        [operands[0].new_empty((*batch, size), dtype=kind) for kind in kinds]
        for size in (height, width)
    ]
    return as_wanted(sides, rows, columns)


def best(
    operands: list[Tensor], formula: str, rows: str, columns: str, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    return best_of(forward(operands, formula, "none", dtype), rows, columns)
