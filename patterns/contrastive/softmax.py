"""A row's softmax, in terms of its maximum and its sum of exponentials.

The two are held separately, and not as one logsumexp. That lets a logit of any size cancel exactly
against the maximum. It also gives a piece of a row that is all -inf a gradient of zero when the
pieces are merged.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fused_backend.formula.expr import Expr, call, const
from fused_backend.ops.pairs.reductions import (
    before_log_softmax,
    log_softmax,
    max_and_total,
    reduce,
    softmax,
)
from fused_backend.patterns.contrastive.terms import is_finite, undetached

# Above this magnitude, a logsumexp gets eager's gradient instead of the softmax. Rounding a smaller
# one changes eager's gradient by less than 2^-17.
_ABSORBING = 256


def sum_below_maximum(columns: Expr, shifted: Expr, weights: Expr) -> Expr | None:
    """`sum(exp(shifted) * weights)` in a single sweep, if `shifted` is `f - max f`.

    The online softmax subtracts `row_finite_max`, so its sum is multiplied by `exp(row_finite_max -
    max f)`. Where the maximum is finite, that factor is 1 and only carries the maximum's gradient.
    Elsewhere it produces the NaN that eager has.
    """
    if shifted.op != "sub":
        return None
    entries, shift = shifted.args
    maximum = undetached(shift)
    if maximum.op not in ("row_max", "row_amax") or maximum.args != (columns, entries):
        return None
    total = reduce("row_exp_sum", columns, entries, weights)
    return total * call("exp", reduce("row_finite_max", columns, entries) - shift)


class ExpSum(NamedTuple):
    """The sum of a row's exponentials, as `total * exp(row_max)`.

    `row_max` is the row maximum, clamped to be finite and without a gradient. Infinities and NaNs
    propagate through `total`.
    """

    row_max: Expr
    total: Expr

    @staticmethod
    def of(columns: Expr, entries: Expr) -> "ExpSum":
        if total := sum_below_maximum(columns, entries, const(1)):
            return ExpSum(const(0), total)
        return ExpSum(*max_and_total(columns, entries))

    @staticmethod
    def merged(parts: Sequence["ExpSum"]) -> "ExpSum":
        if len(parts) == 1:
            return parts[0]
        row_max = functools.reduce(
            functools.partial(call, "maximum"), (part.row_max for part in parts)
        )
        totals = (part.total * call("exp", part.row_max - row_max) for part in parts)
        return ExpSum(row_max, functools.reduce(Expr.__add__, totals))

    @staticmethod
    def row_max_of_logsumexp(term: Expr) -> Expr | None:
        """The `row_finite_max` inside `term`, if `term` is the `logsumexp` of a single piece."""
        row_max = term.args[0].args[0] if term.op == "add" and term.args[0].op == "add" else term
        return (
            row_max
            if row_max.op == "row_finite_max" and ExpSum.of(*row_max.args).logsumexp() is term
            else None
        )

    @staticmethod
    def before_log_softmax(columns: Expr, term: Expr) -> Expr | None:
        """The logits, if `term` is their `log_softmax`."""
        return before_log_softmax(columns, term, ExpSum.of)

    @staticmethod
    def argmax_of_log_softmax(columns: Expr, entries: Expr) -> Expr:
        """The argmax of `log_softmax(entries)`, taken from `entries` to avoid a second sweep.

        Where the log-softmax is all NaN, the argmax is 0.
        """
        log_total = call("log", ExpSum.of(columns, entries).total)
        return call("int_where", is_finite(log_total), reduce("row_argmax", columns, entries), 0)

    def log_softmax(self, entries: Expr) -> Expr:
        return log_softmax(entries, *self)

    def softmax(self, entries: Expr) -> Expr:
        return softmax(entries, *self)

    def logsumexp(self) -> Expr:
        """The logsumexp, with eager's gradient `exp(z - result)` where the result is huge.

        There, adding `log(total)` to the maximum is lost to rounding. In a row filled with -1e30,
        for example, eager's gradient is 1 for each entry, and not the softmax. For a small result
        the two differ only by eager's rounding, and the softmax is used, being more accurate.
        """
        log_total = call("log", self.total)
        result = self.row_max + log_total
        is_huge = call(
            "logical_and", call("gt", call("abs", result), _ABSORBING), is_finite(result)
        )
        excess = call("where", is_huge, call("exp", self.row_max - result) * self.total - 1, 0)
        correction = (log_total - call("detach", log_total)) * call("detach", excess)
        return result + call("where", is_huge, correction, 0)
