"""A row's softmax, from its maximum and its sum of exponentials.

Holding the two apart is what lets a logit cancel against the maximum exactly, whatever its size,
and what gives a piece of a row that is all -inf a gradient of zero when it is merged.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fused_backend.formula.expr import Expr, call, const
from fused_backend.ops.pairs.reductions import reduce, softmax, softmax_total
from fused_backend.patterns.contrastive.terms import is_finite, undetached

_ABSORBING = 256  # Rounding a smaller logsumexp changes eager's gradient by less than 2^-17.


def sum_below_maximum(columns: Expr, shifted: Expr, weights: Expr) -> Expr | None:
    """`sum(exp(shifted) * weights)` in one sweep, if `shifted` is `f - max f`.

    The state's top is that maximum if that is finite, so the factor between them is 1, and only
    carries the maximum's gradient. Otherwise it makes the NaN that eager has.
    """
    if shifted.op != "sub":
        return None
    entries, shift = shifted.args
    maximum = undetached(shift)
    if maximum.op not in ("row_max", "row_amax") or maximum.args != (columns, entries):
        return None
    total = reduce("row_exp_sum", columns, entries, weights)
    return total * call("exp", reduce("row_top", columns, entries) - shift)


class ExpSum(NamedTuple):
    """The sum of a row's exponentials, as `total * exp(top)`. `top` is finite, and has no gradient.

    Infinities and NaNs travel in `total`.
    """

    top: Expr
    total: Expr

    @staticmethod
    def of(columns: Expr, entries: Expr) -> "ExpSum":
        if total := sum_below_maximum(columns, entries, const(1)):
            return ExpSum(const(0), total)
        return ExpSum(
            reduce("row_top", columns, entries), reduce("row_exp_sum", columns, entries, 1)
        )

    @staticmethod
    def merged(parts: Sequence["ExpSum"]) -> "ExpSum":
        if len(parts) == 1:
            return parts[0]
        top = functools.reduce(functools.partial(call, "maximum"), (part.top for part in parts))
        totals = (part.total * call("exp", part.top - top) for part in parts)
        return ExpSum(top, functools.reduce(Expr.__add__, totals))

    @staticmethod
    def top_of_logsumexp(term: Expr) -> Expr | None:
        """If the formula is the `logsumexp` of a single piece."""
        top = term.args[0].args[0] if term.op == "add" and term.args[0].op == "add" else term
        return top if top.op == "row_top" and ExpSum.of(*top.args).logsumexp() is term else None

    @staticmethod
    def before_log_softmax(columns: Expr, term: Expr) -> Expr | None:
        """The logits, if the entries are their log-probabilities."""
        shifted = term.args[0] if term.op == "sub" else term
        logits = shifted.args[0] if shifted.op == "sub" else shifted
        return logits if ExpSum.of(columns, logits).log_softmax(logits) is term else None

    @staticmethod
    def argmax_of_log_softmax(columns: Expr, entries: Expr) -> Expr:
        """That of the entries, which needs no second sweep. A row of NaNs has it at its start."""
        log_total = call("log", ExpSum.of(columns, entries).total)
        return call("int_where", is_finite(log_total), reduce("row_argmax", columns, entries), 0)

    def log_softmax(self, entries: Expr) -> Expr:
        return (entries - self.top) - call("log", softmax_total(self.total))

    def softmax(self, entries: Expr) -> Expr:
        return softmax(entries, *self)

    def logsumexp(self) -> Expr:
        """With eager's gradient, `exp(z - result)`, also where `top` absorbs the sum's log.

        In a row of -1e30 that is 1 for each entry, and not the softmax. For a small result the two
        differ by eager's rounding alone, and the softmax is the more exact.
        """
        log_total = call("log", self.total)
        result = self.top + log_total
        is_huge = call(
            "logical_and", call("gt", call("abs", result), _ABSORBING), is_finite(result)
        )
        excess = call("where", is_huge, call("exp", self.top - result) * self.total - 1, 0)
        correction = (log_total - call("detach", log_total)) * call("detach", excess)
        return result + call("where", is_huge, correction, 0)
