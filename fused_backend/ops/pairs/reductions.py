"""The reductions along a row that a formula over all pairs may contain.

Each is an `Expr` whose first argument is the column index, from which the row's length is known.
One reduction may use another's result, as a softmax uses its row's sum. To add a reduction, add an
entry to `REDUCTIONS` and, if it needs a new kind of accumulator, a struct to csrc/pairs/states.cuh.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_backend.formula.expr import Expr, as_number, call, const
from fused_backend.formula.grammar import Function

LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Reduction(Function):
    """A reduction. `torch` takes the column indices and the matrices, and reduces with keepdim."""

    state: str = ""  # the accumulator's struct in states.cuh
    result: str = "value"  # the function of that struct which reads the result
    # Given the reduction's arguments, returns a per-pair formula whose sum along the row has the
    # same gradient as the reduction. It is None if the reduction has no gradient.
    summand: Callable[..., Expr] | None = None


def reduce(name: str, columns: Expr, *terms: Expr | float) -> Expr:
    assert len(terms) + 1 == len(REDUCTIONS[name].takes)
    return Expr(name, (columns, *map(as_number, terms)))


def picked(columns: Expr, entries: Expr, index: Expr) -> Expr:
    """`entries` in the column `index` of each row, and zero in all others."""
    return call("where", call("int_eq", columns, index), entries, 0)


def max_and_total(columns: Expr, logits: Expr) -> tuple[Expr, Expr]:
    """The `row_max` and the `total` that `softmax` and `log_softmax` take."""
    return reduce("row_finite_max", columns, logits), reduce("row_exp_sum", columns, logits, 1)


def softmax_total(total: Expr) -> Expr:
    """A softmax's denominator, or NaN if it is infinite.

    An infinite logit must make its whole row of the softmax NaN, and that row's gradient too.
    """
    return total * call("where", call("lt", total, math.inf), 1, math.nan)


def softmax(entries: Expr, row_max: Expr, total: Expr) -> Expr:
    """The softmax of `entries`, given `row_max` and the sum of `exp(entries - row_max)`."""
    return call("exp", entries - row_max) * call("reciprocal", softmax_total(total))


def log_softmax(entries: Expr, row_max: Expr, total: Expr) -> Expr:
    """The logarithm of `softmax` with the same arguments."""
    return (entries - row_max) - call("log", softmax_total(total))


def before_softmax(columns: Expr, term: Expr) -> Expr | None:
    """If `term` is what `softmax` builds for some logits, returns those logits."""
    if term.op != "mul" or term.args[0].op != "exp" or term.args[0].args[0].op != "sub":
        return None
    logits = term.args[0].args[0].args[0]
    return logits if softmax(logits, *max_and_total(columns, logits)) is term else None


def before_log_softmax(
    columns: Expr, term: Expr, normaliser: Callable[[Expr, Expr], tuple[Expr, Expr]]
) -> Expr | None:
    """If `term` is what `log_softmax` builds for some logits, returns those logits.

    `normaliser` takes the columns and the logits, and returns their `row_max` and `total`.
    """
    shifted = term.args[0] if term.op == "sub" else term
    logits = shifted.args[0] if shifted.op == "sub" else shifted
    return logits if log_softmax(logits, *normaliser(columns, logits)) is term else None


def sum_of_probabilities(columns: Expr, term: Expr) -> Expr | None:
    """The sum along a row that is not empty, if `term` is a softmax or `exp` of a log-softmax.

    It is 1, or NaN where the softmax is NaN, and it needs no sweep beyond the softmax's own.
    """
    if term.op == "exp":
        logits = before_log_softmax(columns, term.args[0], max_and_total)
    else:
        logits = before_softmax(columns, term)
    total = logits and softmax_total(max_and_total(columns, logits)[1])
    return total and total / total


def _whole(columns: Tensor, entries: Tensor) -> Tensor:
    return torch.broadcast_tensors(columns[None] if columns.ndim == 1 else columns, entries)[1]


def _top(columns: Tensor, entries: Tensor) -> Tensor:
    """The row maximum, clamped to a finite value so that -inf minus -inf cannot arise.

    Infinities and NaNs still reach the result through the sum of exponentials.
    """
    least = -torch.finfo(entries.dtype).max
    numbers = _whole(columns, entries).detach().nan_to_num(least)
    return torch.nn.functional.pad(numbers, (0, 1), value=least).amax(-1, keepdim=True)


def _sum(columns: Tensor, entries: Tensor) -> Tensor:
    return _whole(columns, entries).sum(-1, keepdim=True)


def _max(columns: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
    return _whole(columns, entries).max(-1, keepdim=True)


def _shared_among_ties(columns: Expr, entries: Expr) -> Expr:
    ties = call("eq", entries, reduce("row_max", columns, entries))
    return entries * call("detach", as_number(ties) / reduce("row_sum", columns, ties))


REDUCTIONS = {
    "row_sum": Reduction("in", _sum, state="Sum", summand=lambda j, f: f),
    # The row maximum, and the sum of `exp(f - maximum) * weights`. One sweep computes both, as in
    # flash attention.
    "row_finite_max": Reduction("in", _top, state="ExpSum"),
    "row_exp_sum": Reduction(
        "inn",
        lambda j, f, weights: _sum(j, (f - _top(j, f)).exp() * weights),
        state="ExpSum",
        result="sum",
        summand=lambda j, f, weights: call("exp", f - reduce("row_finite_max", j, f)) * weights,
    ),
    # As `max(dim)`, `argmax` and `amax`, which differ in the gradient at a tie.
    "row_max": Reduction(
        "in",
        lambda j, f: _max(j, f)[0],
        state="Best",
        summand=lambda j, f: picked(j, f, reduce("row_argmax", j, f)),
    ),
    "row_argmax": Reduction(
        "in", lambda j, f: _max(j, f)[1], is_integer=True, state="Best", result="column"
    ),
    "row_amax": Reduction(
        "in",
        lambda j, f: _whole(j, f).amax(-1, keepdim=True),
        state="Best",
        summand=_shared_among_ties,
    ),
}


def terms_of(reduction: Expr) -> tuple[Expr, Expr]:
    """The entry and the weight that each column contributes to the reduction's state."""
    return reduction.args[1], reduction.args[2] if len(reduction.args) > 2 else const(1)
