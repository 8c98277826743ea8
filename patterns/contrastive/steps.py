"""What becomes of a matrix of logits as the program scales, masks, joins and reshapes it.

A step takes the op's value and the matrix of its argument, and raises `Refused` if the result is
no such matrix.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Scalar, scaling
from fused_backend.graph.lift import is_cast, plain_number, selecting_mask
from fused_backend.graph.sizes import is_one, known, product, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.views import RESHAPES, Along, Axis, Load, view_map
from fused_backend.ops._library import FLOATS
from fused_backend.patterns.contrastive.blocks import Block, Product, Refused, Stored
from fused_backend.patterns.contrastive.masks import Marks, constant, counts_up, marks
from fused_backend.patterns.contrastive.matrix import Matrix


def step(value: Value, source: Value, matrices: Mapping[Value, Matrix]) -> Matrix:
    """The matrix that `value` makes from that of `source`, one of its arguments."""
    matrix = matrices[source]
    if value.dtype not in FLOATS:
        raise Refused
    if value.name == "cat":
        return _cat(value, matrices)
    if matrix.dim < 0:
        return _regain_rows(value, matrix)
    if value.name in _POINTWISE:
        if not same_shape(value.shape, source.shape) or value.inputs.count(source) > 1:
            raise Refused
        return _POINTWISE[value.name](value, source, matrix)
    if source is not value.inputs[0]:
        raise Refused
    if value.name in ("_log_softmax", "_softmax"):
        return replace(
            matrix.along(value["dim"]).log_softmax(), exponential=value.name == "_softmax"
        )
    if value.name in ("index", "masked_select"):
        return _drop_marked(value, matrix)
    return _view(value, matrix)


def marked_columns(mask: Any, matrix: Matrix) -> tuple[Call, Marks]:
    """The column that a mask of the matrix's shape marks in each row."""
    found = marks(mask) if isinstance(mask, Value) else None
    if not found or [*map(size_hint, mask.shape)] != [*map(size_hint, matrix.shape)]:
        raise Refused
    if matrix.dim != 1 and not (same(found.offset, 0) and same(*matrix.shape)):
        raise Refused
    return found.columns(matrix.shape[0], matrix.shape[1], next(iter(matrix.sources)).device), found


def _unchanged(value: Value, source: Value, matrix: Matrix) -> Matrix:
    """A cast that keeps the precision of the operands. Any other is meant to round."""
    operands = {block.dtype for block in matrix.blocks if isinstance(block, Product)}
    if not is_cast(value) or not (value.dtype == torch.float32 or operands == {value.dtype}):
        raise Refused
    return matrix


def _scale(value: Value, source: Value, matrix: Matrix) -> Matrix:
    scaled = scaling(value)
    if scaled and scaled[0] is source:
        return matrix.times(scaled[1])
    if not matrix.exponential or value.name == "neg" or value.get("rounding_mode"):
        raise Refused
    other = _other(value, source)
    if value.name == "mul":
        columns, found = marked_columns(other, matrix)
        if (found.on, found.off) != (0, 1):
            raise Refused
        # Zero times an exponential that overflows is NaN.
        return _exclude(
            matrix, columns, (matrix.only.computed_at(columns).detach().exp() * 0).log()
        )
    total = Load.whole(value).broadcast(other).resolved() if isinstance(other, Value) else None
    if (
        not total
        or source is not value.args[0]
        or total.value.name != "sum"
        or total.value.args[0] is not source
    ):
        raise Refused
    matrix, totals = _by_row(value, other, matrix)
    return matrix.shifted(-totals.log())


def _add(value: Value, source: Value, matrix: Matrix) -> Matrix:
    other, alpha = _other(value, source), plain_number(value["alpha"])
    if matrix.exponential or alpha is None:
        raise Refused
    signs = (1, alpha) if value.name == "add" else (1, -alpha)
    own, sign = signs if (source is value.args[0]) != (value.name == "rsub") else signs[::-1]
    if own != 1:
        matrix = matrix.times(Scalar(own))
    if scalar := Scalar.of(other, value):
        ones = Call(torch.ones, (matrix.rows,), dtype=torch.float32, device=value.device)
        return matrix.shifted((scalar * Scalar(sign)).times(ones))
    load = Load.whole(value).broadcast(other).resolved()
    if load.axes == [Axis(matrix.dim)] and not _is_statistic_of(load.value, source):
        return matrix.with_only(
            lambda logits: logits.plus(load.arranged(load.axes[:]).float() * sign)
        )
    if len(load.axes) < len(Load.whole(value).axes):
        matrix, shift = _by_row(value, other, matrix)
        return matrix.shifted(shift * sign)
    columns, found = marked_columns(other, matrix)
    if found.off != 0 or matrix.only.excluded:
        raise Refused
    added = sign * found.on
    return _exclude(
        matrix.plain,
        columns,
        None if added == -math.inf else matrix.only.computed_at(columns) + added,
    )


