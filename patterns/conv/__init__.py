"""Two-dimensional convolutions, with the neighbours that would cost a pass over memory."""

from collections.abc import Iterator

from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Trace, Value
from fused_backend.ops._library import FLOATS
from fused_backend.ops.conv import depthwise
from fused_backend.patterns.conv.cost import objection
from fused_backend.patterns.conv.layer import Layer
from fused_backend.patterns.conv.stages import Stage


def find(trace: Trace) -> Iterator[Match]:
    values = [v for v in trace.named("convolution") if v.ndim == 4 and not v["transposed"]]
    layers = {value: Layer.of(value) for value in values if value.dtype in FLOATS}
    if layers:
        # Imported here, because it loads Inductor's lowerings.
        from fused_backend.patterns.conv import layouts

        layouts.register()
    objections = {value: objection(layer) for value, layer in layers.items()}
    _hand_over_stages(layers, objections)
    for value in values:
        match = Match(value, {value}, describe(value["input"].shape, value["weight"].shape))
        if layer := layers.get(value):
            match.covers |= layer.after.covers
            match.replacements[layer.after.end] = layer.replacement()
            match.objection, match.assumptions = objections[value], layer.assumed
        else:
            match.obstacle = f"the kernels do not compute in {value.dtype}"
        yield match


def _hand_over_stages(layers: dict[Value, Layer], objections: dict[Value, str | None]) -> None:
    """A depthwise layer applies, as it reads, the stage of a layer that stays with cuDNN."""
    left = {x.after.end: x for x in layers.values() if objections[x.value] and x.after.covers}
    for layer in layers.values():
        feeder, end = left.get(layer.input), layer.input
        if (
            feeder is None
            or feeder.feeder
            or layer.value.tracked
            or not depthwise.accepts(layer.problem)
        ):
            continue
        readers = {end, layer.value["input"]}  # the second may be a padding
        is_private = all(not x.kept_by and len(x.users) == 1 for x in readers)
        if is_private and end.step.modes == layer.value.step.modes:
            layer.feeder, feeder.after = feeder, Stage(feeder.value)


FAMILY = Family("conv", find, clues=("conv",))
