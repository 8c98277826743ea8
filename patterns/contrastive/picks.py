"""Turns the ATen ops that take single entries from each row into formulas."""

from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from fused_backend._torch import depends_on_data
from fused_backend.formula.expr import Expr, call, leaf
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.formula.simplify import TRUE, simplified
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import is_one, known, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import selecting_mask
from fused_backend.graph.views import Along, At, view_map
from fused_backend.ops._checks import FLOATS
from fused_backend.patterns.contrastive.frames import Frame, Side, Split
from fused_backend.patterns.contrastive.pieces import pick
from fused_backend.patterns.contrastive.structure import marked_column, one_in_each_row, wrapped
from fused_backend.patterns.contrastive.terms import Given, Refused, size_term

if TYPE_CHECKING:
    from fused_backend.patterns.contrastive.reducer import Reducer


def _gather(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    source, index, entries = value.args[0], value["index"], reducer.entries
    row_shapes = ([*x.shape[:dim], *x.shape[dim + 1 :]] for x in (source, index))
    if index.ndim != source.ndim or not same_shape(*row_shapes):
        if any(map(depends_on_data, index.shape)):
            raise Refused("its index may have other rows: apply the mask after it")
        raise Refused("it must gather from every row")
    pieces = reducer.pieces(value, dim, rows)
    if value.dtype not in FLOATS:
        raise Refused("only floats can be gathered")
    if is_one(index.shape[dim]):
        return pick(pieces, entries.term(index, Frame(rows)), value.device)
    if len(pieces) > 1 or pieces[0].side.skipped or not rows.is_whole or dim != source.ndim - 1:
        raise Refused("several entries can only be gathered along the last dimension of one piece")
    columns = Call.of(index).unsqueeze(0).flatten(0, -2).long()
    return Expr("gathered", (pieces[0].term, leaf(Given("k", columns, torch.int64))))


def _column(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    """Reads `logits[:, 0]` or `logits[:, :1]`."""
    at = dims[dim] if (dims := view_map(value)) else None
    if (
        at is None
        or value.dtype not in FLOATS
        or not (isinstance(at, At) or is_one(value.shape[dim]))
    ):
        raise Refused("only a single column can be taken out")
    index = size_term(at.position if isinstance(at, At) else at.start, value.device)
    return pick(reducer.pieces(value, dim, rows), index, value.device)


def _diagonal(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    source, dims = value.args[0], view_map(value) if value.name != "trace" else [Along(0), Along(0)]
    if not dims or value.dtype not in FLOATS:
        raise Refused("only the diagonal of a matrix of floats can be taken")
    offset = dims[dim].start - dims[1 - dim].start  # type: ignore[union-attr]
    index = reducer.entries.position(source, Frame(rows, dim=dim), along_rows=True)
    is_inside = TRUE
    if not (same(offset, 0) and known(source.shape[1 - dim] <= source.shape[dim])):
        index = call("int_add", index, size_term(offset, value.device))
        is_before_the_end = call("int_lt", index, size_term(source.shape[dim], value.device))
        is_inside = call("logical_and", is_before_the_end, call("int_lt", -1, index))
        index = call("int_where", is_inside, index, NO_INDEX)
    found = simplified(
        call("where", is_inside, pick(reducer.pieces(value, dim, rows), index, value.device), 0)
    )
    if dim == 1 and same(offset, 0) and same(*source.shape) and found.op == "row_sum":
        with suppress(Refused, Split):
            mirror = pick(reducer.pieces(value, 0, rows), index, value.device)
            if mirror.op == "row_sum":
                reducer.mirrors |= {found: mirror, mirror: found}
    return found


def _index(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    """Reads `logits[eye]`, `logits[arange(n), labels]`, or any list of (row, column) pairs."""
    source, entries = value.args[0], reducer.entries
    if value.dtype not in FLOATS:
        raise Refused("only floats can be taken out by an index")
    if (mask := selecting_mask(value)) and dim == 1 and same_shape(mask.shape, source.shape):
        return pick(
            reducer.pieces(value, dim, rows),
            marked_column(entries, mask, rows, dim, True),
            value.device,
        )
    indices = value.get("indices") or []
    if len(indices) != 2 or not all(
        x and same_shape(x.shape, value.shape) and x.dtype != torch.bool for x in indices
    ):
        raise Refused("an index must choose one entry in each row, or pairs of a row and a column")
    index = wrapped(entries, indices[dim], rows, source.shape[dim])
    if not one_in_each_row(value, dim):
        if dim == 1 and one_in_each_row(value, 0):
            raise Refused("it takes one entry from each column")
        chosen = [Call.of(indices[1 - dim]).reshape(-1)]
        rows = rows.after(lambda x: Call(torch.ops.aten.index.Tensor, x, chosen))
    return pick(reducer.pieces(value, dim, rows), index, value.device)


PICKS = {
    "gather": _gather,
    **dict.fromkeys(("select", "slice"), _column),
    **dict.fromkeys(("diagonal", "diagonal_copy", "trace"), _diagonal),
    **dict.fromkeys(("index", "masked_select"), _index),
}