def _is_statistic_of(value: Value, logits: Value) -> bool:
    """Whether `value` is, say, the logits' maximum, and so a shift and not a bias."""
    for _ in range(4):
        if not value.name or len(value.inputs) != 1:
            return False
        if (value := value.inputs[0]) is logits:
            return True
    return False


def _by_row(value: Value, other: Value, matrix: Matrix) -> tuple[Matrix, Call]:
    """The matrix, turned so that `other` has one number for each of its rows, and those numbers."""
    load = Load.whole(value).broadcast(other).resolved()
    if Axis(matrix.dim) in load.axes:
        matrix = matrix.along(next(a.number for a in Load.whole(value).axes if a not in load.axes))
    axes: list[Axis | None] = [Axis(dim) for dim in range(value.ndim) if dim != matrix.dim]
    return matrix, load.arranged(axes).float().expand(matrix.row_shape).reshape(-1)


def _filled(value: Value, source: Value, matrix: Matrix) -> tuple[Call, Any]:
    """The column that is overwritten in each row, and what with."""
    if value.name == "where":
        if source is value["self"]:
            return _chosen(value["condition"], matrix, False), value["other"]
        return _chosen(value["condition"], matrix, True), value["self"]
    if source is not value["self"] or value.ndim != 2 or value.get("accumulate"):
        raise Refused
    if value.name == "masked_fill":
        return _chosen(value["mask"], matrix, True), value["value"]
    if value.name == "index_put" and (mask := selecting_mask(value)):
        return _chosen(mask, matrix, True), value["values"]
    if value.name == "index_put":  # logits[arange(n), arange(n)] = ...
        indices = [index for index in value["indices"] if index and index.ndim == 1]
        if len(indices) != 2 or not all(
            counts_up(x) and same(x.shape[0], matrix.rows) for x in indices
        ):
            raise Refused
    if not known(matrix.rows <= matrix.shape[matrix.dim]):
        raise Refused
    return matrix.only.diagonal, value["values" if value.name == "index_put" else "value"]


def _chosen(mask: Value, matrix: Matrix, truth: bool) -> Call:
    columns, found = marked_columns(mask, matrix)
    if (bool(found.on), bool(found.off)) != (truth, not truth):
        raise Refused
    return columns


def _fill(value: Value, source: Value, matrix: Matrix) -> Matrix:
    columns, filler = _filled(value, source, matrix)
    number = constant(filler) if isinstance(filler, Value) else plain_number(filler)
    if number is None or matrix.shift or (matrix.exponential and number != 0):
        raise Refused
    number = torch.tensor(number, dtype=torch.float64, device="cpu").to(value.dtype).item()
    if matrix.exponential or number == -math.inf:
        return _exclude(matrix, columns, None)
    return _exclude(
        matrix,
        columns,
        Call(torch.full, (matrix.rows,), number, dtype=torch.float32, device=value.device),
    )


def _exclude(matrix: Matrix, columns: Call, fill: Call | None) -> Matrix:
    return matrix.with_only(lambda logits: logits.without(columns, fill))


def _tanh(value: Value, source: Value, matrix: Matrix) -> Matrix:
    return replace(matrix, blocks=tuple(block.tanh() for block in matrix.plain.blocks))


def _exp_or_log(value: Value, source: Value, matrix: Matrix) -> Matrix:
    if matrix.exponential != (value.name == "log"):
        raise Refused
    return replace(matrix, exponential=value.name == "exp")


def _other(value: Value, source: Value) -> Any:
    return value.args[source is value.args[0]]


_POINTWISE: dict[str, Callable[[Value, Value, Matrix], Matrix]] = {
    "_to_copy": _unchanged,
    "tanh": _tanh,
    **dict.fromkeys(("mul", "div", "neg"), _scale),
    **dict.fromkeys(("add", "sub", "rsub"), _add),
    **dict.fromkeys(("masked_fill", "where", "fill_diagonal", "index_put"), _fill),
    **dict.fromkeys(("exp", "log"), _exp_or_log),
}


