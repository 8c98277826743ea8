"""Chains batch norms with the neighbouring convolutions, which take over part of their work."""

from collections.abc import Iterator, Mapping

from fused_backend.graph.call import Call
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Trace, Value
from fused_backend.ops.conv import BATCH_NORM, BATCH_STATISTICS, NORMED_LAYER
from fused_backend.ops.conv.normed_layer import NO_NORM
from fused_backend.patterns.conv.layer import Layer
from fused_backend.patterns.conv.norm_cost import is_applied_on_loading, norm_cost, takes_statistics
from fused_backend.patterns.conv.norms import TrainedNorm, norm_obstacle
from fused_backend.patterns.policy import decide
from fused_backend.patterns.probe import card_of

_Link = TrainedNorm | Layer


def norm_matches(trace: Trace, layers: Mapping[Value, Layer]) -> Iterator[Match]:
    """Yields the matches for batch norms in training.

    `layers` are the convolutions that will be replaced. If a match here covers one of them, it
    supersedes that layer's own match.
    """
    bare = {value: x for value, x in layers.items() if _is_bare(x)}
    chains: dict[Value, list[_Link]] = {}  # keyed by the last value of each chain
    for value in (x for x in trace.named("batch_norm") if x.ndim > 2):
        match = Match(value, {value}, describe(value.shape), obstacle=norm_obstacle(trace, value))
        if match.obstacle:
            yield match
            continue
        norm = TrainedNorm.of(value)
        before, after = _layer_before(norm, bare), _layer_after(norm, bare)
        match.cost = norm_cost(norm, bool(before), bool(after))
        if decide(match.cost, card_of(value.device), trace.policy):
            yield _described(match, [norm])
            continue
        chain: list[_Link] = chains.pop(norm.input, [before]) if before else []
        chain += [norm, after] if after else [norm]
        chains[after.value if after else norm.after.end] = chain
    for chain in chains.values():
        layer = next((x.value for x in chain if isinstance(x, Layer)), None)
        shapes = (layer["input"].shape, layer["weight"].shape) if layer else (chain[0].value.shape,)
        yield _described(Match(layer or chain[0].value, set(), describe(*shapes)), chain)


def _is_bare(layer: Layer) -> bool:
    return not (layer.feeder or layer.after.covers) and layer.input is layer.value["input"]


def _layer_before(norm: TrainedNorm, layers: Mapping[Value, Layer]) -> Layer | None:
    layer = layers.get(norm.input)
    if not layer or not norm.is_only_reader or layer.value.step.modes != norm.value.step.modes:
        return None
    return layer if takes_statistics(layer) else None


def _layer_after(norm: TrainedNorm, layers: Mapping[Value, Layer]) -> Layer | None:
    end = norm.after.end
    layer = layers.get(end.only_user) if end.only_user and not norm.pooling else None
    if not layer or [x for x in layer.value.inputs if x is end] != [layer.input]:
        return None
    is_alike = layer.value.step.modes == norm.value.step.modes and not layer.value.cuts(end)
    return layer if is_alike and is_applied_on_loading(norm, layer) else None


def _described(match: Match, chain: list[_Link]) -> Match:
    """Fills in the match's calls for a chain, in which norms and layers alternate."""
    first, last = chain[0], chain[-1]
    images = first.images() if isinstance(first, TrainedNorm) else first.operand(first.input)
    statistics = Call(BATCH_STATISTICS, images)
    arguments: tuple[object, ...] = NO_NORM
    for link in chain:
        match.assumptions.add(link.assumed)
        if isinstance(link, TrainedNorm):
            match.covers |= link.covers
            match.writes |= link.writes(statistics)
            arguments = link.arguments(statistics)
            continue
        match.covers.add(link.value)
        match.saved_bytes += link.input.bytes_hint * (
            link is not first and link.value.requires_grad
        )
        operands = (link.operand(link.value[name]) for name in ("weight", "bias"))
        window = link.window.plain()[:3]
        op = Call(NORMED_LAYER, images, *operands, *arguments, *window, link is not last)
        images, statistics = op.unpacked(2)
    if isinstance(last, TrainedNorm):
        images = Call(BATCH_NORM, images, *arguments, last.pooling)
    assert images
    match.replacements[last.after.end] = images
    return match
