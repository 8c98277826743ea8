"""Reports all-pairs products that end in a reduction but cannot be fused, with the reason."""

from collections.abc import Iterator

from fused_backend._torch import size_hint
from fused_backend.graph.contraction import contraction
from fused_backend.graph.fates import final_reductions
from fused_backend.graph.ledger import tensors_in
from fused_backend.graph.match import Match
from fused_backend.graph.record import example
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.patterns.contrastive import deferral
from fused_backend.patterns.contrastive.losses import Loss, find_losses
from fused_backend.patterns.contrastive.products import is_scores
from fused_backend.patterns.contrastive.terms import NO_SUCH_STEP

_BY_DIFFERENCES = "torch computes these distances from differences, and not from a product"


def near_misses(trace: Trace) -> Iterator[Match]:
    (losses, refusals), reductions = find_losses(trace), final_reductions(trace)
    for loss in (x for x in losses if not x.root):
        reach, end = loss.reach, reductions.get(loss.reach.first)
        if end and (reach.has_softmax or reach.looks_like_scores):
            yield loss.bare_match(end, _obstacle(loss, reductions))
        elif deferral.is_like_a_head(reach.whole_score(reach.first)) and (use := _hidden_use(loss)):
            yield loss.bare_match(reach.first, use)
    known = {value for loss in losses for value in loss.reach.matrices}
    for value in (x for x in trace.values if x in reductions and x not in known):
        if value.name == "_cdist_forward" and value["p"] != 0:
            width, reason = value.args[0].shape[-1], _BY_DIFFERENCES
        elif value in refusals and (found := contraction(value)):
            width, reason = found.length, refusals[value]
        else:
            continue
        is_loss = reductions[value].name == "cross_entropy" or is_scores(value, width)
        if is_loss and not known.intersection(value.inputs):
            shapes = describe(*(x.shape for x in value.inputs[-2:]))
            yield Match(value, {value}, shapes, obstacle=reason, saved_bytes=value.bytes_hint)


def unfinished(trace: Trace) -> Iterator[Value]:
    """Logits that leave the graph before any loss is taken of them."""
    for loss in (x for x in find_losses(trace).losses if not x.root and x.reach.looks_like_scores):
        yield from (loss.reach.first for _, user in loss.escapes if deferral.is_output(user))


def _obstacle(loss: Loss, reductions: dict[Value, Value]) -> str:
    uses = [(x, user) for x, user in loss.escapes if isinstance(user, Value)]
    uses.sort(key=lambda use: use[1] not in loss.refusals)
    for logits, user in uses:
        if user in loss.refusals or user in reductions or user is reductions.get(logits):
            refusal = loss.refusals.get(user)
            cause = refusal.value or user if refusal else user
            return f"the logits go through {cause.origin}: {refusal or NO_SUCH_STEP}"
    if hidden := _hidden_use(loss):
        return hidden
    if loss.escapes:
        use = loss.escapes[0][1]
        step = use if isinstance(use, Step) else use.step
        return f"the scores are also needed at {step.source}"
    return "only single entries are taken, and the fused losses reduce whole rows"


def _hidden_use(loss: Loss) -> str | None:
    """The reason to report if the logits go into an op that the backend cannot see into."""
    for logits, user in loss.escapes:
        if not isinstance(user, Step) or deferral.is_output(user):
            continue
        results = tensors_in(example(user.node))
        # An op with a result as large as the logits would be a layer, and not a loss.
        if all(size_hint(x.numel()) < logits.numel_hint for x in results):
            return (
                f"the logits go into a custom function, a hook or another op at {user.source}"
                " that the backend cannot read"
            )
    return None
