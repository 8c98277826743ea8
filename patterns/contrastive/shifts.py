"""Rewrites reductions of shifted logits as reductions of the unshifted logits.

The shift must be the logits' own row maximum or logsumexp. Such a shift preserves the differences
between the logits near the maximum, whereas an arbitrary one could be large enough to round them
away.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from fused_backend.formula.expr import Expr, call, const
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.ops.pairs.reductions import LARGEST, before_softmax, picked, reduce
from fused_backend.patterns.contrastive.one_column import OneColumn, one_column
from fused_backend.patterns.contrastive.softmax import ExpSum
from fused_backend.patterns.contrastive.terms import Given, extent, outer_parts, undetached


class Shifted(NamedTuple):
    """Entries that equal `after(logits)`, except in the `marked` column if there is one."""

    logits: Expr
    after: Callable[[Expr], Expr]
    marked: OneColumn | None = None

    @property
    def unmarked(self) -> Expr:
        return self.marked.masked(self.logits) if self.marked else self.logits

    def exp_sum(self, columns: Expr) -> ExpSum:
        """The entries' sum of exponentials, leaving out the marked column.

        Unlike in other `ExpSum`s, `row_max` carries the shift's gradient, and may not be finite.
        """
        row_max, total = ExpSum.of(columns, self.unmarked)
        return ExpSum(self.after(row_max), total)


def _as_tanh(term: Expr) -> Shifted | None:
    """Rewrites a soft cap by `sigmoid(x)` as `tanh(x / 2) / 2`, shifted by 1 / 2.

    The two differ by at most a rounding error of the cap's bound.
    """
    if term.op == "sigmoid":
        return Shifted(call("tanh", term.args[0] * 0.5) * 0.5, lambda x: x + 0.5)
    capped = [x for x in term.args if extent(x)]
    is_scaled = term.op == "mul" or (term.op == "div" and capped == [term.args[0]])
    if not (is_scaled and len(capped) == 1 and (inner := _as_tanh(capped[0]))):
        return None

    def scaled(entries: Expr) -> Expr:
        return call(term.op, *(entries if extent(x) else x for x in term.args))

    return Shifted(scaled(inner.logits), lambda x: x + scaled(inner.after(const(0))))


def _normalised(columns: Expr, term: Expr) -> Shifted | None:
    """Recognises a `log_softmax`, or logits minus their own row maximum or logsumexp."""
    if term.op != "sub":
        return None
    entries, shift = term.args
    if logits := ExpSum.before_log_softmax(columns, term):
        return Shifted(logits, ExpSum.of(columns, logits).log_softmax)
    row_max = ExpSum.row_max_of_logsumexp(undetached(shift)) or undetached(shift)
    is_own = row_max.op in ("row_max", "row_amax", "row_finite_max") and row_max.args == (
        columns,
        entries,
    )
    return Shifted(entries, lambda x: x - shift) if is_own else None


def _shifted(columns: Expr, term: Expr, device: torch.device) -> Shifted | None:
    if found := _normalised(columns, term) or _as_tanh(term):
        return found
    marked = one_column(term, columns, device)
    if marked and (found := _normalised(columns, marked.others)):
        return found._replace(marked=marked)
    return None


def with_the_same_softmax(columns: Expr, term: Expr) -> Expr:
    """Strips the shifts from the logits, even where a positive constant is applied after them.

    That constant must not make the unshifted logits overflow. So this is done only for logits
    without a bias, since a bias can be huge.
    """
    if shifted := _normalised(columns, term) or _as_tanh(term):
        return with_the_same_softmax(columns, shifted.logits)
    is_scaled = term.op in ("mul", "div") and term.args[1].op == "const"
    has_bias = any(isinstance(x.payload, Given) and extent(x) & COLUMNS for x in outer_parts(term))
    if is_scaled and term.args[1].payload > 0 and not has_bias:
        return call(term.op, with_the_same_softmax(columns, term.args[0]), term.args[1])
    return term


def softmax_state(reduction: Expr, device: torch.device) -> Expr | None:
    """The rule for `row_finite_max` and `row_exp_sum`, the two fields of an `ExpSum`."""
    columns, term, *weights = reduction.args
    if weights not in ([], [const(1)]):
        below_max = call("exp", term - reduce("row_finite_max", columns, term))
        return reduce("row_sum", columns, below_max * weights[0])
    if not (shifted := _shifted(columns, term, device)):
        return None
    parts = [_with_finite_top(shifted.exp_sum(columns))]
    if (marked := shifted.marked) and marked.own is not const(-math.inf):
        parts.append(_with_finite_top(ExpSum(marked.entry(marked.own, -math.inf), const(1))))
    return ExpSum.merged(parts)[reduction.op == "row_exp_sum"]


def _with_finite_top(state: ExpSum) -> ExpSum:
    is_number = call("eq", state.row_max, state.row_max)
    row_max = call("where", is_number, call("clamp", state.row_max, -LARGEST, LARGEST), -LARGEST)
    row_max = call("detach", row_max)
    return ExpSum(row_max, state.total * call("exp", state.row_max - row_max))


def sum_of_exponentials(reduction: Expr, device: torch.device) -> Expr | None:
    columns, term = reduction.args
    marked = one_column(term, columns, device)
    power = marked.others if marked else term
    if power.op != "exp" or not (shifted := _shifted(columns, power.args[0], device)):
        return None
    row_max, total = shifted._replace(marked=marked).exp_sum(columns)
    total = total * call("exp", row_max)
    return total + marked.entry(marked.own) if marked else total


def entry(columns: Expr, term: Expr, index: Expr, device: torch.device) -> Expr | None:
    """The rule for a pick from shifted logits whose softmax is also taken.

    It picks from the unshifted logits, so that the softmax's pass can return the entry.
    """
    if not (shifted := _shifted(columns, term, device)):
        return None
    found = shifted.after(reduce("row_sum", columns, picked(columns, shifted.unmarked, index)))
    if marked := shifted.marked:
        is_marked = call("int_eq", marked.column, index)
        found = call("where", is_marked, marked.entry(marked.own), found)
    return call("where", call("int_eq", index, NO_INDEX), 0, found)


def maximum(reduction: Expr, device: torch.device) -> Expr | None:
    """The rule for `row_max` and `row_argmax` of normalised logits or of probabilities.

    Normalising preserves the order of a row's entries, unless it rounds two of them to a tie.
    """
    columns, term = reduction.args
    logits = before_softmax(columns, term)
    probabilities = logits and Shifted(logits, ExpSum.of(columns, logits).softmax)
    if not (shifted := probabilities or _normalised(columns, term)):
        return None
    found = reduce(reduction.op, columns, shifted.logits)
    if reduction.op == "row_max":
        return shifted.after(found)
    probe = shifted.after(const(0))  # NaN if the whole normalised row is NaN
    return call("int_where", call("eq", probe, probe), found, 0)
