"""Reductions whose result is one entry per row, which one row of each operand can recompute."""

from collections.abc import Callable
from dataclasses import replace

from fused_backend.formula.expr import Expr, walk
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.ops.pairs.reductions import reduce
from fused_backend.patterns.contrastive.evaluate import may_be_missing
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.searches import as_one_segment
from fused_backend.patterns.contrastive.slopes import has_bounded_slopes, has_constant_slopes
from fused_backend.patterns.contrastive.terms import (
    Score,
    as_pick,
    detached,
    extent,
    has_reduction,
    is_trained,
    outer_parts,
    over_all_pairs,
    own_scores,
)


def is_sparse(loss: Loss) -> bool:
    """Whether the loss trains a maximum or a search, and uses nothing but single entries.

    The sweeps then find only the column indices, and backward touches only those entries.
    """
    outputs = over_all_pairs(*(term for x in loss.results.values() for term in x.terms))
    extremes = (x for x in outputs if x.op in ("row_max", "row_argmax"))
    maxima = [x for x in extremes if _is_plain(x.args[1], has_bounded_slopes)]
    maxima += [x for x in outputs if _is_plain_search(x)]
    others_are_picks = all(x in maxima or needs_no_sweep(x) for x in outputs)
    return others_are_picks and not loss.trained_parts.isdisjoint(maxima)


def with_ties_searched(loss: Loss) -> Loss | None:
    """The loss with its trained `amax` and `amin` of whole rows rewritten as searches.

    Returns None if there are none, or if its other results are not just single entries.
    """
    results = dict(loss.results)
    for value in loss.trained - {*loss.searches}:
        found = as_one_segment(loss.reducer, value, results[value])
        if found and _is_plain(found.terms[0].args[1], has_bounded_slopes):
            results[value] = found
    others = (searched := replace(loss, results=results)).without_searches().results
    outputs = over_all_pairs(*(term for x in others.values() for term in x.terms))
    return searched if results != loss.results and all(map(needs_no_sweep, outputs)) else None


def column_of(maximum: Expr) -> Expr:
    return reduce("row_argmax", *maximum.args)


def chosen_scores(entries: Expr) -> dict[Score, Expr]:
    """For the `gathered` entries of a search: each product's scores there, without a gradient."""
    term, top = entries.args
    scores = (x for x in outer_parts(term) if isinstance(x.payload, Score))
    return {x.payload: Expr("gathered", (detached(x), top)) for x in scores}


def swept_for(output: Expr) -> list[Expr]:
    """What the sweeps of a sparse loss must compute in place of `output`."""
    if output.op == "gathered":
        return [*chosen_scores(output).values()]
    return [] if as_pick(output) else [output if output.op == "top" else column_of(output)]


def _is_plain_search(output: Expr) -> bool:
    """Whether `output` is a search's indices or values, over a formula without a reduction."""
    top = output.args[1] if output.op == "gathered" else output
    if top.op != "top" or has_reduction(top.args[0]):
        return False
    return not any(z.per_query for z in own_scores(top))


def needs_no_sweep(output: Expr) -> bool:
    """Whether `output` is a pick that can be computed from one row of each operand."""
    pick = as_pick(output)
    if not pick or may_be_missing(pick[1]) or over_all_pairs(pick[1]):
        return False
    return _is_plain(pick[0], has_constant_slopes)


def _is_plain(entries: Expr, is_safe: Callable[[Expr], bool]) -> bool:
    """Whether one entry and its gradient can be computed without the rest of the row.

    In eager the other entries get a gradient of zero, which an infinite derivative would turn into
    NaN. So every differentiated op must pass `is_safe`.
    """
    trained = filter(is_trained, walk(entries, parts=differentiable_parts))
    return all(is_safe(x) for x in trained if extent(x) & COLUMNS) and not over_all_pairs(entries)
