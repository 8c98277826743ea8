"""Reads a reduction of scores: its dimension, the pieces of its rows, and its final steps."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch

from fused_backend._torch import size_hint
from fused_backend.formula.expr import Expr, FormulaError, check_size, substituted
from fused_backend.graph.call import Call
from fused_backend.graph.composites import REDUCTIONS as LOSS_REDUCTIONS
from fused_backend.graph.selections import extreme, selection
from fused_backend.graph.sizes import Size, is_one, known, product, same
from fused_backend.graph.trace import Value
from fused_backend.graph.values import reduced_dims, selecting_mask
from fused_backend.graph.views import Along, is_rearrangement, view_map
from fused_backend.ops._checks import FLOATS
from fused_backend.patterns.contrastive.cross_entropy import CLASS_LOSSES, CrossEntropy
from fused_backend.patterns.contrastive.elementwise import ELEMENTWISE_LOSSES, is_unreduced_loss
from fused_backend.patterns.contrastive.entries import Entries
from fused_backend.patterns.contrastive.frames import Cut, Frame, Side, Split
from fused_backend.patterns.contrastive.pieces import Piece
from fused_backend.patterns.contrastive.products import Reach, is_over_a_stack
from fused_backend.patterns.contrastive.reductions import HANDLERS
from fused_backend.patterns.contrastive.searches import segments_outcome, top_outcome
from fused_backend.patterns.contrastive.softmax import ExpSum
from fused_backend.patterns.contrastive.structure import one_in_each_row
from fused_backend.patterns.contrastive.terms import (
    Outcome,
    Refused,
    column_index,
    outer_parts,
    own_scores,
    scores_among,
)

_MOST_PIECES = 16
# For an op that reduces several dimensions: the torch method that combines the per-row results.
_ACROSS_ROWS = dict(
    sum="sum", mean="sum", any="any", all="all", amax="amax", max="amax", amin="amin", min="amin"
)
_Body = Callable[[Frame], Expr]
Found = TypeVar("Found")


class Reducer:
    """Turns the reductions of one `Reach` into formulas. `Entries` reads their arguments."""

    def __init__(self, reach: Reach) -> None:
        self.entries, self._reach = Entries(reach, self), reach
        self.losses: dict[Expr, CrossEntropy] = {}  # keyed by the formula of one row's contribution
        # A diagonal can be picked from the rows or from the columns. This maps each of the two
        # formulas to the other.
        self.mirrors: dict[Expr, Expr] = {}

    def may_search(self, value: Value) -> bool:
        """Whether `value` is a `topk` or `sort` of the scores, or a slice at one end of a sort."""
        ranking = found.ranking if (found := selection(value)) else value
        return ranking.name in ("topk", "sort") and ranking.args[0] in self._reach.matrices

    def may_reduce(self, value: Value) -> bool:
        if self.may_search(value):
            return True
        if value.name not in HANDLERS or is_over_a_stack(value) or is_unreduced_loss(value):
            return False
        takes_two = value.name in (*CLASS_LOSSES, *ELEMENTWISE_LOSSES)
        return any(x in self._reach.matrices for x in value.inputs[: 1 + takes_two])

    def by_row(self, value: Value, rows: Side) -> Expr:
        """The formula of a reduction that has one result per row."""
        return self._first_that_works(value, lambda dim: self._by_row(value, dim, rows))

    def outcome(self, value: Value) -> Outcome:
        if is_rearrangement(value) and value.overwritten_by:
            raise Refused("the part that it takes is written to later")
        found = self._searched(value) if self.may_search(value) else self._reduced(value)
        try:
            for term, _ in found.parts:
                check_size(term)
        except FormulaError as error:
            raise Refused(str(error)) from None
        return found

    def exp_sum(self, value: Value, dim: int, rows: Side) -> ExpSum:
        """The row maximum and the sum of exponentials of the op's first argument."""
        pieces = self.pieces(value, dim, rows)
        return ExpSum.merged([ExpSum.of(x.columns, x.without_skipped(-math.inf)) for x in pieces])

    def pieces(self, value: Value, dim: int, rows: Side, body: _Body | None = None) -> list[Piece]:
        """The formulas of the op's first argument, one for each piece of its rows.

        If `body` is given, it is called with each piece's frame, instead of reading that argument.
        """
        source = value.inputs[0]
        read = body or functools.partial(self.entries.argument, value, source)
        return self.side_by_side(source.shape[dim], lambda side: read(Frame(rows, side, dim)))

    def side_by_side(self, width: Size, read: Callable[[Side], Expr]) -> list[Piece]:
        """Calls `read` on each block of columns that `cat` has joined, and returns the pieces."""
        waiting, found = [Side(width)], list[Piece]()
        while waiting:
            side = waiting.pop(0)
            try:
                term = self._in_one_orientation(read(side))
                piece = Piece(side, column_index(side.length, self._reach.device), term)
                found.append(piece.with_cut_gradient(self.entries.before_cuts))
            except Cut as cut:
                waiting.insert(0, replace(side, length=cut.width, skipped=cut.skipped))
            except Split as split:
                if split.along_rows:
                    raise
                waiting[:0] = _parts(side, split, len(found) + len(waiting))
        return found

    def bands(self, count: Size, read: Callable[[Side], Found]) -> list[tuple[Found, Size]]:
        """Calls `read` on each block of rows that `cat` has stacked.

        Returns each result with its block's number of rows.
        """
        waiting, found = [Side(count)], list[tuple[Found, Size]]()
        while waiting:
            rows = waiting.pop(0)
            try:
                found.append((read(rows), rows.length))
            except Split as split:
                waiting[:0] = _parts(rows, split, len(found) + len(waiting))
        return found

    def _searched(self, value: Value) -> Outcome:
        if not (found := selection(value)):
            raise Refused(
                "only the first entries of a sort, or the last of an unstable one that is read"
                " nowhere else, can be found without all the others"
            )
        return top_outcome(self, found)

    def _reduced(self, value: Value) -> Outcome:
        try:
            return self._first_that_works(value, lambda dim: self._outcome(value, dim))
        except Refused:
            if (best := extreme(value)) and (found := segments_outcome(self, value, best)):
                return found
            raise

    def _first_that_works(self, value: Value, attempt: Callable[[int], Found]) -> Found:
        source, refusals = value.inputs[0], list[Refused]()
        if value.dtype == torch.float64:
            raise Refused(f"the kernels do not compute in {value.dtype}")
        for dim in _dimensions(value):
            try:
                if not is_one(source.shape[dim]) and size_hint(source.shape[dim]) > 0:
                    return attempt(dim)
            except Refused as refusal:
                refusals.append(refusal)
        raise refusals[0] if refusals else Refused("it reduces no dimension with several entries")

    def _by_row(self, value: Value, dim: int, rows: Side) -> Expr:
        if not same(product(value.shape), _row_count(value, dim)) or _is_total(value, dim):
            raise Refused("it does not give one number for each row")
        return HANDLERS[value.name](self, value, dim, rows)

    def _outcome(self, value: Value, dim: int) -> Outcome:
        handler = functools.partial(HANDLERS[value.name], self, value, dim)
        parts = self.bands(_row_count(value, dim), handler)
        if _is_total(value, dim):
            return Outcome(tuple(parts), True, functools.partial(_nan_if_empty, value, dim))
        return Outcome(tuple(parts), finish=functools.partial(_finish, value, dim))

    def _in_one_orientation(self, term: Expr) -> Expr:
        """Takes each diagonal in `term` from the same scores as the entries it is combined with.

        The two then agree bit for bit, which the transposed product would not guarantee.
        """
        parts = outer_parts(term)
        own, known = set(scores_among(parts)), dict[Expr, Expr]()
        for diagonal in (x for x in parts if x in self.mirrors):
            if own.isdisjoint(own_scores(diagonal)) and not own.isdisjoint(
                own_scores(self.mirrors[diagonal])
            ):
                known[diagonal] = self.mirrors[diagonal]
        return substituted([term], known)[0] if known else term


