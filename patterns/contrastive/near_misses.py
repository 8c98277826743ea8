"""Products of all pairs that end in a reduction, but in none that is fused, and why not."""

from collections.abc import Iterator

from torch import nn

from fused_backend._torch import size_hint
from fused_backend.graph.contraction import contraction
from fused_backend.graph.fates import final_reductions
from fused_backend.graph.ledger import tensors_in
from fused_backend.graph.match import Match
from fused_backend.graph.record import example
from fused_backend.graph.sizes import Size, describe
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.graph.values import is_cast
from fused_backend.graph.views import is_rearrangement
from fused_backend.patterns.contrastive import deferral
from fused_backend.patterns.contrastive.follow import Loss, follow

_DISTANCES = ("_cdist_forward", "_euclidean_dist")


def near_misses(trace: Trace) -> Iterator[Match]:
    (losses, refusals), reductions = follow(trace), final_reductions(trace)
    for loss in (x for x in losses if not x.ends):
        source, z = next(iter(loss.matrices)), loss.first_product
        has_softmax = any(matrix.normalised for matrix in loss.matrices.values())
        if source in reductions and (has_softmax or _is_scores(source, z.d, reductions[source])):
            yield loss.bare_match(reductions[source], _obstacle(loss, refusals, reductions))
        elif deferral.is_like_a_head(z) and (hidden := _hidden_use(loss)):
            yield loss.bare_match(source, hidden)
    known = {value for loss in losses for value in loss.matrices}
    for value in (x for x in trace.values if x in reductions and x not in known):
        if value.name in _DISTANCES and value.get("p") != 0:
            width, reason = value.args[0].shape[-1], "the fused losses take products, not distances"
        elif value in refusals and (found := contraction(value)):
            width, reason = found.length, refusals[value]
        else:
            continue
        if not known.intersection(value.inputs) and _is_scores(value, width, reductions[value]):
            shapes = describe(*(x.shape for x in value.inputs[-2:]))
            yield Match(value, {value}, shapes, obstacle=reason, saved_bytes=value.bytes_hint)


def unfinished(trace: Trace) -> Iterator[Value]:
    """Logits that leave the graph before any loss is taken of them."""
    for loss in (x for x in follow(trace).losses if not x.ends):
        if _is_scores(source := next(iter(loss.matrices)), loss.first_product.d):
            yield from (source for _, user in loss.escapes if deferral.is_output(user))


def _is_scores(product: Value, width: Size, end: Value | None = None) -> bool:
    """Whether a product looks like one of all pairs, and not like a layer's output."""
    if end and end.name == "cross_entropy":
        return True
    sizes = [size for size in map(size_hint, product.shape) if size != 1]
    if len(sizes) < 2:
        return False
    if any(map(_is_parameter, product.inputs)):
        return deferral.widens_like_a_head(sizes[-1], width)
    return sizes[-1] > size_hint(width) or sizes[-1] == sizes[-2]


def _is_parameter(operand: Value) -> bool:
    while is_cast(operand) or is_rearrangement(operand):
        operand = operand.args[0]
    return isinstance(example(operand.step.node), nn.Parameter)


def _obstacle(loss: Loss, refusals: dict[Value, str], reductions: dict[Value, Value]) -> str:
    for logits, user in loss.escapes:
        is_on_the_way = user in reductions or user is reductions.get(logits)
        if isinstance(user, Value) and user in refusals and is_on_the_way:
            return f"the logits go through {user.origin}: {refusals[user]}"
    end = reductions[next(iter(loss.matrices))]
    return _hidden_use(loss) or f"the logits end in {end.origin}, and only a softmax loss is fused"


def _hidden_use(loss: Loss) -> str | None:
    for logits, user in loss.escapes:
        if not isinstance(user, Step) or deferral.is_output(user):
            continue
        results = tensors_in(example(user.node))  # of their size, they would be a layer's
        if all(size_hint(x.numel()) < logits.numel_hint for x in results):
            return (
                f"the logits go into a custom function, a hook or another op at {user.source}"
                " that the backend cannot read"
            )
    return None
