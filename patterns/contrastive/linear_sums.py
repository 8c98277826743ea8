"""Row sums of entries that are linear in the scores, which need no pass over all pairs.

The sum over j of `<a[i], b[j]>` is `<a[i], sum of b>`, provided that the sum of b fits in float32.
A factor of the whole row is applied after the sum. If it is infinite, the result is not finite, as
in eager, but one of the two may be NaN where the other is infinite.
"""

import math
from typing import NamedTuple

import torch

from fused_backend.formula.expr import Expr, call, const, leaf, walk
from fused_backend.formula.simplify import FALSE, simplified
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import known
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.ops.pairs.reductions import before_softmax, reduce
from fused_backend.patterns.contrastive.frames import Side
from fused_backend.patterns.contrastive.one_column import OneColumn, one_column
from fused_backend.patterns.contrastive.pieces import Piece, row_sum
from fused_backend.patterns.contrastive.softmax import ExpSum
from fused_backend.patterns.contrastive.terms import (
    Given,
    Score,
    extent,
    is_finite,
    outer_parts,
    scores_among,
    size_term,
)


class _NotLinear(Exception):
    pass


class _Sum(NamedTuple):
    """A row's sum, as `typical` times the number of columns, plus `rest`.

    `typical` is an entry with the mean score and the greatest bias. It is rounded as the logits
    are, so that a huge bias cancels against their maximum before it is multiplied by the number of
    columns.
    """

    typical: Expr
    rest: Expr | None = None


def linear_sum(reduction: Expr, device: torch.device, weight: float = 1) -> Expr | None:
    """`weight` times the row sum, or None if the entries are not linear in the scores.

    The weight is applied before a bias is summed, because the bias's masked entries may be huge.
    The rewrite divides by the number of columns, so it is None too if a mask may leave none.
    """
    columns, term = reduction.args
    if not known(columns.payload.width > 0):
        return None
    sums: dict[Expr, _Sum] = {}
    try:
        for part in walk(term, parts=_summands):
            sums[part] = _sum(columns, part, sums, device, weight)
    except _NotLinear:
        return None
    typical, rest = sums[term]
    total = typical * (size_term(columns.payload.width, device) * weight)
    return simplified(total + rest if rest else total)


def _has_scores(term: Expr) -> bool:
    return bool(scores_among(outer_parts(term)))


def _summands(term: Expr) -> list[Expr]:
    """The arguments in which `term` is linear, given that its others are constant within a row.

    Empty if the term is not linear, or does not depend on the scores.
    """
    varying = [x for x in term.args if extent(x) & COLUMNS]
    if not (extent(term) & COLUMNS and _has_scores(term)):
        return []
    if term.op in ("add", "sub", "neg", "detach"):
        return [*term.args]
    is_scaled = len(varying) == 1 if term.op == "mul" else varying == [*term.args[:1]]
    return varying if term.op in ("mul", "div") and is_scaled else []


def _is_a_bias(term: Expr) -> bool:
    return bool(extent(term) & COLUMNS) and not _has_scores(term)


def _sum(
    columns: Expr, term: Expr, sums: dict[Expr, _Sum], device: torch.device, weight: float
) -> _Sum:
    """The row sum of `term`, given its summands' in `sums`. `weight` applies only to `rest`."""
    if summands := _summands(term):
        typical = call(term.op, *(sums[x].typical if x in summands else x for x in term.args))
        rests = ((sums[x].rest or const(0)) if x in summands else x for x in term.args)
        has_rest = any(sums[x].rest for x in summands)
        return _Sum(typical, call(term.op, *rests) if has_rest else None)
    if not extent(term) & COLUMNS:
        return _Sum(term)
    if isinstance(z := term.payload, Score):
        return _Sum(_sum_of_scores(z) / size_term(columns.payload.width, device))
    if _is_a_bias(term):
        # A bias of +inf is kept out of the maximum. Otherwise the other entries, minus that
        # maximum, would add up to -inf.
        row_max = reduce(
            "row_finite_max", columns, call("where", call("lt", term, math.inf), term, 0)
        )
        return _Sum(row_max, reduce("row_sum", columns, simplified((term - row_max) * weight)))
    return _Sum(const(0), _sum_around_one_column(columns, term, device) * weight)


