"""Finds convolutions over images and over time, and the neighbouring ops to fuse into them."""

import re
from collections.abc import Iterator
from itertools import chain

from fused_backend._downstream import written_inputs
from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.match import Family, Match
from fused_backend.graph.nodes import target_name
from fused_backend.graph.sizes import Assumptions, describe
from fused_backend.graph.trace import Storage, Trace, Value
from fused_backend.ops._checks import FLOATS
from fused_backend.ops.conv import depthwise
from fused_backend.patterns.conv import separable
from fused_backend.patterns.conv.blurred_formulas import blur_matches
from fused_backend.patterns.conv.cost import costs_of
from fused_backend.patterns.conv.layer import Layer
from fused_backend.patterns.conv.norm_chains import norm_matches
from fused_backend.patterns.conv.sequences import sequence_matches, skips_steps
from fused_backend.patterns.conv.stages import Stage
from fused_backend.patterns.policy import decide
from fused_backend.patterns.probe import card_of

# In-place ops whose gradient does not need the overwritten contents. They are known by name,
# because the recorder cannot run an in-place op on an input that requires grad.
_NEED_NO_OLD_CONTENTS = r"(\w+_)?i?(relu|add|sub|copy|fill|zero|setitem)_*"


def find(trace: Trace) -> Iterator[Match]:
    values = [v for v in trace.named("convolution") if not (v["transposed"] or _is_degenerate(v))]
    images = [x for x in values if x.ndim == 4 or (x.ndim == 3 and skips_steps(x))]
    sequences = [x for x in values if x.ndim == 3 and not skips_steps(x)]
    obstacle = _overwritten_input(trace) if values else None
    for match in chain(_image_matches(trace, images), sequence_matches(sequences)):
        match.obstacle = match.obstacle or obstacle
        yield match


def _overwritten_input(trace: Trace) -> str | None:
    """Returns an obstacle if the graph overwrites one of its inputs that requires grad.

    After `F.silu(x, inplace=True)` on a graph's input, AOTAutograd's backward reads the input's old
    contents, and raises. Inductor avoids that only through the copy that it makes for its own
    convolutions. The same can happen to any op that has read the input before the write.
    """
    written = {x.storage for node in written_inputs(trace.module) for x in trace.steps[node].makes}
    if not written:
        return None
    read = set[Storage]()
    for value in trace.values:
        if value.in_place and value.trained and value.storage in written:
            step = value.step
            was_read = value.storage is step.reads[0].storage and value.storage in read
            if was_read or not re.fullmatch(_NEED_NO_OLD_CONTENTS, target_name(step.node)):
                return f"a trained input of the graph is overwritten at {step.source}"
        read |= {x.storage for x in value.inputs} - {value.storage}
    return None


def _image_matches(trace: Trace, values: list[Value]) -> Iterator[Match]:
    layers = {value: Layer.of(value, Assumptions()) for value in values if value.dtype in FLOATS}
    taken = set[Value]()
    for match in blur_matches(_of_images(layers)):
        if not decide(match.cost, card_of(match.root.device), trace.policy):
            taken |= match.covers
            yield match
    layers = {value: x for value, x in layers.items() if value not in taken}
    costs = costs_of(layers.values(), may_time=trace.policy != "always")
    _hand_over_stages(layers, {x for x, cost in costs.items() if decide(cost, card_of(x.device))})
    pairs = _separable_pairs(_of_images(layers))
    firsts = {layers[second].input for second in pairs}
    singles = (x for x in _of_images(layers) if x not in firsts and x not in pairs)
    ours = {x: layers[x] for x in singles if not decide(costs[x], card_of(x.device), trace.policy)}
    for match in norm_matches(trace, ours):
        taken |= match.covers
        yield match
    for value in (v for v in values if v not in firsts and v not in taken):
        match = Match(value, {value}, describe(value["input"].shape, value["weight"].shape))
        if layer := layers.get(value):
            match.covers |= layer.after.covers
            in_two_passes = pairs.get(value) or separable.by_its_factors(layer)
            match.replacements[layer.after.end] = in_two_passes or layer.replacement()
            if value in pairs:
                match.covers.add(layer.input)
            match.cost, match.assumptions = costs[value], layer.assumed
        else:
            match.obstacle = f"the kernels do not compute in {value.dtype}"
        yield match


def _of_images(layers: dict[Value, Layer]) -> dict[Value, Layer]:
    return {value: x for value, x in layers.items() if value.ndim == 4}


def near_misses(trace: Trace) -> Iterator[Match]:
    for value in trace.named("convolution"):
        if (value["transposed"] or value.ndim > 4) and not _is_degenerate(value):
            kind = "transposed" if value["transposed"] else f"{value.ndim - 2}-D"
            shapes = describe(value["input"].shape, value["weight"].shape)
            yield Match(value, {value}, shapes, obstacle=f"there is no kernel for {kind} layers")


def _is_degenerate(conv: Value) -> bool:
    """Whether it lacks channels, taps or pixels. torch allows some such layers; our op does not."""
    return 0 in map(size_hint, (*conv["weight"].shape, *conv["input"].shape[1:]))


def _hand_over_stages(layers: dict[Value, Layer], declined: set[Value]) -> None:
    """Moves the epilogue of a layer that stays with cuDNN into the depthwise layer that follows.

    The depthwise layer applies it as a prologue, while loading its input.
    """
    left = {x.after.end: x for x in layers.values() if x.value in declined and x.after.covers}
    for layer in layers.values():
        feeder, end = left.get(layer.input), layer.input
        if (
            feeder is None
            or feeder.feeder
            or layer.value.requires_grad
            or not depthwise.accepts(layer.geometry)
        ):
            continue
        if layer.is_only_reader() and end.step.modes == layer.value.step.modes:
            layer.feeder, feeder.after = feeder, Stage(feeder.value)


def _separable_pairs(layers: dict[Value, Layer]) -> dict[Value, Call]:
    """Finds row and column filters that can be one op. Maps each second layer to that op's call."""
    pairs: dict[Value, Call] = {}
    for value, second in layers.items():
        if second.input in layers and second.input not in pairs:
            first = Layer.of(second.input, second.assumed)
            first.feeder = layers[second.input].feeder
            if call := separable.as_one(first, second):
                pairs[value] = call
    return pairs


def _follow_inductors_layouts() -> None:
    from fused_backend.ops.conv import layouts  # imported late: it loads Inductor's lowerings

    layouts.register()


FAMILY = Family("conv", find, near_misses, prepare_inductor=_follow_inductors_layouts)
