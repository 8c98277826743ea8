"""Algebraic rules that rewrite a loss's reductions into those that the hand-written kernels have.

The generated kernels need none of these rules, and compute the program's own formula.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from fused_backend.formula.expr import Expr, call, substituted, walk
from fused_backend.patterns.contrastive import shifts
from fused_backend.patterns.contrastive.linear_sums import linear_sum
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.one_column import one_column
from fused_backend.patterns.contrastive.terms import as_pick, is_reduction, own_scores

# A rule takes a reduction, and gives an equal formula or None.
_RULES: dict[str, tuple[Callable[[Expr, torch.device], Expr | None], ...]] = {
    "row_sum": (linear_sum, shifts.sum_of_exponentials),
    **dict.fromkeys(("row_finite_max", "row_exp_sum"), (shifts.softmax_state,)),
    **dict.fromkeys(("row_max", "row_argmax"), (shifts.maximum,)),
}


def with_rules_applied(loss: Loss) -> Loss:
    device, before = loss.reach.device, [x for own in loss.results.values() for x in own.terms]
    terms = before
    while found := _rewrites(walk(*terms), device):
        terms = substituted(terms, found)
    if terms is before:
        return loss
    terms = substituted(terms, _maxima_from_masked_sums(walk(*terms), {*loss.parts}, device))
    after, entropies = dict(zip(before, terms, strict=True)), loss.reducer.losses
    entropies |= {after[x]: entropies[x] for x in before if x in entropies}
    results = {
        value: outcome._replace(parts=tuple((after[x], rows) for x, rows in outcome.parts))
        for value, outcome in loss.results.items()
    }
    return replace(loss, results=results)


def _rewrites(parts: list[Expr], device: torch.device) -> dict[Expr, Expr]:
    in_a_softmax = {x.args[1] for x in parts if x.op == "row_exp_sum"}
    found: dict[Expr, Expr | None] = {}
    for part in (x for x in parts if is_reduction(x) and own_scores(x)):
        if pick := as_pick(part):
            if pick[0] in in_a_softmax:
                found[part] = shifts.entry(part.args[0], *pick, device)
        else:
            results = (rule(part, device) for rule in _RULES.get(part.op, ()))
            found[part] = next(filter(None, results), None)
    return {part: equal for part, equal in found.items() if equal}


def _maxima_from_masked_sums(
    parts: list[Expr], given: Collection[Expr], device: torch.device
) -> dict[Expr, Expr]:
    """Rewrites a maximum taken before one column is masked, so that it needs no pass of its own.

    That maximum is the greater of the masked entry and the maximum of the other entries, which
    their sum of exponentials has already found.
    """
    summed = {x.args[1]: x for x in parts if x.op == "row_exp_sum"}
    apart: dict[Expr, Expr] = {}
    for term, reduction in summed.items():
        marked = one_column(term, reduction.args[0], device)
        if marked and reduction not in given and marked.others not in summed:
            apart[marked.others] = call("where", marked.test, marked.others, marked.others)
    maxima = (x for x in parts if x.op in ("row_max", "row_finite_max") and x.args[1] in apart)
    return {x: Expr(x.op, (x.args[0], apart[x.args[1]])) for x in maxima}
