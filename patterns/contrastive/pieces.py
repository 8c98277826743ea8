"""Rows that `cat` has joined from pieces, and how to sum such a row or pick one of its entries."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from fused_backend.formula.expr import Expr, as_number, call, const, substituted, walk
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.formula.simplify import simplified
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.ops.pairs.reductions import picked, reduce
from fused_backend.patterns.contrastive.frames import Side
from fused_backend.patterns.contrastive.slopes import has_bounded_slopes
from fused_backend.patterns.contrastive.softmax import sum_below_maximum
from fused_backend.patterns.contrastive.terms import (
    detached,
    extent,
    has_reduction,
    is_reduction,
    is_scaled,
    is_trained,
    size_term,
)


class Piece(NamedTuple):
    """A block of adjacent columns, with the leaf for their index and the formula of an entry."""

    side: Side
    columns: Expr
    term: Expr

    def without_skipped(self, filler: float) -> Expr:
        """The formula, with `filler` in the column that the program has removed."""
        if self.side.skipped is None:
            return self.term
        return call("where", call("int_eq", self.columns, self.side.skipped), filler, self.term)

    def with_cut_gradient(self, before_cuts: Collection[Expr]) -> "Piece":
        """Stops the gradient in the removed column, where it could otherwise become NaN.

        Eager applies no further op to an entry once it is removed, but our kernels evaluate all of
        `term` in every column. If a later op has an infinite derivative there, as `sqrt` has on the
        diagonal of a distance matrix, that entry's zero gradient would become NaN. So the inputs of
        those ops are detached in that column.
        """
        if self.side.skipped is None:
            return self

        def arguments(x: Expr) -> Sequence[Expr]:
            return () if x in before_cuts or is_reduction(x) else differentiable_parts(x)

        parts = [*filter(is_trained, walk(self.term, parts=arguments))]
        steps = [x for x in parts if arguments(x) and extent(x) & COLUMNS]
        is_masked = any(x.op == "const" and not math.isfinite(x.payload) for x in walk(self.term))
        if all(has_bounded_slopes(x) or (_is_scaled_by_row(x) and not is_masked) for x in steps):
            return self
        is_cut = call("int_eq", self.columns, self.side.skipped)
        inputs = {x for step in steps for x in arguments(step) if x in parts and x not in steps}
        guarded = {x: call("where", is_cut, detached(x), x) for x in inputs}
        return self._replace(term=substituted([self.term], guarded)[0])


def _is_scaled_by_row(term: Expr) -> bool:
    """Whether the term multiplies or divides by a factor constant in a row, like a temperature."""
    factors = {"mul": term.args, "div": term.args[1:]}.get(term.op, ())
    return any(not extent(x) & COLUMNS for x in factors)


def row_sum(pieces: list[Piece]) -> Expr:
    return functools.reduce(
        Expr.__add__, (_row_sum(x.columns, x.without_skipped(0)) for x in pieces)
    )


def pick(pieces: list[Piece], index: Expr, device: torch.device) -> Expr:
    """The formula of the entry at column `index` of the concatenated row.

    An out-of-range index goes to the first or the last piece, which rejects it as eager does.
    """
    result = const(0)
    for number, (side, columns, term) in reversed(list(enumerate(pieces))):
        start, size = (size_term(x, device) for x in side.window or (0, side.length))
        end = call("int_add", start, size)
        tests = [call("int_lt", index, end)] * (number < len(pieces) - 1)
        tests += [call("logical_not", call("int_lt", index, start))] * (number > 0)
        is_here = functools.reduce(functools.partial(call, "logical_and"), tests, as_number(1))
        own = simplified(call("int_where", is_here, call("int_sub", index, start), NO_INDEX))
        if side.skipped:
            is_beyond = call("logical_not", call("int_lt", own, side.skipped))
            own = call("int_add", own, is_beyond)
        found = _pick(columns, term, call("checked_index", own, size_term(side.length, device)))
        result = simplified(call("where", is_here, found, result))
    return result


def _row_sum(columns: Expr, term: Expr) -> Expr:
    """The sum of one piece. `sum(exp(f - max f) * w)` becomes an online softmax's running sum."""
    for power, weights in (term.args, term.args[::-1]) if term.op == "mul" else [(term, const(1))]:
        is_power = power.op == "exp" and not has_reduction(weights)
        if is_power and (total := sum_below_maximum(columns, power.args[0], weights)):
            return total
    return reduce("row_sum", columns, term)


def _pick(columns: Expr, term: Expr, index: Expr) -> Expr:
    """Picks from one piece. A per-row shift or a constant factor is applied after the pick.

    The derivative of neither depends on an entry, so the other entries' zero gradients stay zero.
    """
    varying = [x for x in term.args if extent(x) & COLUMNS]
    if (
        len(varying) == 1
        and has_reduction(term)
        and (is_scaled(term) or term.op in ("add", "sub", "neg", "detach"))
    ):
        return call(term.op, *(_pick(columns, x, index) if x in varying else x for x in term.args))
    return (
        const(0)
        if index.args[0] is const(NO_INDEX)
        else reduce("row_sum", columns, picked(columns, term, index))
    )
