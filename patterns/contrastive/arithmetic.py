"""The steps (see steps.py) that scale, shift, cap and mask a matrix of logits."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Scalar, scaling
from fused_backend.graph.sizes import known, same
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_cast, plain_number, rounded, selecting_mask
from fused_backend.graph.views import Axis, Load
from fused_backend.patterns.contrastive.masks import (
    Marks,
    constant,
    counts_up,
    marks,
    one_hot_labels,
)
from fused_backend.patterns.contrastive.matrix import Matrix
from fused_backend.patterns.contrastive.refusals import (
    AFTER_EXP,
    AFTER_ONE_HOT,
    NO_SUCH_MASK,
    ONE_MASK,
    TOO_MANY_ROWS,
    Refused,
)

_LONGEST_STATISTIC = 12  # in ops, views included
_STATISTICS = (
    *("amax", "amin", "max", "min", "mean", "logsumexp", "gather", "index", "diagonal"),
    *("neg", "clone", "detach", "view", "_unsafe_view", "slice"),
)


def marked_columns(mask: Any, matrix: Matrix) -> tuple[Call, Marks]:
    """The column that a mask of the matrix's shape marks in each row."""
    found = marks(mask) if isinstance(mask, Value) else None
    if not found or [*map(size_hint, mask.shape)] != [*map(size_hint, matrix.shape)]:
        raise Refused(NO_SUCH_MASK)
    if matrix.dim != 1 and not (same(found.offset, 0) and same(*matrix.shape)):
        raise Refused(NO_SUCH_MASK)
    return found.columns(matrix.shape[0], matrix.shape[1], matrix.device), found


def _unchanged(value: Value, source: Value, matrix: Matrix) -> Matrix:
    """A cast that keeps the precision of the operands. Any other is meant to round."""
    operands = {logits.dtype for logits in matrix.products}
    if not is_cast(value) or not (value.dtype == torch.float32 or operands == {value.dtype}):
        raise Refused("it rounds them to another precision than that of the operands")
    return matrix


def _scale(value: Value, source: Value, matrix: Matrix) -> Matrix:
    scaled = scaling(value)
    if scaled and scaled[0] is source:
        return matrix.times(scaled[1])
    other = _other(value, source)
    if matrix.chosen:
        raise Refused(AFTER_ONE_HOT)
    if not isinstance(other, Value) or value.get("rounding_mode"):
        raise Refused(
            "the factor is infinite, or the division is rounded or has them as its divisor"
        )
    if value.name == "div":
        if not matrix.exponential or source is not value.args[0] or not _is_sum_of(other, source):
            raise Refused("a divisor must be a single number, or the sum of their exponentials")
        matrix, totals = _by_row(value, other, matrix)
        # This needs the sum to be a normal float32. If it is not, eager's row is 0, inf or NaN.
        return matrix.shifted(-totals.log(), may_absorb=False)
    if not matrix.exponential:
        # Zero times -inf is NaN, and so is the whole of a normalised row that has any other NaN.
        # `Matrix.total` sees the first in the operands, and so needs the product not to overflow.
        if not matrix.normalised:
            raise Refused("a factor must be a single number, the same for all of them")
        return replace(matrix, chosen=hot_columns(other, matrix))
    columns, found = marked_columns(other, matrix)
    if (found.on, found.off) != (0, 1):
        raise Refused(NO_SUCH_MASK)
    # Zero times an exponential that overflows is NaN, and so is its gradient.
    masked = matrix.entry(matrix.only.computed_at(columns))
    return _exclude(matrix, columns, (masked - masked.detach()) - math.inf)


def hot_columns(mask: Value, matrix: Matrix) -> Call:
    """The column of the one 1 in each row of a mask that is otherwise 0."""
    fits = [*map(size_hint, mask.shape)] == [*map(size_hint, matrix.shape)]
    if fits and not marks(mask) and (labels := one_hot_labels(mask, matrix.dim)):
        return labels
    columns, found = marked_columns(mask, matrix)
    if (found.on, found.off) != (1, 0):
        raise Refused(NO_SUCH_MASK)
    return columns


def _is_sum_of(value: Value, exponentials: Value) -> bool:
    """Perhaps with an eps. Such a divisor is not negative, and so has a log."""
    value = Load.whole(value).resolved().value
    if value.name == "add" and (plain_number(value["other"]) or 0) > 0 and value["alpha"] == 1:
        value = Load.whole(value["self"]).resolved().value
    return value.name == "sum" and value.args[0] is exponentials


def _add(value: Value, source: Value, matrix: Matrix) -> Matrix:
    other, alpha = _other(value, source), plain_number(value["alpha"])
    if matrix.exponential:
        raise Refused(AFTER_EXP)
    if alpha is None:
        raise Refused("its alpha changes from call to call")
    signs = (1, alpha) if value.name == "add" else (1, -alpha)
    own, sign = signs if (source is value.args[0]) != (value.name == "rsub") else signs[::-1]
    if own != 1:
        matrix = matrix.times(Scalar(own))
    logits = {source, *matrix.sources}
    is_foreign = not (isinstance(other, Value) and _is_statistic_of(other, logits))
    if scalar := Scalar.of(other, value):
        return matrix.raised(scalar * Scalar(sign), may_absorb=is_foreign)
    load = Load.whole(value).broadcast(other).resolved()
    if load.axes == [Axis(matrix.dim)] and is_foreign:
        return matrix.with_only(lambda z: z.plus(load.arranged(load.axes).float() * sign))
    if len(load.axes) < len(Load.whole(value).axes):
        matrix, shift = _by_row(value, other, matrix)
        return matrix.shifted(shift * sign, may_absorb=is_foreign)
    # The zeros of a mask stay zeros under a finite factor, such as a margin that changes.
    scaled = None if marks(other) else scaling(other)
    mask, weight = scaled if scaled and not scaled[1].may_be_infinite else (other, Scalar())
    columns, found = marked_columns(mask, matrix)
    if found.off != 0 or matrix.only.excluded:
        raise Refused(ONE_MASK)
    # Also for -inf, which leaves NaN of a logit that is +inf or NaN.
    added = (weight * Scalar(sign * found.on)).as_tensor(value.device)
    return _exclude(matrix.plain, columns, matrix.only.computed_at(columns) + added)


