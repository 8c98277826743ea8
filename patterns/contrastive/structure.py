"""Reads the entries of ops that are neither pointwise nor views: softmaxes, masks and indexing.

Each function in `READERS` takes the op's value and the frame in which it is read. It returns None
for a case that it does not handle, so that the caller tries other ways, and raises `Refused` for
one that cannot be read at all.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from fused_backend.formula.expr import Expr, as_bool, as_number, call, const, leaves, walk
from fused_backend.formula.simplify import FALSE, TRUE, simplified
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, is_one, known, product, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import selecting_mask
from fused_backend.graph.views import RESHAPES
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.patterns.contrastive.constants import counts_up
from fused_backend.patterns.contrastive.frames import Cut, Frame, Side
from fused_backend.patterns.contrastive.slopes import HUGE_SLOPE, huge_parts, with_huge_slopes
from fused_backend.patterns.contrastive.terms import (
    NORMALISED_ACROSS,
    Given,
    Refused,
    assuming,
    column_index,
    extent,
    outer_parts,
    size_term,
)

if TYPE_CHECKING:
    from fused_backend.patterns.contrastive.entries import Entries


def equal_integers(x: Expr, y: Expr) -> Expr:
    """`x == y`, with the column index alone on the left, so all one-column masks look alike."""
    x, y = (y, x) if extent(y) == COLUMNS else (x, y)
    if x.op == "int_add" and extent(x.args[1]) == 0 and extent(x) == COLUMNS:
        x, y = x.args[0], call("int_sub", y, x.args[1])
    return call("int_eq", x, y)


def tests_of_one_column(term: Expr, columns: Expr) -> list[Expr]:
    """The comparisons in `term` that are true in at most one column of each row."""
    tests = (x for x in outer_parts(term) if x.op == "int_eq")
    return [x for x in tests if x.args[0] is columns and not extent(x.args[1]) & COLUMNS]


def marked_column(entries: "Entries", mask: Value, rows: Side, dim: int, truth: bool) -> Expr:
    """The index of the one column in each row at which the mask equals `truth`."""
    if mask.ndim == 2 and known(mask.shape[1 - dim] <= mask.shape[dim]):
        term = entries.term(mask, Frame(rows, Side(mask.shape[dim]), dim))
        for test in tests_of_one_column(term, column_index(mask.shape[dim], entries.reach.device)):
            outcomes = [assuming(term, test, x) for x in (TRUE, FALSE)]
            is_in_range = is_position_below(test.args[1], mask.shape[dim])
            if is_in_range and outcomes == [as_bool(truth), as_bool(not truth)]:
                return test.args[1]
    raise Refused("a boolean mask must mark one column in each row, as an identity matrix does")


def wrapped(entries: "Entries", index: Value, rows: Side, width: Size) -> Expr:
    """The formula of a per-row index, where a negative index counts from the end."""
    term = entries.term(index, Frame(rows))
    if counts_up(index):
        return term
    from_the_end = call("int_add", term, size_term(width, entries.reach.device))
    return simplified(call("int_where", call("int_lt", term, 0), from_the_end, term))


def is_position_below(index: Expr, end: Size) -> bool:
    """Whether the index is known to lie in `[0, end)`, because it comes from an `arange` of at most
    that length, and from none of the program's tensors.
    """
    if not isinstance(index.payload, Given):
        return False
    parts = [*index.payload.tensor.parts()]
    counts = [x.args[0] for x in parts if x.target is torch.arange]
    return bool(counts) and all(known(x <= end) for x in counts) and not any(x.value for x in parts)


def _softmax(entries: "Entries", value: Value, frame: Frame) -> Expr:
    if value["dim"] % value.ndim != frame.dim or frame.rows is None:
        raise Refused(NORMALISED_ACROSS)
    logits = entries.argument(value, value.args[0], frame)
    state = entries.reducer.exp_sum(value, frame.dim, frame.rows)
    return state.softmax(logits) if value.name == "_softmax" else state.log_softmax(logits)


def _indices(entries: "Entries", value: Value, frame: Frame) -> tuple[Expr, Expr]:
    """The formulas of an entry's indices along the matrix's first and second dimensions."""
    if value.ndim != 2:
        raise Refused("only a matrix can have its diagonal, or a triangle, set apart")
    row, column = (entries.position(value, frame, along_rows) for along_rows in (True, False))
    return (row, column) if frame.dim else (column, row)


def _on_diagonal(entries: "Entries", value: Value, frame: Frame) -> Expr:
    return simplified(equal_integers(*_indices(entries, value, frame)))


def _diag_embed(entries: "Entries", value: Value, frame: Frame) -> Expr | None:
    if value["offset"] != 0:
        return None
    test = _on_diagonal(entries, value, frame)
    diagonal = entries.argument(value, value.args[0], Frame(frame.rows))
    return chosen_by(value, test, diagonal, const(0))


def _fill_diagonal(entries: "Entries", value: Value, frame: Frame) -> Expr:
    filler, others = (entries.broadcast(value, value[x], frame) for x in ("value", "self"))
    return chosen_by(value, _on_diagonal(entries, value, frame), filler, others)


def _triangle(entries: "Entries", value: Value, frame: Frame) -> Expr:
    row, column = _indices(entries, value, frame)
    edge = simplified(call("int_add", row, size_term(value["diagonal"], entries.reach.device)))
    is_cleared = call("int_lt", *((column, edge) if value.name == "triu" else (edge, column)))
    return chosen_by(value, is_cleared, as_number(0), entries.argument(value, value.args[0], frame))


def chosen_by(value: Value, test: Expr, marked: Expr, others: Expr) -> Expr:
    """`where`, in the value's dtype."""
    is_integer = not (value.dtype.is_floating_point or value.dtype == torch.bool)
    term = call("int_where" if is_integer else "where", test, marked, others)
    return as_bool(term) if value.dtype == torch.bool else term


