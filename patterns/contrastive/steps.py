"""What becomes of a matrix of logits as the program scales, masks, joins and reshapes it.

A step takes the op's value and the matrix of its argument, and raises `Refused` if the result is
no such matrix.
"""

from collections.abc import Mapping
from dataclasses import replace

from fused_backend.graph.call import Call
from fused_backend.graph.sizes import is_one, product, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import selecting_mask
from fused_backend.graph.views import RESHAPES, Along, is_rearrangement, view_map
from fused_backend.ops._library import FLOATS
from fused_backend.patterns.contrastive.arithmetic import POINTWISE, marked_columns
from fused_backend.patterns.contrastive.blocks import Stored
from fused_backend.patterns.contrastive.matrix import Block, Matrix, Stacked
from fused_backend.patterns.contrastive.refusals import AFTER_ONE_HOT, WITHOUT_ROWS, Refused


def step(value: Value, source: Value, matrices: Mapping[Value, Matrix]) -> Matrix:
    """The matrix that `value` makes from that of `source`, one of its arguments."""
    matrix = matrices[source]
    if value.dtype not in FLOATS:
        raise Refused(f"the kernels do not compute in {value.dtype}")
    if matrix.chosen and value.name not in ("mul", "div", "neg"):
        raise Refused(AFTER_ONE_HOT)
    if value.name == "cat":
        return _cat(value, matrices)
    if matrix.dim < 0:
        return _regain_rows(value, matrix)
    if value.name in POINTWISE:
        if not same_shape(value.shape, source.shape) or value.inputs.count(source) > 1:
            raise Refused("they are broadcast, or meet themselves")
        return POINTWISE[value.name](value, source, matrix)
    if source is not value.inputs[0]:
        raise Refused("they are not the tensor that it works on")
    if value.name in ("_log_softmax", "_softmax"):
        normalised = matrix.reduced_along(value["dim"]).log_softmax()
        return replace(normalised, exponential=value.name == "_softmax")
    if value.name in ("index", "masked_select"):
        return _drop_marked(value, matrix)
    return _view(value, matrix)


def is_step(value: Value) -> bool:
    """Whether `step` follows such an op in some cases."""
    others = ("cat", "_log_softmax", "_softmax")
    return value.name in POINTWISE or value.name in others or is_rearrangement(value)


def _cat(value: Value, matrices: Mapping[Value, Matrix]) -> Matrix:
    dim, blocks = value["dim"] % value.ndim, list[Block]()
    if any(piece.numel_hint == 0 for piece in value["tensors"]):
        raise Refused("one of the pieces is empty")
    parts = [matrices[piece] for piece in value["tensors"] if piece in matrices]
    if any(part.dim < 0 or (part.detached and value.tracked) for part in parts):
        raise Refused("one of the pieces is detached, or has lost its rows to a boolean mask")
    sources = frozenset().union(*(part.sources for part in parts))
    if dim == 0 and len(parts) == len(value["tensors"]) > 1 and all(part.dim > 0 for part in parts):
        if len({part.dim for part in parts}) > 1 or any(p.exponential or p.chosen for p in parts):
            raise Refused(
                "stacked pieces must be plain logits with their columns along one dimension"
            )
        return Matrix((Stacked(tuple(parts)),), value.shape, parts[0].dim, sources)
    for piece in value["tensors"]:
        if piece in matrices:
            blocks += matrices[piece].along(dim).plain.blocks
        else:
            entries = Call.of(piece)
            if (piece.ndim, dim) != (2, 1):
                entries = entries.movedim(dim, -1).unsqueeze(0).flatten(0, -2)
            blocks.append(Stored(entries.float(), piece.shape[dim]))
    return Matrix(tuple(blocks), value.shape, dim, sources)


def _drop_marked(value: Value, matrix: Matrix) -> Matrix:
    """`logits[~eye]` is flat, which a negative `dim` stands for, until it gets its rows back."""
    columns, found = marked_columns(selecting_mask(value), matrix := matrix.along(1))
    if found.on or not found.off or matrix.only.excluded:
        raise Refused("a boolean mask may only cut one column out of each row")
    dropped = matrix.with_only(lambda logits: replace(logits, excluded=columns, dropped=True))
    return replace(dropped, dim=-1)


def _regain_rows(value: Value, matrix: Matrix) -> Matrix:
    rows = matrix.shape[0]
    if value.name not in RESHAPES or value.ndim != 2 or not same(value.shape[0], rows):
        raise Refused(WITHOUT_ROWS)
    return replace(matrix, shape=(rows, matrix.shape[1] - 1), dim=1)


def _view(value: Value, matrix: Matrix) -> Matrix:
    if value.name in RESHAPES and value.dtype == value.args[0].dtype:
        before, width = product(matrix.shape[: matrix.dim]), matrix.width
        for dim, size in enumerate(value.shape):
            if same(size, width) and same(product(value.shape[:dim]), before):
                return replace(matrix, shape=value.shape, dim=dim)
    if value.name in ("alias", "detach", "clone"):
        return matrix
    dims = view_map(value)
    if not dims or not isinstance(columns := dims[matrix.dim], Along):
        raise Refused("the view splits their columns, or merges them with the rows")
    moved = [dim.dim for dim in dims if isinstance(dim, Along)]
    is_repeated = any(dim not in moved and not is_one(size) for dim, size in enumerate(value.shape))
    if is_repeated or len(set(moved)) < len(moved):
        raise Refused("the view repeats them, or takes a diagonal")
    result = replace(matrix, shape=value.shape, dim=columns.dim)
    if not columns.whole:
        result = _some_columns(result, columns)
    sizes = zip(dims, matrix.shape, strict=True)
    rows = [dim for dim, size in sizes if dim is not columns and not is_one(size)]
    order = [dim.dim for dim in rows if isinstance(dim, Along) and dim.whole]
    keeps_rows = order == sorted(order) and len(order) == len(rows)
    return result if keeps_rows else _some_rows(value, matrix, result)


def _some_columns(matrix: Matrix, columns: Along) -> Matrix:
    logits, width = matrix.only, matrix.width
    if logits.excluded or columns.step != 1 or is_one(width):
        raise Refused("a slice of the columns must be contiguous, and come before any mask")
    b = logits.b.narrow(-2, columns.start, width)
    bias = logits.bias and logits.bias.narrow(0, columns.start, width)
    return matrix.with_only(lambda logits: replace(logits, b=b, bias=bias, n=width))


def _some_rows(value: Value, before: Matrix, after: Matrix) -> Matrix:
    """The view is applied to the left operand, whose vectors stand where the columns did."""
    logits = before.only
    if logits.excluded or logits.per_query or before.shifts or value.op is None:
        raise Refused("rows must be chosen before any mask or shift")
    a = logits.a.reshape(*before.row_shape, logits.d).movedim(-1, before.dim)
    a = Call(value.op, a, *value.args[1:], **value.kwargs)
    if value.output is not None:
        a = a.item_at(value.output)
    a = a.movedim(after.dim, -1).unsqueeze(0).flatten(0, -2)
    return after.with_only(lambda logits: replace(logits, a=a, m=after.rows))
