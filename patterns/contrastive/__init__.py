"""Matches losses and searches over the dot products of two sets of vectors.

A match is any pointwise formula of those products that the program reduces along rows. The files of
this package use these terms:

    product     a GEMM `a @ b.T`, with `a` [M, D] and `b` [N, D]
    score       one of its dot products, `<a[i], b[j]>`
    entry       one element of an [M, N] matrix that is computed from the scores
    pick        a reduction that takes one entry from each row, such as the label's logit
    search      a top-k of each row, or the best entry in each segment of a row
    pass        one call of an op over all M x N pairs
    sweep       one traversal of the rows within a pass
    trained     requires grad, and the program's backward can reach it
    general op  `fused::_reduce_pairs`, whose kernels are generated from the formula

docs/architecture.md follows one loss through these files.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from fused_backend._torch import size_hint
from fused_backend.graph.match import Family, Match
from fused_backend.graph.trace import Step, Trace
from fused_backend.graph.work import Estimate, Work, in_a_row
from fused_backend.patterns.contrastive import deferral
from fused_backend.patterns.contrastive.batching import batched
from fused_backend.patterns.contrastive.evaluate import Plan
from fused_backend.patterns.contrastive.general import general_plan
from fused_backend.patterns.contrastive.gradient_order import refuse_reordered_gradients
from fused_backend.patterns.contrastive.inductor_cost import as_inductor_fuses
from fused_backend.patterns.contrastive.infonce import whole_infonce
from fused_backend.patterns.contrastive.losses import Loss, find_losses
from fused_backend.patterns.contrastive.near_misses import near_misses, unfinished
from fused_backend.patterns.contrastive.search_plan import search_plan
from fused_backend.patterns.contrastive.single_entries import with_ties_searched
from fused_backend.patterns.contrastive.terms import Refused
from fused_backend.patterns.contrastive.tuned import tuned_plan
from fused_backend.patterns.policy import decide, is_much_leaner
from fused_backend.patterns.probe import card_of

# The general op must be this many microseconds faster than the hand-written kernels to be
# preferred, since each new formula has to be compiled.
_WORTH_GENERATING = 100


def find(trace: Trace) -> Iterator[Match]:
    for loss in find_losses(trace).losses:
        if match := _match(trace, loss) if loss.root else _returned_head(trace, loss):
            yield match


def _match(trace: Trace, loss: Loss) -> Match:
    root = loss.root
    assert root
    escape = _escape(trace, loss)
    deferrals = [] if escape else deferral.deferrals(loss)
    match = loss.bare_match(root)
    if whole := whole_infonce(loss):
        match.replacements[whole[0]] = whole[1]
        return match
    if loss.has_unread_gradient:
        return loss.bare_match(root, "some logits are trained, and others are detached or unused")
    returned_bytes = sum(x.value.bytes_hint for x in deferrals)
    try:
        refuse_reordered_gradients(loss, escape)
        plan = _sparse_plan(loss, trace.policy) or _whole_plan(loss, trace.policy, returned_bytes)
    except Refused as refusal:
        return loss.bare_match(root, str(refusal))
    match = plan.loss.bare_match(root)
    match.replacements, match.deferrals = plan.replacements, deferrals
    match.untrained = plan.loss.results.keys() - plan.loss.trained
    match.cost = escape or as_inductor_fuses(in_a_row(plan.costs), loss)
    if len(plan.costs) > 1:
        match.remainder = f"{len(plan.costs)} ops each compute logits of their own"
    return match


def _sparse_plan(loss: Loss, policy: str) -> Plan | None:
    """A plan that computes the loss's trained `amax` and `amin` as searches, or None.

    It is used only if it pays even when every row has ties, a case that the general op handles
    faster.
    """
    if not (searched := with_ties_searched(loss)):
        return None
    with suppress(Refused):
        plan = _whole_plan(searched, policy, 0)
        if not decide(in_a_row(plan.costs), card_of(loss.reach.device), policy):
            return plan
    return None


def _whole_plan(loss: Loss, policy: str, returned_bytes: int) -> Plan:
    plan, others = search_plan(loss), loss.without_searches()
    return _joined(plan, _plan(batched(others), policy, returned_bytes)) if others.results else plan


def _joined(searches: Plan, others: Plan) -> Plan:
    if not searches.replacements:
        return others
    loss = replace(
        others.loss,
        results={x: searches.loss.results[x] for x in searches.replacements} | others.loss.results,
        trained=(searches.loss.trained & searches.replacements.keys()) | others.loss.trained,
    )
    return Plan(loss, searches.replacements | others.replacements, searches.costs + others.costs)


def _plan(loss: Loss, policy: str, returned_bytes: int) -> Plan:
    """Chooses the hand-written kernels, unless the general op is faster or only it would pay.

    The general op may be faster where the hand-written kernels recompute a GEMM, or where their
    main loop is slower than cuBLAS. The policy "memory" also chooses it where it stores much less.
    """
    tuned, card = tuned_plan(loss, returned_bytes), card_of(loss.reach.device)
    if not tuned:
        return general_plan(loss, policy, returned_bytes)

    # Hopper's fused cross-entropy skips rows with an ignored label. No estimate can foresee that
    # gain, so the general op never displaces it on speed alone.
    is_at_its_best = tuned.is_whole and card.takes_hopper_kernels
    margin = math.inf if is_at_its_best else _WORTH_GENERATING

    def rank(plan: Plan, handicap: float = 0) -> tuple[bool, float]:
        cost = as_inductor_fuses(in_a_row(plan.costs), loss)
        time = card.gpu_time(cost.ours) if isinstance(cost, Estimate) else math.inf
        reason = decide(cost, card, "auto" if policy == "always" else policy)
        return reason is not None, time + handicap

    is_declined, time = rank(tuned)
    if is_declined or not is_at_its_best:
        with suppress(Refused):
            general = general_plan(loss, policy, returned_bytes)
            own = rank(general, margin)
            is_leaner = policy == "memory" and not own[0] and _is_much_leaner(general, tuned)
            if is_leaner or own < (is_declined, time):
                return general
    return tuned


def _is_much_leaner(plan: Plan, other: Plan) -> bool:
    ours, theirs = in_a_row(plan.costs), in_a_row(other.costs)
    if isinstance(ours, Estimate) and isinstance(theirs, Estimate):
        return is_much_leaner(ours.ours, theirs.ours)
    return False


def _returned_head(trace: Trace, loss: Loss) -> Match | None:
    """The match for a head whose logits are only returned, and may be computed lazily.

    Their loss, if there is one, is computed outside the graph.
    """
    if loss.results or len(loss.reach.products) > 1 or not deferral.is_only_returned(loss):
        return None
    logits, z = loss.escapes[0][0], loss.reach.whole_score(loss.reach.first)
    if not logits.requires_grad or logits.ndim < 2 or not deferral.is_like_a_head(z):
        return None
    if obstacle := deferral.obstacle(trace, loss):
        return loss.bare_match(logits, f"the logits are returned, and not deferred: {obstacle}")
    match = loss.bare_match(logits)
    match.deferrals = deferral.deferrals(loss)
    match.cost = Estimate(
        Work(peak_bytes=size_hint((z.m + z.n) * z.d) * z.dtype.itemsize),
        Work(peak_bytes=match.saved_bytes),
        if_slower="the logits are small beside the copy of the weight that deferring takes",
        is_for_memory=True,
    )
    return match


def _escape(trace: Trace, loss: Loss) -> str | None:
    """The reason to decline if the logits are stored anyway, as they would be computed twice."""
    if not loss.escapes:
        return None
    if deferral.is_only_returned(loss):
        obstacle, source = deferral.obstacle(trace, loss), loss.escapes[0][0].step.source
        return obstacle and f"the logits made at {source} are also returned: {obstacle}"
    user = next(user for _, user in loss.escapes if not deferral.is_output(user))
    if isinstance(user, Step):
        return f"the logits are also needed at {user.source}"
    why = f": {loss.refusals[user]}" if user in loss.refusals else ""
    return f"the logits are also needed by {user.origin}{why}"


FAMILY = Family("contrastive", find, near_misses, unfinished)
