"""Contrastive and cross-entropy losses: a softmax over the products of two sets of vectors."""

from collections.abc import Collection, Iterator

from fused_backend._torch import size_hint
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.patterns.contrastive import cost
from fused_backend.patterns.contrastive.follow import Loss, follow
from fused_backend.patterns.contrastive.infonce import whole_infonce
from fused_backend.patterns.contrastive.plan import Pass, Plan
from fused_backend.patterns.contrastive.symmetric import with_symmetric_sum


def find(trace: Trace) -> Iterator[Match]:
    return filter(None, map(_match, follow(trace)))


def _match(loss: Loss) -> Match | None:
    ends = [loss.near_miss[0]] if loss.near_miss else loss.ends
    root = min(ends, key=lambda value: value.step.position)
    first = next(iter(loss.matrices.values())).products[0]
    shapes = describe((first.m, first.d), (first.m, first.n, first.d)[not first.per_query :])
    match = Match(root, {*loss.matrices, *loss.results}, shapes)
    if loss.near_miss:
        match.obstacle = loss.near_miss[1]
        return match
    if any(x.trained for x in loss.results) and not any(end.trained for end in loss.ends):
        match.obstacle = "the softmax is detached, but other parts of the logits are trained"
        return match
    if not loss.escapes:
        sources = {source for matrix in loss.matrices.values() for source in matrix.sources}
        match.saved_bytes = sum(source.bytes_hint for source in sources)
    if whole := whole_infonce(loss):
        match.replacements[whole[0]] = whole[1]
        return match
    results = with_symmetric_sum(loss.results)
    plan = Plan(results.values(), _dependents(results))
    match.replacements = {value: plan.resolve(call) for value, call in results.items()}
    if not plan.passes:
        return None
    training = any(value.tracked for value in loss.results)
    objections = (_objection(work, training) for work in plan.passes.values())
    match.objection = _escape(loss) or next(filter(None, objections), None)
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


def _escape(loss: Loss) -> str | None:
    """Logits that are stored anyway would be computed twice."""
    if not loss.escapes:
        return None
    value, user = loss.escapes[0]
    stored = (
        f"which keeps {value.bytes_hint / 1e6:,.0f} MB in memory"
        if value.bytes_hint >= 1e6
        else "which stores them"
    )
    if isinstance(user, Step) and user.node.op == "output":
        return f"the logits made at {value.step.source} are also returned, {stored}"
    where = user.source if isinstance(user, Step) else user.step.source
    return f"the logits are also needed at {where}, {stored}"


def _objection(work: Pass, training: bool) -> str | None:
    z = work.logits
    return cost.objection(
        size_hint(z.m),
        size_hint(z.n),
        size_hint(z.d),
        z.dtype,
        training=training,
        columns=work.columns,
        per_query=z.per_query,
        reduced=work.reduced,
        device=z.device,
    )


FAMILY = Family("contrastive", find)
