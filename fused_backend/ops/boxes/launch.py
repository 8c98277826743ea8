"""Chooses a box op's kernels: the all-pairs ones if the operands allow, or else row by row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._ranking import MOST_K, select
from fused_backend.ops.boxes import pairs, reference, rows
from fused_backend.ops.boxes.operands import Operands
from fused_backend.ops.boxes.reference import Maxima, Wanted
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
    # `by_size` has the row kernel built too, since a data-dependent number of boxes may be 1 or 0.
    if (tiling := pairs.Tiling.of(operands, grad)) and by_size("all pairs", True):
        pairs.backward(plan, results, tiling, grad, divisor)
    else:
        rows.backward(plan, results, operands, grad, divisor)


def best(plan: Plan, out: Maxima, operands: Operands, wanted: Wanted) -> None:
    """Finds the maxima of rows or columns, and chooses the axis that is spread over the threads.

    That is the longer axis, or the one whose ties are marked. With a band, and maxima wanted for
    one axis only, each thread takes one of those maxima, which lets it skip the zeros.
    """
    skips = bool(wanted.band) and "none" in wanted[:2]
    swapped = wanted.columns == "none" if skips else operands.shape[-2] > operands.shape[-1]
    swapped = wanted.ties == -2 if wanted.ties else swapped
    width, merges = pairs.NARROW if skips else pairs.WIDE, wanted[not swapped] != "none"
    tiling = pairs.Tiling.of(operands, None, swapped, width, merges)
    if tiling and by_size("all pairs", True):
        pairs.best(plan, out, tiling, wanted)
    elif operands.used.tables:
        _by_reference(plan, out, reference.best, operands, wanted)
    else:
        plan.compute(out, reference.best_of, _stored(plan, operands, wanted.dtype), wanted)


def topk(
    plan: Plan, out: Sequence[Tensor], operands: Operands, k: int, largest: bool, dtype: torch.dtype
) -> None:
    values, _ = out
    if not values.numel():
        return
    tiling = pairs.Tiling.of(operands)
    if tiling and by_size("all pairs", k <= MOST_K):
        pairs.topk(plan, out, tiling, largest, dtype)
    elif operands.used.tables:
        _by_reference(plan, out, reference.topk, operands, k, largest, dtype)
    else:
        matrix = _stored(plan, operands, dtype).to(torch.float32)
        select(plan, matrix.view(-1, operands.shape[-1]), largest, [x.view(-1, k) for x in out])


def _by_reference(
    plan: Plan, out: Sequence[Tensor], search: Any, operands: Operands, *others: Any
) -> None:
    """Falls back to the torch reference, because rows.cu does not support lookup tables."""
    text = operands.formula, operands.used.tables
    plan.compute(out, lambda *x: search(Operands([*x], *text), *others), *operands.tensors)


def _stored(plan: Plan, operands: Operands, dtype: torch.dtype) -> Tensor:
    matrix = operands.tensors[0].new_empty(operands.shape, dtype=dtype)
    rows.forward(plan, matrix, operands, "none")
    return matrix