def _is_statistic_of(value: Value, logits: set[Value]) -> bool:
    """Whether `value` is made from the logits alone, as their maximum or a label's logit is.

    Such a shift is taken to be no larger than they are, so that it absorbs none of them.
    """
    names: tuple[str, ...] = _STATISTICS
    for _ in range(_LONGEST_STATISTIC):
        if value.name == "log":  # of a sum of exponentials, perhaps with an eps
            names += ("log", "sum", "exp", "add")
        floats = [x for x in value.inputs if x.dtype.is_floating_point]
        is_copy = is_cast(value) or Load.whole(value).through_view()
        if len(floats) != 1 or not (is_copy or value.name in names):
            return False
        if (value := floats[0]) in logits:
            return True
    return False


def _by_row(value: Value, other: Value, matrix: Matrix) -> tuple[Matrix, Call]:
    """The matrix, turned so that `other` has one number for each of its rows, and those numbers."""
    load = Load.whole(value).broadcast(other).resolved()
    if Axis(matrix.dim) in load.axes:
        if not (others := [axis for axis in Load.whole(value).axes if axis not in load.axes]):
            raise Refused("it has another number for each entry")
        matrix = matrix.along(others[0].number)
    axes: list[Axis | None] = [Axis(dim) for dim in range(value.ndim) if dim != matrix.dim]
    return matrix, load.arranged(axes).float().expand(matrix.row_shape).reshape(-1)


def _filled(value: Value, source: Value, matrix: Matrix) -> tuple[Call, Any]:
    """The column that is overwritten in each row, and what with."""
    if value.name == "where":
        if source is value["self"]:
            return columns_where(value["condition"], matrix, False), value["other"]
        return columns_where(value["condition"], matrix, True), value["self"]
    if source is not value["self"] or value.ndim != 2 or value.get("accumulate"):
        raise Refused("only a matrix can be overwritten, and without accumulation")
    if value.name == "masked_fill":
        return columns_where(value["mask"], matrix, True), value["value"]
    if value.name == "index_put" and (mask := selecting_mask(value)):
        return columns_where(mask, matrix, True), value["values"]
    if value.name == "index_put":  # logits[arange(n), arange(n)] = ...
        indices = [index for index in value["indices"] if index and index.ndim == 1]
        are_rows = all(counts_up(x) and same(x.shape[0], matrix.rows) for x in indices)
        if len(indices) != 2 or not are_rows:
            raise Refused("an index may only overwrite their diagonal")
    if not known(matrix.rows <= matrix.width):
        raise Refused(TOO_MANY_ROWS)
    return matrix.only.diagonal, value["values" if value.name == "index_put" else "value"]


def columns_where(mask: Value, matrix: Matrix, truth: bool) -> Call:
    """The one column in each row at which a mask of booleans equals `truth`."""
    columns, found = marked_columns(mask, matrix)
    if (bool(found.on), bool(found.off)) != (truth, not truth):
        raise Refused(NO_SUCH_MASK)
    return columns


def _fill(value: Value, source: Value, matrix: Matrix) -> Matrix:
    columns, filler = _filled(value, source, matrix)
    number = constant(filler) if isinstance(filler, Value) else plain_number(filler)
    if matrix.shifts or (matrix.exponential and number != 0):
        raise Refused("a mask must come before any shift, and fill exponentials with zero")
    if number is not None:
        number = rounded(number, value.dtype)
        is_absent = matrix.exponential or number == -math.inf
        return _exclude(matrix, columns, None if is_absent else matrix.only.full(number))
    if not (scalar := Scalar.of(filler, value)):
        raise Refused("a mask must fill them with a single number")
    fill = scalar.as_tensor(value.device).to(value.dtype).float()
    return _exclude(matrix, columns, fill.expand(matrix.rows))


def _exclude(matrix: Matrix, columns: Call, fill: Call | None) -> Matrix:
    return matrix.with_only(lambda logits: logits.without(columns, fill))


def _tanh(value: Value, source: Value, matrix: Matrix) -> Matrix:
    if value.name == "tanh":
        return matrix.tanh()
    half = Scalar(0.5)  # a sigmoid
    return matrix.times(half).tanh().times(half).raised(half, may_absorb=False)


def _exp_or_log(value: Value, source: Value, matrix: Matrix) -> Matrix:
    """`log(exp(z))` is z, also where eager's exponential would underflow or overflow."""
    if matrix.exponential != (value.name == "log"):
        raise Refused("an exponential can only be taken once, and a log only of one")
    return replace(matrix.unnormalised, exponential=value.name == "exp")


def _other(value: Value, source: Value) -> Any:
    return value.args[source is value.args[0]]


POINTWISE: dict[str, Callable[[Value, Value, Matrix], Matrix]] = {
    "_to_copy": _unchanged,
    **dict.fromkeys(("tanh", "sigmoid"), _tanh),
    **dict.fromkeys(("mul", "div", "neg"), _scale),
    **dict.fromkeys(("add", "sub", "rsub"), _add),
    **dict.fromkeys(("masked_fill", "where", "fill_diagonal", "index_put"), _fill),
    **dict.fromkeys(("exp", "log"), _exp_or_log),
}
