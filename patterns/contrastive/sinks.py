"""The ops that reduce a matrix of logits to a number or two for each row.

A sink takes the op's value and the matrix of its first argument, and gives the call that computes
the same elements. It raises `Refused` if it cannot.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.composites import REDUCTIONS
from fused_backend.graph.sizes import is_one, known, product, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import plain_number, reduced_dims, selecting_mask
from fused_backend.graph.views import Along, At, is_rearrangement, view_map
from fused_backend.patterns.contrastive.arithmetic import columns_where, hot_columns
from fused_backend.patterns.contrastive.blocks import NO_LABEL, Product, Request
from fused_backend.patterns.contrastive.masks import constant, counts_up, marks
from fused_backend.patterns.contrastive.matrix import Labels, Matrix
from fused_backend.patterns.contrastive.refusals import (
    AFTER_EXP,
    AFTER_ONE_HOT,
    NO_SUCH_INDEX,
    TOO_MANY_ROWS,
    WITHOUT_ROWS,
    Refused,
)


def sink(value: Value, matrix: Matrix) -> Call:
    if matrix.dim < 0:
        raise Refused(WITHOUT_ROWS)
    if value.dtype == torch.float64:
        raise Refused(f"the kernels do not compute in {value.dtype}")
    if matrix.chosen and value.name not in ("sum", "mean"):
        raise Refused(AFTER_ONE_HOT)
    if is_rearrangement(value) and value.overwritten_by:
        raise Refused("the part that it takes is written to later")
    return SINKS[value.name](value, matrix)


def is_loss(value: Value, matrix: Matrix) -> bool:
    """Whether `value` completes a softmax loss, and not merely an argmax or an attention."""
    if value.name in ("sum", "mean") and not matrix.chosen:
        return matrix.exponential and not matrix.normalised
    has_row_shifts = bool(matrix.shifts) and not matrix.uniform
    return value.name in ("cross_entropy", "logsumexp") or has_row_shifts


def labels_of(value: Value, matrix: Matrix) -> Labels:
    if value.dtype not in (torch.int64, torch.int32) or value.numel_hint != size_hint(matrix.rows):
        raise Refused("it needs one integer label for each row")
    if (number := constant(value)) is not None:
        return int(number)
    if counts_up(value):
        return matrix.diagonal
    return Call.of(value).reshape(-1).to(matrix.device, torch.int64)


def _reduced(value: Value, matrix: Matrix) -> Matrix:
    if len(dims := reduced_dims(value)) != 1:
        raise Refused("it reduces several dimensions at once")
    return matrix.reduced_along(dims[0])


def _logsumexp(value: Value, matrix: Matrix) -> Call:
    if matrix.exponential:
        raise Refused(AFTER_EXP)
    return _reduced(value, matrix).logsumexp()


def _sum(value: Value, matrix: Matrix) -> Call:
    if not value.dtype.is_floating_point:
        raise Refused("their sum is taken as an integer")
    dims = reduced_dims(value)
    if matrix.dim not in dims:
        matrix = _reduced(value, matrix)
    total = matrix.total()
    if others := [dim - (dim > matrix.dim) for dim in dims if dim != matrix.dim]:
        total = total.reshape(matrix.row_shape).sum(others)
    return total / product(matrix.shape[dim] for dim in dims) if value.name == "mean" else total


def _maximum(value: Value, matrix: Matrix) -> Call:
    shares_among_ties = value.output is None and value.tracked  # amax, and max with no dimension
    if shares_among_ties and (value.kept_by or any(user.tracked for user in value.users)):
        raise Refused("its gradient is shared among ties: use max(dim), or detach it")
    return _reduced(value, matrix).maximum()[value.dtype == torch.int64]


def _cross_entropy(value: Value, matrix: Matrix) -> Call:
    smoothing, ignored = plain_number(value.get("label_smoothing") or 0), value["ignore_index"]
    if smoothing is None or value.output or matrix.exponential:
        raise Refused(
            "the loss smooths labels by a number that changes, or is taken of exponentials"
        )
    matrix = matrix.reduced_along(len(matrix.shape) > 1)
    if value.name == "cross_entropy":
        matrix = matrix.log_softmax()
    if value["target"].dtype.is_floating_point:
        # Probabilities that are an identity matrix. With any others, the loss needs every logit.
        if value["weight"] or not marks(value["target"]):
            raise Refused("the loss has soft labels")
        loss = _hard_label_loss(value, matrix, hot_columns(value["target"], matrix), -1, smoothing)
        zeros = matrix.nan_unless_finite()
        return loss + (zeros if REDUCTIONS[value["reduction"]] == "none" else zeros.sum())
    labels = labels_of(value["target"], matrix)
    if (number := plain_number(ignored)) is not None:
        return _hard_label_loss(value, matrix, labels, int(number), smoothing)
    labels = matrix.for_each_row(labels)  # an `ignore_index` that changes is applied to the labels
    labels = labels.masked_fill(labels.eq(ignored), NO_LABEL)
    return _hard_label_loss(value, matrix, labels, NO_LABEL, smoothing)


def _hard_label_loss(
    loss: Value, matrix: Matrix, labels: Labels, ignored: int, smoothing: float
) -> Call:
    reduction, weight, logits = REDUCTIONS[loss["reduction"]], loss["weight"], matrix.blocks[0]
    by_parts = _nll_loss(matrix, labels, weight, ignored, reduction)
    is_one_op = matrix.normalised and len(matrix.shifts) == 2 and len(matrix.blocks) == 1
    if is_one_op and isinstance(logits, Product) and not (weight or logits.fill or logits.dropped):
        labels, smoothing = matrix.for_each_row(labels), float(smoothing)
        request = Request("cross_entropy", logits, labels, by_parts, ignored, smoothing, reduction)
        return request.answer()
    if smoothing:
        raise Refused(
            "the loss smooths labels beside class weights, a mask, a shift or joined blocks"
        )
    return by_parts


def _nll_loss(
    matrix: Matrix, labels: Labels, weight: Value | None, ignored: int, reduction: str
) -> Call:
    is_diagonal = labels is matrix.diagonal
    all_count = labels != ignored if isinstance(labels, int) else is_diagonal and ignored < 0
    if all_count and not weight:
        losses = -matrix.pick(labels)
        return losses if reduction == "none" else Call(reduction, losses)
    labels = matrix.for_each_row(labels)
    counted = labels.ne(ignored)
    losses, shares = -matrix.pick(labels.where(counted, NO_LABEL)), counted
    if weight:
        weights = Call.of(weight).detach().index_select(0, labels.where(counted, 0))
        shares = weights.float().where(counted, 0)
        losses = losses * shares
    losses = losses.where(counted, 0)
    if reduction == "none":
        return losses
    return losses.sum() / shares.sum() if reduction == "mean" else losses.sum()


def _gather(value: Value, matrix: Matrix) -> Call:
    matrix, index = matrix.along(value["dim"]), value["index"]
    one_column = (*matrix.shape[: matrix.dim], 1, *matrix.shape[matrix.dim + 1 :])
    if not same_shape(index.shape, one_column):
        raise Refused("it must gather one entry from each row")
    return matrix.pick(labels_of(index, matrix))


def _column(value: Value, matrix: Matrix) -> Call:
    """`logits[:, 0]` or `logits[:, :1]`"""
    if (dims := view_map(value)) and value["dim"] % len(dims) == matrix.dim:
        at = dims[matrix.dim]
        column = at.position if isinstance(at, At) else at.start
        if isinstance(column, int) and (isinstance(at, At) or is_one(value.shape[at.dim])):
            return matrix.pick(column)
    raise Refused("only a single column at a constant position can be taken out")


def _diagonal(value: Value, matrix: Matrix) -> Call:
    dims = view_map(value)
    if not dims or len(dims) != 2:
        raise Refused("only the diagonal of a matrix can be taken")
    rows, columns = dims[1 - matrix.dim], dims[matrix.dim]
    assert isinstance(rows, Along) and isinstance(columns, Along)
    if rows.whole and same(columns.start, 0):
        return matrix.pick(matrix.diagonal)
    labels = matrix.diagonal + (columns.start - rows.start)
    inside = labels.ge(0).logical_and(labels.lt(matrix.width))
    return matrix.pick(labels.where(inside, NO_LABEL)).narrow(0, rows.start, value.shape[0])


def _trace(value: Value, matrix: Matrix) -> Call:
    if not known(matrix.rows <= matrix.width):
        raise Refused(TOO_MANY_ROWS)
    return matrix.pick(matrix.diagonal).sum()


def _entries(matrix: Matrix, rows: Value, columns: Value) -> Call:
    """Any pairs of a row and a column, straight from the operands."""
    logits = matrix.only
    if logits.excluded or logits.per_query or not same(rows.shape[0], columns.shape[0]):
        raise Refused("pairs of a row and a column must be chosen before any mask")
    at = [Call.of(x).to(matrix.device) for x in (rows, columns)]
    at = [(x + size).where(x.lt(0), x) for x, size in zip(at, (logits.m, logits.n), strict=True)]
    entries = replace(logits, a=logits.a.index_select(0, at[0]), m=rows.shape[0]).computed_at(at[1])
    return matrix.entry(entries, at[0])


def _index(value: Value, matrix: Matrix) -> Call:
    """`logits[eye]` or `logits[arange(n), labels]`"""
    if len(matrix.shape) != 2:
        raise Refused(NO_SUCH_INDEX)
    if mask := selecting_mask(value):
        matrix = matrix.along(1)
        return matrix.pick(columns_where(mask, matrix, True))
    indices = value.get("indices") or []
    are_lists = all(x and x.ndim == 1 and x.dtype not in (torch.bool, torch.uint8) for x in indices)
    if len(indices) != 2 or not are_lists:
        raise Refused(NO_SUCH_INDEX)
    rows, columns = indices[1 - matrix.dim], indices[matrix.dim]
    if not counts_up(rows) or not same(rows.shape[0], matrix.rows):
        return _entries(matrix, rows, columns)
    labels = labels_of(columns, matrix)
    if isinstance(labels, int):
        if labels < 0:
            raise Refused("a constant index must not be negative")
    elif labels is not matrix.diagonal:
        labels = (labels + matrix.width).where(labels.lt(0), labels)
    return matrix.pick(labels)


SINKS: dict[str, Callable[[Value, Matrix], Call]] = {
    "logsumexp": _logsumexp,
    **dict.fromkeys(("sum", "mean"), _sum),
    "trace": _trace,
    "gather": _gather,
    **dict.fromkeys(("argmax", "max", "amax"), _maximum),
    **dict.fromkeys(("cross_entropy", "nll_loss_forward", "nll_loss2d_forward"), _cross_entropy),
    **dict.fromkeys(("select", "slice"), _column),
    **dict.fromkeys(("diagonal", "diagonal_copy"), _diagonal),
    **dict.fromkeys(("index", "masked_select"), _index),
}
