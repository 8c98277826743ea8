"""The reductions that give one entry of each row, which a row of each operand gives as well."""

from fused_backend.formula.expr import Expr, walk
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.ops.pairs.reductions import reduce
from fused_backend.patterns.contrastive.evaluate import may_be_missing
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.terms import (
    as_pick,
    extent,
    is_scaled,
    is_trained,
    over_all_pairs,
)


def is_sparse(loss: Loss) -> bool:
    """Whether it trains a maximum, and takes nothing but single entries.

    The sweeps then find only the columns, and backward touches only those entries.
    """
    outputs = over_all_pairs(*(term for x in loss.results.values() for term in x.terms))
    maxima = [x for x in outputs if x.op in ("row_max", "row_argmax") and _is_plain(x.args[1])]
    others_are_picks = all(x in maxima or needs_no_sweep(x) for x in outputs)
    return others_are_picks and not loss.trained_parts.isdisjoint(maxima)


def column_of(maximum: Expr) -> Expr:
    return reduce("row_argmax", *maximum.args)


def needs_no_sweep(output: Expr) -> bool:
    """Whether it is a pick that a row of each operand gives."""
    pick = as_pick(output)
    return bool(
        pick and not may_be_missing(pick[1]) and not over_all_pairs(pick[1]) and _is_plain(pick[0])
    )


def _is_plain(entries: Expr) -> bool:
    """Whether one can be computed without the others. Those get a gradient of zero, of which an
    infinite slope would make NaN.
    """
    trained = filter(is_trained, walk(entries, parts=differentiable_parts))
    has_constant_slopes = all(_has_constant_slopes(x) for x in trained if extent(x) & COLUMNS)
    return has_constant_slopes and not over_all_pairs(entries)


def _has_constant_slopes(term: Expr) -> bool:
    return term.op in ("leaf", "add", "sub", "neg", "where") or is_scaled(term)
