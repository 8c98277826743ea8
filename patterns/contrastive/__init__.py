"""Contrastive and cross-entropy losses: a softmax over the products of two sets of vectors."""

from collections.abc import Collection, Iterator

from fused_backend._torch import size_hint
from fused_backend.graph.match import Family, Match
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.graph.work import Cost, Estimate, Work, in_a_row
from fused_backend.patterns.contrastive import cost, deferral
from fused_backend.patterns.contrastive.follow import Loss, follow
from fused_backend.patterns.contrastive.infonce import whole_infonce
from fused_backend.patterns.contrastive.near_misses import near_misses, unfinished
from fused_backend.patterns.contrastive.plan import Pass, Plan
from fused_backend.patterns.contrastive.symmetric import with_symmetric_sum
from fused_backend.patterns.probe import card_of


def find(trace: Trace) -> Iterator[Match]:
    losses, refusals = follow(trace)
    for loss in losses:
        if match := _match(trace, loss, refusals) if loss.ends else _returned_head(trace, loss):
            yield match


def _match(trace: Trace, loss: Loss, refusals: dict[Value, str]) -> Match | None:
    match = loss.bare_match(min(loss.ends, key=lambda value: value.step.position))
    if any(x.trained for x in loss.results) and not any(end.trained for end in loss.ends):
        match.obstacle = "the softmax is detached, but other parts of the logits are trained"
        return match
    match.cost = _escape(trace, loss, refusals)
    if not match.cost:
        match.deferrals = deferral.deferrals(loss)
    if whole := whole_infonce(loss):
        match.replacements[whole[0]] = whole[1]
        return match
    results = with_symmetric_sum(loss.results)
    plan = Plan(results.values(), _dependents(results))
    match.replacements = {value: plan.resolve(call) for value, call in results.items()}
    if not plan.passes:
        return None
    if len(plan.passes) > 1:
        match.remainder = f"{len(plan.passes)} ops each compute logits of their own"
    if not match.cost:
        returned = sum(x.value.bytes_hint for x in match.deferrals)
        match.cost = in_a_row([_estimate(work, loss, returned) for work in plan.passes.values()])
    return match


def _returned_head(trace: Trace, loss: Loss) -> Match | None:
    """Logits whose loss is taken outside the graph, if at all."""
    if loss.results or not deferral.is_only_returned(loss):
        return None
    logits = loss.escapes[0][0]
    z, *others = loss.matrices[logits].products
    if others or not logits.tracked or not deferral.is_like_a_head(z):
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


def _dependents(results: Collection[Value]) -> set[Value]:
    """The results, and what is computed from them before the last one is."""
    found, pending = set(results), list(results)
    end = max(value.step.position for value in results)
    while pending:
        users = [x for x in pending.pop().users if x not in found and x.step.position <= end]
        found.update(users)
        pending += users
    return found


def _escape(trace: Trace, loss: Loss, refusals: dict[Value, str]) -> str | None:
    """Logits that are stored anyway would be computed twice."""
    if not loss.escapes:
        return None
    if deferral.is_only_returned(loss):
        obstacle, source = deferral.obstacle(trace, loss), loss.escapes[0][0].step.source
        return obstacle and f"the logits made at {source} are also returned: {obstacle}"
    user = next(user for _, user in loss.escapes if not deferral.is_output(user))
    if isinstance(user, Step):
        return f"the logits are also needed at {user.source}"
    why = f": {refusals[user]}" if user in refusals else ""
    return f"the logits are also needed by {user.origin}{why}"


def _estimate(work: Pass, loss: Loss, returned_bytes: int) -> Cost:
    z = work.logits
    problem = cost.Problem(
        size_hint(z.m),
        size_hint(z.n),
        size_hint(z.d),
        z.dtype,
        training=any(value.tracked for value in loss.results),
        columns=work.columns,
        per_query=z.per_query,
        reduced=work.reduced,
        trains_b=any(x.value and x.value.tracked for x in z.b.parts()),
        returned_bytes=returned_bytes,
    )
    return cost.estimate(problem, card_of(z.device))


FAMILY = Family("contrastive", find, near_misses, unfinished)
