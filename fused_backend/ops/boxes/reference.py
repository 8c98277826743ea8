"""Box formulas in plain torch ops: the CPU kernels, and the oracle for the CUDA ones."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.formula import UPSTREAM, evaluate, gradients
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._ranking import best_columns
from fused_backend.ops.boxes.operands import Operands

# What `box_best` finds along an axis: nothing, the maxima, or their positions too.
WANTED = ("none", "amax", "max")
# The requested results: the rows' values and positions, then the columns'.
Maxima = list[Tensor]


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


class Wanted(NamedTuple):
    """Which maxima of a matrix `m` are requested. The results come in the order of the fields."""

    rows: str
    columns: str
    dtype: torch.dtype
    band: Sequence[int] = ()  # if given, `m.triu(band[0]).tril(band[1])` takes the place of `m`
    ties: int = 0  # with -1 or -2, also `(m == m.amax(ties, keepdim=True)).any(-3 - ties)`
    if_empty: float | None = None  # the `amax` of no pairs, which is otherwise an error

    def among(self, sides: Sequence[Sequence[Tensor]]) -> Maxima:
        """Picks the requested results from the rows' (values, positions) and the columns'."""
        pairs = zip(sides, self[:2], strict=True)
        return [tensor for side, wanted in pairs for tensor in side[: WANTED.index(wanted)]]


def best_of(matrix: Tensor, wanted: Wanted) -> Maxima:
    matrix = matrix.triu(wanted.band[0]).tril(wanted.band[1]) if wanted.band else matrix

    def maxima(dim: int) -> Sequence[Tensor]:
        is_empty = wanted.if_empty is not None and not matrix.shape[dim]
        return [matrix.sum(dim).fill_(wanted.if_empty or 0)] if is_empty else matrix.max(dim)

    sides = [() if x == "none" else maxima(-1 - side) for side, x in enumerate(wanted[:2])]
    if not (dim := wanted.ties):
        return wanted.among(sides)
    return [*wanted.among(sides), (matrix == matrix.amax(dim, keepdim=True)).any(-3 - dim)]


def empty_best(operands: Operands, wanted: Wanted) -> Maxima:
    batch, new = operands.shape[:-2], operands.tensors[0].new_empty
    kinds = wanted.dtype, torch.int64
    sides = [[new((*batch, size), dtype=kind) for kind in kinds] for size in operands.shape[-2:]]
    marks = [new((*batch, operands.shape[wanted.ties]), dtype=torch.bool)] if wanted.ties else []
    return wanted.among(sides) + marks


def best(operands: Operands, wanted: Wanted) -> Maxima:
    return best_of(forward(operands.looked_up(), "none", wanted.dtype), wanted)


def empty_topk(operands: Operands, k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape, new = (*operands.shape[:-1], k), operands.tensors[0].new_empty
    return new(shape, dtype=torch.float32), new(shape, dtype=torch.int64)


def topk(operands: Operands, k: int, largest: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    matrix = forward(operands.looked_up(), "none", dtype).float()
    columns = best_columns(matrix, k, largest).contiguous()
    return matrix.gather(-1, columns), columns