def _overwritten(entries: "Entries", value: Value, frame: Frame, index: Expr, new: Expr) -> Expr:
    """The formula of the op's input, with `new` written at column `index` of each row."""
    index = call("checked_index", index, size_term(value.shape[frame.dim], entries.reach.device))
    test = equal_integers(entries.position(value, frame, along_rows=False), index)
    return chosen_by(value, test, new, entries.argument(value, value["self"], frame))


def _scatter(entries: "Entries", value: Value, frame: Frame) -> Expr:
    index, source = value["index"], value.get("src")
    one_column = [1 if dim == frame.dim else size for dim, size in enumerate(value.shape)]
    fits = all(same_shape(x.shape, one_column) for x in (index, source) if x)
    if value["dim"] % value.ndim != frame.dim or value.get("reduce") or not fits:
        raise Refused("a scatter must overwrite one entry in each row")
    new = entries.broadcast(value, source or value["value"], frame)
    return _overwritten(entries, value, frame, entries.broadcast(value, index, frame), new)


def _index_put(entries: "Entries", value: Value, frame: Frame) -> Expr:
    indices, new = value["indices"], value["values"]
    if value["accumulate"]:
        raise Refused("an index may overwrite them, but not add to them")
    if (mask := selecting_mask(value)) and mask.ndim == value.ndim and is_one(product(new.shape)):
        filler, others = entries.argument(value, new, Frame(None)), value["self"]
        return chosen_by(
            value, entries.term(mask, frame), filler, entries.argument(value, others, frame)
        )
    if (
        frame.rows
        and value.ndim == 2
        and new.ndim < 2
        and (columns := one_in_each_row(value, frame.dim))
    ):
        index = wrapped(entries, columns, frame.rows, value.shape[frame.dim])
        return _overwritten(
            entries, value, frame, index, entries.argument(value, new, Frame(frame.rows))
        )
    banned = indices[1] if len(indices) == 2 == value.ndim and indices[0] is None else None
    if banned and banned.dtype == torch.bool and is_one(product(new.shape)):
        test, filler = (
            entries.broadcast(value, banned, frame),
            entries.argument(value, new, Frame(None)),
        )
        return chosen_by(value, test, filler, entries.argument(value, value["self"], frame))
    raise Refused("an index may overwrite one entry in each row, or a mask all with one number")


def one_in_each_row(value: Value, dim: int) -> Value | None:
    """The tensor `columns`, if the op indexes a matrix as `[arange(rows), columns]` does."""
    indices, shape = value.get("indices") or [], value.args[0].shape
    are_lists = all(x and x.ndim == 1 and x.dtype in (torch.int64, torch.int32) for x in indices)
    if len(indices) != 2 or len(shape) != 2 or not are_lists:
        return None
    has_all_rows = counts_up(indices[1 - dim]) and all(
        same(x.shape[0], shape[1 - dim]) for x in indices
    )
    return indices[dim] if has_all_rows else None


def _selected(entries: "Entries", value: Value, frame: Frame) -> Expr:
    """Reads an `index` or `index_select` that selects whole rows or whole columns."""
    source = value.args[0]
    indices = value.get("indices") or [*[None] * (value["dim"] % source.ndim), value["index"]]
    given = [Call.of(x) if value.name == "index" else Call.of(x).reshape(-1) for x in indices if x]
    mask = selecting_mask(value) if value.name == "index" else None
    indexed = sum(x.ndim if x and x.dtype == torch.bool else 1 for x in indices)
    assert frame.columns
    if frame.dim == value.ndim - 1 and frame.rows and indexed < source.ndim and all(indices):

        def rows(tensor: Call) -> Call:
            # `nonzero_static` keeps the program's own symbol for the number of selected rows.
            if mask:
                true = Call(torch.nonzero_static, given[0].reshape(-1), size=value.shape[0])
                shape = product(mask.shape), product(source.shape[mask.ndim : -1])
                return (
                    tensor.unflatten(0, shape)
                    .index_select(0, true.squeeze(1).to(value.device))
                    .flatten(0, 1)
                )
            chosen = Call(
                torch.ops.aten.index.Tensor, tensor.unflatten(0, source.shape[:-1]), given
            )
            return chosen.flatten(0, value.ndim - 2)

        return _before_index(
            entries, value, Frame(frame.rows.after(rows), frame.columns, source.ndim - 1)
        )
    ends_at_the_columns = indexed == frame.dim + 1 == len(indices) and indices[-1]
    if len(given) == 1 and value.ndim == source.ndim and ends_at_the_columns:
        columns = frame.columns.after(lambda x: Call(torch.ops.aten.index.Tensor, x, given))
        return _before_index(entries, value, replace(frame, columns=columns))
    raise Refused("an index must choose whole rows, whole columns, or one entry in each row")


