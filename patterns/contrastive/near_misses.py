"""Products of all pairs that end in a reduction, but in none that is fused, and why not."""

from collections.abc import Iterator

from fused_backend._torch import size_hint
from fused_backend.graph.contraction import contraction
from fused_backend.graph.fates import final_reductions
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.patterns.contrastive import deferral
from fused_backend.patterns.contrastive.follow import Followed, Loss

_DISTANCES = ("_cdist_forward", "_euclidean_dist")


def near_misses(trace: Trace, followed: Followed) -> Iterator[Match]:
    reductions = final_reductions(trace)

    def is_scores(value: Value, width: int) -> bool:
        """A layer's output is no wider than its input, or goes on to another layer."""
        end = reductions.get(value)
        return bool(end and (end.name == "cross_entropy" or _widens(value, width)))

    for loss in (x for x in followed.losses if not x.ends):
        source, z = next(iter(loss.matrices)), loss.first_product
        if is_scores(source, size_hint(z.d)):
            match = loss.bare_match(reductions[source])
            match.obstacle = _obstacle(loss, followed.refusals, reductions)
            yield match
        elif deferral.is_like_a_head(z) and (hidden := _hidden_use(loss)):
            match = loss.bare_match(source)
            match.obstacle = hidden
            yield match
    known = {value for loss in followed.losses for value in loss.matrices}
    for value in (x for x in trace.values if x in reductions and x not in known):
        if value.name in _DISTANCES and value.get("p") != 0:
            width, reason = value.args[0].shape[-1], "the fused losses take products, not distances"
        elif value in followed.refusals and (found := contraction(value)):
            width, reason = found.length, followed.refusals[value]
        else:
            continue
        if not known.intersection(value.inputs) and is_scores(value, size_hint(width)):
            shapes = describe(*(x.shape for x in value.inputs[-2:]))
            yield Match(value, {value}, shapes, obstacle=reason, saved_bytes=value.bytes_hint)


def unfinished(followed: Followed) -> Iterator[Value]:
    """Logits that leave the graph before any loss is taken of them."""
    for loss in (x for x in followed.losses if not x.ends):
        if _widens(source := next(iter(loss.matrices)), size_hint(loss.first_product.d)):
            yield from (source for _, user in loss.escapes if deferral.is_output(user))


def _widens(product: Value, width: int) -> bool:
    """Whether it has more columns than its operands have features, and more than one row."""
    sizes = [size for size in map(size_hint, product.shape) if size != 1]
    return len(sizes) > 1 and sizes[-1] > width


def _obstacle(loss: Loss, refusals: dict[Value, str], reductions: dict[Value, Value]) -> str:
    for logits, user in loss.escapes:
        is_on_the_way = user in reductions or user is reductions.get(logits)
        if isinstance(user, Value) and user in refusals and is_on_the_way:
            return f"the logits go through {user.origin}: {refusals[user]}"
    end = reductions[next(iter(loss.matrices))]
    return _hidden_use(loss) or f"the logits end in {end.origin}, and only a softmax loss is fused"


def _hidden_use(loss: Loss) -> str | None:
    for _, user in loss.escapes:
        if isinstance(user, Step) and not deferral.is_output(user):
            return (
                f"the logits go into a custom function, a hook or another op at {user.source}"
                " that the backend cannot read"
            )
    return None
