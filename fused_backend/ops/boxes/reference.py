"""Box formulas in plain torch ops: the CPU kernels, and the oracle for the CUDA ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.formula import UPSTREAM, evaluate, gradients
from fused_backend.ops._library import arithmetic_dtype
from fused_backend.ops._ranking import best_columns
from fused_backend.ops.boxes.operands import Operands

# What `box_best` finds along an axis: nothing, the maxima, or their positions too.
WANTED = ("none", "amax", "max")
Maxima = tuple[Tensor, ...]  # the values and positions for the rows, and then for the columns


def empty_result(operands: Operands, reduction: str, dtype: torch.dtype) -> Tensor:
    return operands.tensors[0].new_empty(operands.shape if reduction == "none" else (), dtype=dtype)


def empty_gradients(operands: Operands, _: str, trained: list[int], grad: Tensor) -> list[Tensor]:
    return [operands.tensors[n].new_empty(operands.tensors[n].shape) for n in trained]


def forward(operands: Operands, reduction: str, dtype: torch.dtype) -> Tensor:
    used, tensors = operands.used, operands.tensors
    wide = arithmetic_dtype(*(t.dtype for t in tensors))
    (values,) = evaluate([used.root], used.inputs(tensors), wide)
    if reduction != "none":
        values = values.sum() if reduction == "sum" else values.mean()
    return empty_result(operands, reduction, dtype).copy_(values)


def backward(operands: Operands, reduction: str, trained: list[int], grad: Tensor) -> list[Tensor]:
    used, tensors, shape = operands.used, operands.tensors, operands.shape
    wide = arithmetic_dtype(*(t.dtype for t in tensors))
    upstream = (grad.to(wide) / (shape.numel() if reduction == "mean" else 1)).expand(shape)
    derived = gradients(used.root, tuple(trained))
    values = evaluate(derived.values(), used.inputs(tensors) | {UPSTREAM: upstream}, wide)
    results = [t.new_zeros(t.shape) for t in tensors]
    targets = used.inputs(results)
    for name, value in zip(derived, values, strict=True):
        targets[name].copy_(value.expand(shape).sum_to_size(targets[name].shape))
    return [results[n] for n in trained]


def as_wanted(sides: Sequence[Sequence[Tensor]], rows: str, columns: str) -> Maxima:
    """The values and positions for the rows and for the columns, less what was not asked for."""
    return tuple(
        tensor if level < WANTED.index(wanted) else tensor.new_empty(0)
        for side, wanted in zip(sides, (rows, columns), strict=True)
        for level, tensor in enumerate(side)
    )


def best_of(matrix: Tensor, rows: str, columns: str, band: list[int]) -> Maxima:
    matrix = matrix.triu(band[0]).tril(band[1]) if band else matrix
    nothing = matrix.new_empty(0), matrix.new_empty(0, dtype=torch.int64)
    sides = [
        nothing if wanted == "none" else matrix.max(dim)
        for wanted, dim in ((rows, -1), (columns, -2))
    ]
    return as_wanted(sides, rows, columns)


def empty_best(
    operands: Operands, rows: str, columns: str, dtype: torch.dtype, _: list[int]
) -> Maxima:
    *batch, height, width = operands.shape
    kinds = (dtype, torch.int64)
    sides = [
        [operands.tensors[0].new_empty((*batch, size), dtype=kind) for kind in kinds]
        for size in (height, width)
    ]
    return as_wanted(sides, rows, columns)


def best(
    operands: Operands, rows: str, columns: str, dtype: torch.dtype, band: list[int]
) -> Maxima:
    return best_of(forward(operands, "none", dtype), rows, columns, band)


def empty_topk(operands: Operands, k: int, *_: object) -> Maxima:
    shape, new = (*operands.shape[:-1], k), operands.tensors[0].new_empty
    return new(shape, dtype=torch.float32), new(shape, dtype=torch.int64)


def topk(operands: Operands, k: int, largest: bool, dtype: torch.dtype) -> Maxima:
    matrix = forward(operands, "none", dtype).float()
    columns = best_columns(matrix, k, largest).contiguous()
    return matrix.gather(-1, columns), columns