def _parts(side: Side, split: Split, others: int) -> Iterator[Side]:
    if others + len(split.sizes) > _MOST_PIECES:
        raise Refused(f"they are joined from more than {_MOST_PIECES} pieces")
    start = side.offset
    for size in split.sizes:
        yield Side(size, (start, size))
        start += size


def _dimensions(value: Value) -> list[int]:
    """The dimensions of the op's argument that may serve as the columns, in the order to try."""
    source = value.inputs[0]
    if value.name in CLASS_LOSSES:
        return [int(source.ndim > 1)]
    if value.name in ("gather", "select", "slice"):
        return [value["dim"] % source.ndim]
    if value.name in ("diagonal", "diagonal_copy", "trace", "index", "masked_select"):
        return [1, 0] if source.ndim == 2 else []
    return reduced_dims(value)[::-1]


def _row_count(value: Value, dim: int) -> Size:
    if value.name == "index" and not selecting_mask(value) and not one_in_each_row(value, dim):
        return product(value.shape)
    return product(size for d, size in enumerate(value.inputs[0].shape) if d != dim)


def _is_total(value: Value, dim: int) -> bool:
    if value.name in (*CLASS_LOSSES, *ELEMENTWISE_LOSSES):
        return bool(value["reduction"] != 0)
    sums_all = value.name in ("sum", "mean") and len(reduced_dims(value)) == value.args[0].ndim
    return value.name == "trace" or (sums_all and value.dtype in FLOATS)


def _finish(value: Value, dim: int, rows: Call) -> Call:
    """Applies what remains of the op to the per-row results, such as a reduction across rows."""
    if value.name in ("diagonal", "diagonal_copy"):
        along = (view_map(value) or [])[1 - dim]
        assert isinstance(along, Along)
        return rows.narrow(0, along.start, value.shape[0])
    if value.name not in _ACROSS_ROWS:
        return rows
    shape = [size for d, size in enumerate(value.args[0].shape) if d != dim]
    others = [d - (d > dim) for d in reduced_dims(value) if d != dim]
    rows = rows if value.dtype in FLOATS else rows.to(value.dtype)
    if not others:
        return rows
    return _nan_if_empty(value, dim, Call(_ACROSS_ROWS[value.name], rows.reshape(shape), others))


def _nan_if_empty(value: Value, dim: int, sums: Call) -> Call:
    """Makes the mean of no rows NaN, as in eager.

    Our formulas divide inside the sum over the rows, so without rows they would give zero.
    """
    is_mean = value.name == "mean" or value.get("reduction") == LOSS_REDUCTIONS.index("mean")
    if not is_mean or known((rows := _row_count(value, dim)) > 0):
        return sums
    return sums.where(Call(torch.full, (), rows, device=value.device).gt(0), math.nan)