def _sum_around_one_column(columns: Expr, term: Expr, device: torch.device) -> Expr:
    if (marked := one_column(term, columns, device)) and marked.others is const(0):
        return marked.entry(marked.own)
    for entries, weights in (term.args, term.args[::-1]) if term.op == "mul" else ():
        marked = one_column(weights, columns, device)
        if marked and marked.own.op == marked.others.op == "const":
            return _against_one_hot(entries, marked, device)
    raise _NotLinear


def with_all_candidates(z: Score) -> Expr:
    """`<a[i], sum of b>`, in float32."""
    return leaf(Given("r", (z.a.float() * z.b.float().sum(-2)).sum(1), trained=z.trained))


def _sum_of_scores(z: Score) -> Expr:
    """Each row's sum of scores, as `<a[i], sum of b>`.

    In eager, an infinite feature of `a` gives NaN if that feature of `b` has a zero or both signs.
    The maximum and the minimum of `b` reproduce that.
    """
    total = with_all_candidates(z)
    a, b = z.a.detach().float(), z.b.detach().float()
    extremes = leaf(Given("r", (a * b.amax(-2) + a * b.amin(-2)).sum(1)))
    return total + call("where", _is_non_finite(total), extremes, 0)


def _against_one_hot(entries: Expr, weights: OneColumn, device: torch.device) -> Expr:
    """The row sum of `entries` times weights that are `on` in one column and `off` in all others.

    An infinite entry in that column must not cancel against itself, unless eager multiplies it by
    zero. If `on` is zero, that entry is subtracted from the whole sum, so the result is only as
    accurate as the entry's rounding. The entries may then have no bias, which could be a huge mask.
    """
    on, off, entry = weights.own.payload, weights.others.payload, weights.entry(entries)
    if off == 0 and (logits := before_softmax(weights.columns, entries)):
        # A row of a softmax is finite or all NaN, and so is its gradient, with or without a label.
        return entry * on + call("log", ExpSum.of(weights.columns, logits).total) * 0
    if off == 0:
        is_spoiled = _is_spoiled(entries, entry, weights.columns)
        if entries.op == "exp":  # where exp is not finite, neither is its derivative
            return entry * call("where", is_spoiled, math.nan, on)
        return entry * on + call("where", is_spoiled, math.nan, 0)
    total = linear_sum(reduce("row_sum", weights.columns, entries), device, off)
    has_bias = any(map(_is_a_bias, walk(entries, parts=_summands)))
    if not (total and math.isfinite(on - off) and (off * (on - off) > 0 if on else not has_bias)):
        raise _NotLinear
    return total + entry * (on - off)


def _is_spoiled(entries: Expr, entry: Expr, columns: Expr) -> Expr:
    """Whether any entry other than `entry` is not finite, so that zero times it is NaN.

    For entries that are linear in the scores this is inferred from the operands, and so misses an
    entry that overflows from finite operands.
    """
    if entries.op == "exp":
        total = call("detach", row_sum([Piece(Side(columns.payload.width), columns, entries)]))
        return call("gt", _is_non_finite(total), _is_non_finite(entry))
    of_row, of_column = FALSE, FALSE
    for part in (x for x in walk(entries, parts=_linear_arguments) if not _summands(x)):
        if isinstance(z := part.payload, Score) and not z.per_query:
            of_row = call("logical_or", of_row, _has_non_finite("r", z.a))
            of_column = call("logical_or", of_column, _has_non_finite("c", z.b))
        elif not extent(part) & COLUMNS:
            of_row = call("logical_or", of_row, _is_non_finite(part))
        elif not _has_scores(part):
            of_column = call("logical_or", of_column, _is_non_finite(part))
        else:
            raise _NotLinear
    count = reduce("row_sum", columns, of_column)
    return simplified(call("logical_or", of_row, call("gt", count, _is_non_finite(entry))))


def _linear_arguments(term: Expr) -> tuple[Expr, ...]:
    return term.args if _summands(term) else ()


def _has_non_finite(role: str, vectors: Call) -> Expr:
    return leaf(Given(role, vectors.isfinite().all(1).logical_not(), torch.bool))


def _is_non_finite(term: Expr) -> Expr:
    return call("logical_not", is_finite(term))
