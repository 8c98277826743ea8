"""Merges reductions that apply the same formula to different slices of the rows.

Programs loop over sequences or chunks to save memory. Unmerged, each slice would need its own op,
and each of those ops would produce a gradient for the whole weight.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from fused_backend.formula.expr import Expr, leaf, substituted, walk
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, same
from fused_backend.graph.trace import Value
from fused_backend.ops.pairs.job import ROWS
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.terms import (
    WITH_SEVERAL_RESULTS,
    Outcome,
    Score,
    extent,
    scores_among,
)


def batched(loss: Loss) -> Loss:
    groups: dict[Hashable, list[Value]] = {}
    for value, outcome in loss.results.items():
        (term, *others), entropy = outcome.terms, loss.cross_entropy(value)
        is_vector = not (outcome.is_total or term.op in WITH_SEVERAL_RESULTS)
        if others or not is_vector or (entropy and entropy.smoothing):
            continue
        group = groups.setdefault((_without_rows(term), value in loss.trained), [])
        group += [value] if not group or loss.is_ready(term, group[0]) else []
    results = dict(loss.results)
    for group in (x for x in groups.values() if len(x) > 1):
        results |= _joined(loss, group)
    return replace(loss, results=results)


def _row_leaves(term: Expr) -> list[Expr]:
    return [x for x in walk(term) if x.op == "leaf" and extent(x) & ROWS]


def _without_rows(term: Expr) -> Expr:
    """A key for grouping: the formula, with each leaf that varies by row replaced by its kind."""

    def kind(number: int, x: Expr) -> Expr:
        own = (x.payload.b, x.payload.trains) if isinstance(x.payload, Score) else x.payload.trained
        return leaf((number, x.payload.role, x.payload.dtype, own))

    return substituted([term], {x: kind(n, x) for n, x in enumerate(_row_leaves(term))})[0]


def _joined(loss: Loss, group: Sequence[Value]) -> dict[Value, Outcome]:
    """The group's outcomes as slices of one formula. Empty if two of them read the same scores."""
    terms, sizes = zip(*(loss.results[value].parts[0] for value in group), strict=True)
    scores = [z for term in terms for z in scores_among(walk(term))]
    if not scores or len({*scores}) < len(scores) or any(z.per_query for z in scores):
        return {}
    rows, joined = sum(sizes), dict[Expr, Expr]()
    for alike in zip(*map(_row_leaves, terms), strict=True):
        first, whole = alike[0].payload, _stacked(loss, [x.payload.tensors[0] for x in alike])
        joined[alike[0]] = leaf(
            replace(first, a=whole, m=rows)
            if isinstance(first, Score)
            else replace(first, tensor=whole)
        )
    parts = ((substituted(terms[:1], joined)[0], rows),)
    starts = [sum(sizes[:number]) for number in range(len(sizes))]
    return {
        value: Outcome(parts, finish=functools.partial(_own_rows, loss.results[value], start))
        for value, start in zip(group, starts, strict=True)
    }


def _own_rows(outcome: Outcome, start: Size, rows: Call) -> Call:
    return outcome.finish(rows.narrow(0, start, outcome.parts[0][1]))


def _stacked(loss: Loss, pieces: Sequence[Call]) -> Call:
    """Concatenates the pieces. Adjacent slices of one tensor become a view instead of a copy, and
    slices that cover a whole operand become that operand.
    """
    if not all(x.target == "narrow" and x.args[:2] == (pieces[0].args[0], 0) for x in pieces):
        return Call(torch.cat, pieces)
    whole, _, start, size = pieces[0].args
    for piece in pieces[1:]:
        if not same(piece.args[2], start + size):
            return Call(torch.cat, pieces)
        size += piece.args[3]
    is_all = any(z.a is whole and same(z.m, size) for z in loss.scores)
    return whole if is_all else whole.narrow(0, start, size)