def _before_index(entries: "Entries", value: Value, frame: Frame) -> Expr:
    """The formula of the matrix that `value` indexes, at the rows and columns of `frame`.

    Integers may repeat an entry or leave it out. Eager adds up its gradient, perhaps to zero,
    before the earlier steps' derivatives are applied, and a formula applies them once for each use.
    """
    term = entries.argument(value, value.args[0], frame)
    if value.trained and any(x.dtype != torch.bool for x in value.inputs[1:]):
        huge = huge_parts(term)
        if any(with_huge_slopes(x, huge) for x in walk(term, parts=differentiable_parts)):
            raise Refused(f"an index may repeat or drop entries after a step with {HUGE_SLOPE}")
    return term


def _without_marked(entries: "Entries", value: Value, frame: Frame) -> Expr | None:
    """Reads `logits[~eye].view(rows, -1)`, which removes one column from each row."""
    flat = value.args[0]
    if flat.name not in ("index", "masked_select") or flat.ndim != 1 or flat not in entries.reach:
        return None
    source, mask = flat.args[0], selecting_mask(flat)
    has_its_rows = value.ndim == 2 == source.ndim and same(value.shape[0], source.shape[0])
    if not (mask and same_shape(mask.shape, source.shape) and has_its_rows and frame.dim == 1):
        raise Refused("after a boolean mask, they must be reshaped to their rows at once")
    assert frame.rows and frame.columns
    skipped = marked_column(entries, mask, frame.rows, 1, truth=False)
    if frame.columns.skipped is None and frame.columns.is_whole:
        raise Cut(skipped, source.shape[1])
    if frame.columns.skipped is not skipped:
        raise Refused("only one column can be cut out of each row, and before any selection")
    entries.entered.add(flat)
    term = entries.argument(value, source, Frame(frame.rows, Side(source.shape[1]), 1))
    entries.before_cuts.add(term)
    return term


def _moved(
    entries: "Entries", value: Value, frame: Frame, move: Callable[[Call, int], Call]
) -> Expr:
    """Reads an op that rearranges a matrix's rows and its columns independently of each other."""
    sides = ((frame.rows, 1 - frame.dim), (frame.columns, frame.dim))
    rows, columns = (x and x.after(lambda y, dim=dim: move(y, dim)) for x, dim in sides)  # type: ignore[misc]
    return entries.argument(value, value.args[0], Frame(rows, columns, frame.dim))


def _roll(entries: "Entries", value: Value, frame: Frame) -> Expr | None:
    if value.ndim != 2 or len(value["dims"]) != 1:
        return None
    (shift,), along = value["shifts"], value["dims"][0] % 2
    # For such a mask, rolling the rows the other way is the same, and keeps the column index.
    if along == frame.dim and _is_constant_on_and_off_diagonal(entries, value.args[0]):
        shift, along = -shift, 1 - along
    return _moved(entries, value, frame, lambda x, dim: x.roll(shift, 0) if dim == along else x)


def _is_constant_on_and_off_diagonal(entries: "Entries", mask: Value) -> bool:
    """Whether the mask is square, with one constant on its diagonal and another elsewhere."""
    if mask in entries.reach or not same(*mask.shape):
        return False
    frame = Frame(Side(mask.shape[0]), Side(mask.shape[1]), 1)
    term, test = entries.term(mask, frame), _on_diagonal(entries, mask, frame)
    return not leaves(*(assuming(term, test, truth) for truth in (TRUE, FALSE)))


def _repeat(entries: "Entries", value: Value, frame: Frame) -> Expr | None:
    source, counts = value.args[0], value["repeats"]
    if not value.ndim == source.ndim == 2 or any(map(is_one, source.shape)):
        return None
    if not all(isinstance(count, int) and count > 0 for count in counts):
        return None
    return _moved(
        entries,
        value,
        frame,
        lambda x, dim: Call(torch.cat, [x] * counts[dim]) if counts[dim] > 1 else x,
    )


READERS: dict[str, Callable[["Entries", Value, Frame], Expr | None]] = {
    **dict.fromkeys(("_log_softmax", "_softmax"), _softmax),
    "eye": lambda entries, value, frame: chosen_by(
        value, _on_diagonal(entries, value, frame), as_number(1), as_number(0)
    ),
    "diag_embed": _diag_embed,
    "fill_diagonal": _fill_diagonal,
    **dict.fromkeys(("triu", "tril"), _triangle),
    "scatter": _scatter,
    "index_put": _index_put,
    **dict.fromkeys(("index", "index_select"), _selected),
    **dict.fromkeys(RESHAPES, _without_marked),
    "roll": _roll,
    "repeat": _repeat,
}
