"""Refuses plans that would add up gradients in another order than eager, where the order matters.

Eager adds all contributions to an entry's gradient, and then multiplies the sum by the derivative
of the step before. If several ops compute that entry, each multiplies its own contribution. The
results agree up to rounding, unless a mask makes a derivative huge: a contribution of zero times an
infinite derivative is NaN, and huge contributions absorb small ones before they cancel.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence, Set
from itertools import chain

from fused_backend.formula.expr import Expr, depending_on, walk
from fused_backend.graph.trace import Value
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.slopes import HUGE_SLOPE, huge_parts, with_huge_slopes
from fused_backend.patterns.contrastive.terms import (
    Refused,
    Score,
    as_pick,
    extent,
    has_reduction,
    own_scores,
    scores_among,
    values_read_by,
)


def refuse_split_gradients(passes: Sequence[Set[Expr]]) -> None:
    """Checks a plan, given the trained parts that each of its passes differentiates."""
    # One pass computes a product twice if it reads it in two orders.
    products = [z.source for parts in passes for z in scores_among([*parts])]
    if sum(map(bool, passes)) < 2 and not _has_repeats(products):
        return
    if _has_repeats([x for parts in passes for x in parts if _is_whole_sum(x)]):
        raise Refused("several passes would take one sum, and each a part of its gradient")
    steps = [_steep_steps(parts) for parts in passes]
    is_shared = _has_repeats([x for own in steps for x in {*map(_in_any_frame, own)}])
    if is_shared or any(_may_cancel(chain(*own.values())) for own in steps):
        raise Refused(f"their gradient would be computed in parts, with {HUGE_SLOPE}")


def refuse_reordered_gradients(loss: Loss, escape: str | None) -> None:
    """Checks a loss before it is planned. `escape` says why its logits are stored, if they are."""
    if escape and any(x.trained for x, _ in loss.escapes) and _steep_steps(loss.trained_parts):
        raise Refused(
            f"{escape}; and their gradient, in two parts, is not proved equal to eager's "
            f"in a loss with {HUGE_SLOPE}"
        )
    # Equal terms become one, so here the contributions are added earlier than in eager.
    terms = Counter(x for value in loss.trained for x in {*loss.results[value].terms})
    repeated = walk(*(x for x, count in terms.items() if count > 1), parts=differentiable_parts)
    if _steep_steps({*repeated}):
        raise Refused(f"the program computes one term twice, with {HUGE_SLOPE}")


def _has_repeats(items: Sequence[Hashable]) -> bool:
    return len({*items}) < len(items)


def _is_whole_sum(part: Expr) -> bool:
    """Whether the part sums whole rows of scores, so that a single infinite entry affects it."""
    return part.op == "row_sum" and bool(own_scores(part)) and not as_pick(part)


def _steep_steps(parts: Set[Expr]) -> dict[Expr, list[Expr]]:
    """Maps each step whose derivative grows with masked scores to the arguments that receive it."""
    scores = (x for x in walk(*parts) if isinstance(x.payload, Score))
    huge = huge_parts(*parts) & depending_on(parts, scores)
    return {x: arguments for x in parts if (arguments := with_huge_slopes(x, huge))}


def _in_any_frame(step: Expr) -> Hashable:
    """Identifies a step, whether a pass reads it along the rows or along the columns."""
    return step if has_reduction(step) else (step.op, frozenset(values_read_by(step)))


def _may_cancel(arguments: Iterable[Expr]) -> bool:
    """Whether the arguments' gradient reaches a product through both sides of a sum."""
    products: dict[Expr, set[Value]] = {}  # those that each part's gradient reaches
    for part in walk(*arguments, parts=differentiable_parts):
        own = {z.source for z in scores_among([part]) if z.trained}
        products[part] = own.union(*(products[x] for x in differentiable_parts(part)))
        is_sum = part.op in ("add", "sub") and all(extent(x) & COLUMNS for x in part.args)
        if is_sum and products[part.args[0]] & products[part.args[1]]:
            return True
    return False