def _cat(value: Value, matrices: Mapping[Value, Matrix]) -> Matrix:
    dim, blocks, joined = value["dim"] % value.ndim, list[Block](), []
    for piece in value["tensors"]:
        if piece.ndim != value.ndim:
            raise Refused
        if piece in matrices:
            if matrices[piece].dim < 0 or (matrices[piece].detached and value.tracked):
                raise Refused
            joined.append(matrices[piece].along(dim).plain)
            blocks += joined[-1].blocks
        else:
            entries = Call.of(piece)
            if (piece.ndim, dim) != (2, 1):
                entries = entries.movedim(dim, -1).unsqueeze(0).flatten(0, -2)
            blocks.append(Stored(entries.float(), piece.shape[dim]))
    return Matrix(tuple(blocks), value.shape, dim, frozenset().union(*(m.sources for m in joined)))


def _drop_marked(value: Value, matrix: Matrix) -> Matrix:
    """`logits[~eye]` is flat, which a negative `dim` stands for, until it gets its rows back."""
    columns, found = marked_columns(selecting_mask(value), matrix := matrix.along(1))
    if found.on or not found.off or matrix.only.excluded:
        raise Refused
    dropped = matrix.with_only(lambda logits: replace(logits, excluded=columns, dropped=True))
    return replace(dropped, dim=-1)


def _regain_rows(value: Value, matrix: Matrix) -> Matrix:
    rows = matrix.shape[0]
    if value.name not in RESHAPES or value.ndim != 2 or not same(value.shape[0], rows):
        raise Refused
    return replace(matrix, shape=(rows, matrix.shape[1] - 1), dim=1)


def _view(value: Value, matrix: Matrix) -> Matrix:
    if value.name in RESHAPES and value.dtype == value.args[0].dtype:
        before, width = product(matrix.shape[: matrix.dim]), matrix.shape[matrix.dim]
        for dim, size in enumerate(value.shape):
            if same(size, width) and same(product(value.shape[:dim]), before):
                return replace(matrix, shape=value.shape, dim=dim)
    if value.name in ("alias", "detach", "clone"):
        return matrix
    dims = view_map(value)
    if not dims or not isinstance(columns := dims[matrix.dim], Along):
        raise Refused
    moved = [dim.dim for dim in dims if isinstance(dim, Along)]
    if sorted(moved) != [
        dim for dim, size in enumerate(value.shape) if dim in moved or not is_one(size)
    ]:
        raise Refused  # a diagonal, or an expansion
    result = replace(matrix, shape=value.shape, dim=columns.dim)
    if not columns.whole:
        result = _some_columns(result, columns)
    rows = [
        (dim, size)
        for dim, size in zip(dims, matrix.shape, strict=True)
        if dim is not columns and not is_one(size)
    ]
    order = [dim.dim for dim, _ in rows if isinstance(dim, Along) and dim.whole]
    return (
        result
        if order == sorted(order) and len(order) == len(rows)
        else _some_rows(value, matrix, result)
    )


def _some_columns(matrix: Matrix, columns: Along) -> Matrix:
    logits, width = matrix.only, matrix.shape[matrix.dim]
    if logits.excluded or columns.step != 1 or is_one(width):
        raise Refused
    b, bias = (
        logits.b.narrow(-2, columns.start, width),
        logits.bias and logits.bias.narrow(0, columns.start, width),
    )
    return matrix.with_only(lambda logits: replace(logits, b=b, bias=bias, n=width))


def _some_rows(value: Value, before: Matrix, after: Matrix) -> Matrix:
    """The view is applied to the left operand, whose vectors stand where the columns did."""
    logits = before.only
    if logits.excluded or logits.per_query or before.shift or value.op is None:
        raise Refused
    a = logits.a.reshape(*before.row_shape, logits.d).movedim(-1, before.dim)
    a = Call(value.op, a, *value.args[1:], **value.kwargs)
    if value.output is not None:
        a = a.item_at(value.output)
    a = a.movedim(after.dim, -1).unsqueeze(0).flatten(0, -2)
    return after.with_only(lambda logits: replace(logits, a=a, m=after.rows))
