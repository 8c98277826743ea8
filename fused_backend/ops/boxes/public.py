"""The schemas of the box ops, the checks of their arguments, and their autograd."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.ops._autograd import first_order_only, needs_grad
from fused_backend.ops._checks import check_floats
from fused_backend.ops._library import define_gathered, define_public, public_op
from fused_backend.ops.boxes import launch, reference
from fused_backend.ops.boxes.operands import Operands
from fused_backend.ops.boxes.signature import MAX_LANES, signature


def _gather(tensors: list[Tensor], formula: str, *others: Any) -> tuple[Any, ...]:
    return Operands(tensors, formula), *others


_forward = define_gathered(
    "_box_overlap(Tensor[] operands, str formula, str reduction, ScalarType dtype) -> Tensor",
    _gather,
    cpu=reference.forward,
    results=reference.empty_result,
    steps=launch.forward,
)
_backward = define_gathered(
    "_box_overlap_backward(Tensor grad, Tensor[] operands, str formula, str reduction,"
    " int[] trained) -> Tensor[]",
    lambda grad, *others: (*_gather(*others), grad),
    cpu=reference.backward,
    results=reference.empty_gradients,
    steps=launch.backward,
)


_OPERANDS = "Tensor[] operands, str formula, int[] tables"
_BEST_SCHEMA = (
    f"({_OPERANDS}, str rows, str columns, ScalarType dtype, int[] band, int ties,"
    " float? if_empty) -> Tensor[]"
)
_TOPK_SCHEMA = f"({_OPERANDS}, SymInt k, bool largest, ScalarType dtype) -> (Tensor, Tensor)"
_best = define_gathered(
    f"_box_best{_BEST_SCHEMA}",
    lambda tensors, formula, tables, *x: (Operands(tensors, formula, tables), reference.Wanted(*x)),
    cpu=reference.best,
    results=reference.empty_best,
    steps=launch.best,
)
_topk = define_gathered(
    f"_box_ranks{_TOPK_SCHEMA}",
    lambda tensors, formula, tables, *x: (Operands(tensors, formula, tables), *x),
    cpu=reference.topk,
    results=reference.empty_topk,
    steps=launch.topk,
)


class _BoxOverlap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, formula: str, reduction: str, dtype: torch.dtype, *operands: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.formula, ctx.reduction = formula, reduction
        return _forward(operands, formula, reduction, dtype)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        trained = [number for number, need in enumerate(needed) if need]
        found = iter(_backward(grad, ctx.saved_tensors, ctx.formula, ctx.reduction, trained))
        return None, None, None, *(next(found) if need else None for need in needed)


def _check(
    operands: Sequence[Tensor], formula: str, dtype: torch.dtype | None, tables: Sequence[int] = ()
) -> torch.dtype:
    """Checks the arguments, and returns the result's dtype."""
    lanes = signature(formula, (*tables,)).lanes
    if len(operands) != len(lanes):
        raise ValueError(
            f"box_overlap: the formula uses {len(lanes)} operands, not {len(operands)}"
        )
    check_floats("box_overlap", dtype, **{f"operands[{n}]": t for n, t in enumerate(operands)})
    for number, (operand, least) in enumerate(zip(operands, lanes, strict=True)):
        has_lanes = least and number not in tables
        if has_lanes and not (operand.ndim and least <= operand.shape[-1] <= MAX_LANES):
            raise ValueError(
                f"box_overlap: the last dimension of operands[{number}] must have {least} to"
                f" {MAX_LANES} elements, but its shape is {list(operand.shape)}"
            )
    return dtype or functools.reduce(torch.promote_types, (t.dtype for t in operands))


@public_op
def box_overlap(
    operands: Sequence[Tensor],
    formula: str,
    reduction: str = "none",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Evaluates `formula` for each row in float32, and reduces by "none", "sum" or "mean".

    `x1[2]` is `operands[1][..., 2]`, and `x1` is `operands[1]` itself; these broadcast together.
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(
            f"box_overlap: reduction must be 'none', 'sum' or 'mean', not {reduction!r}"
        )
    dtype = _check(operands, formula, dtype)
    if needs_grad(*operands):
        return _BoxOverlap.apply(formula, reduction, dtype, *operands)
    return _forward(operands, formula, reduction, dtype)


@public_op
def box_best(
    operands: Sequence[Tensor],
    formula: str,
    rows: str = "max",
    columns: str = "max",
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(*m.max(-1), *m.max(-2))` of `m = box_overlap(operands, formula)`, which is never stored.

    `rows` and `columns` say what to compute for each row and for each column: "max" (values and
    indices), "amax" (values alone) or "none". Results that were not requested are empty tensors.
    There is no gradient.
    """
    dtype = _check(operands, formula, dtype)
    found = iter(_maxima(operands, formula, [], rows, columns, dtype, [], 0, None))
    first, second, third, fourth = (
        next(found)
        if level < reference.WANTED.index(wanted)
        else operands[0].new_empty(0, dtype=own)
        for wanted in (rows, columns)
        for level, own in enumerate((dtype, torch.int64))
    )
    return first, second, third, fourth


def _maxima(
    operands: Sequence[Tensor],
    formula: str,
    tables: list[int],
    rows: str,
    columns: str,
    dtype: torch.dtype,
    band: list[int],
    ties: int,
    if_empty: float | None,
) -> list[Tensor]:
    """Checks the query and runs it. The operands must have passed `_check`."""
    shape = signature(formula, (*tables,)).row_shape(operands)
    if len(shape) < 2:
        raise ValueError("box_best: the operands must broadcast to rows and columns")
    for name, wanted, others in (("rows", rows, shape[-1]), ("columns", columns, shape[-2])):
        if wanted not in reference.WANTED:
            raise ValueError(f"box_best: {name} must be 'none', 'amax' or 'max', not {wanted!r}")
        if wanted == "max" or (wanted == "amax" and if_empty is None):
            check_value(others > 0, lambda name=name: f"box_best: the {name} are empty")  # type: ignore[misc]
    if needs_grad(*operands):
        raise ValueError("box_best has no gradient: detach the operands, or use box_overlap")
    if rows == columns == "none" and not ties:
        return []
    return _best(operands, formula, tables, rows, columns, dtype, band, ties, if_empty)


def _checked_maxima(
    operands: Sequence[Tensor], formula: str, tables: list[int], *query: Any
) -> list[Tensor]:
    _check(operands, formula, reference.Wanted(*query).dtype, tables)
    return _maxima(operands, formula, tables, *query)


def _checked_topk(
    operands: Sequence[Tensor],
    formula: str,
    tables: list[int],
    k: int,
    largest: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    _check(operands, formula, dtype, tables)
    n = signature(formula, (*tables,)).row_shape(operands)[-1]
    check_value(k >= 0, lambda: f"k must not be negative, but is {k}")
    check_value(k <= n, lambda: f"{n} pairs in a row are too few to pick {k}")
    return _topk(operands, formula, tables, k, largest, dtype)


# Only the backend calls these two ops; signature.py says what `tables` are. MAXIMA returns what
# `reference.Wanted` describes. TOPK is `m.topk(k, largest=largest)` of the formula's matrix `m`,
# with float32 values, and with ties broken by the column index.
MAXIMA = define_public(f"_box_maxima{_BEST_SCHEMA}", _checked_maxima)
TOPK = define_public(f"_box_topk{_TOPK_SCHEMA}", _checked_topk)
