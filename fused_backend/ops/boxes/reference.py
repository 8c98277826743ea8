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
Maxima = list[Tensor]  # values and positions, as far as they are wanted: of rows, then of columns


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
    pairs = zip(sides, (rows, columns), strict=True)
    return [tensor for side, wanted in pairs for tensor in side[: WANTED.index(wanted)]]


def best_of(matrix: Tensor, rows: str, columns: str, band: list[int]) -> Maxima:
    matrix = matrix.triu(band[0]).tril(band[1]) if band else matrix
    sides = [() if x == "none" else matrix.max(dim) for x, dim in ((rows, -1), (columns, -2))]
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
    return best_of(forward(operands.looked_up(), "none", dtype), rows, columns, band)


def empty_topk(operands: Operands, k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape, new = (*operands.shape[:-1], k), operands.tensors[0].new_empty
    return new(shape, dtype=torch.float32), new(shape, dtype=torch.int64)


def topk(operands: Operands, k: int, largest: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    matrix = forward(operands.looked_up(), "none", dtype).float()
    columns = best_columns(matrix, k, largest).contiguous()
    return matrix.gather(-1, columns), columns
