"""Depthwise `conv1d`: the filters over time of state-space, linear-attention and speech models."""

from collections.abc import Iterator

from fused_backend._torch import size_hint
from fused_backend.formula import unparse
from fused_backend.graph.call import Call
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import Assumptions, describe
from fused_backend.graph.trace import Value
from fused_backend.graph.values import plain_number
from fused_backend.graph.views import Axis, Load
from fused_backend.ops._library import FLOATS
from fused_backend.ops.conv import FILTER_SEQUENCES
from fused_backend.ops.conv.sequence_launch import MOST_STEPS, MOST_TAPS
from fused_backend.patterns.conv.cost import sequence_cost
from fused_backend.patterns.conv.sequence_sides import result_of, signal_of

_AXES = [Axis(0), Axis(1), Axis(2)]


def sequence_matches(layers: list[Value]) -> Iterator[Match]:
    taken = set[Value]()
    for value in layers:
        match = Match(value, {value}, describe(value["input"].shape, value["weight"].shape))
        match.obstacle = _obstacle(value, match.assumptions)
        if not match.obstacle:
            _describe(match, taken)
            taken |= match.covers
        yield match


def _obstacle(value: Value, assumed: Assumptions) -> str | None:
    channels, depth, taps = map(assumed.pin, value["weight"].shape)
    if value.dtype not in FLOATS:
        return f"the kernels do not compute in {value.dtype}"
    if depth != 1 or assumed.pin(value["groups"]) != channels:
        return "among 1-D layers, only those with one filter for each channel have a kernel"
    if max(map(assumed.pin, (*value["stride"], *value["dilation"]))) > 1:
        return "there is no kernel for 1-D layers with a stride or a dilation"
    if taps > MOST_TAPS or size_hint(value.shape[2]) > MOST_STEPS // 2:
        return f"a filter over time may have {MOST_TAPS} taps and {MOST_STEPS // 2} steps at most"
    return None


def _describe(match: Match, taken: set[Value]) -> None:
    value, assumed = match.root, match.assumptions
    reader, left = _padded_by(value, assumed)
    signal = signal_of(reader.args[0], reader, taken)
    result = result_of(value, taken | signal.covers)
    channels_last = _has_channels_last(signal.inputs[0])
    filtered = Call(
        FILTER_SEQUENCES,
        [x.arranged(_AXES) for x in signal.inputs],
        Call.of(value["weight"]).squeeze(1),
        value["bias"] and Call.of(value["bias"]),
        result.gate,
        *map(unparse, (signal.formula, result.formula)),
        left + assumed.pin(value["padding"][0]) - result.first,
        result.end.shape[result.dims[2]],
        channels_last,
    )
    match.replacements[result.end] = _laid_out_like(result.end, filtered, result.dims)
    match.covers |= {reader, *signal.covers, *result.covers}
    match.cost = sequence_cost(value, len(signal.inputs) + bool(result.gate))


def _padded_by(value: Value, assumed: Assumptions) -> tuple[Value, int]:
    """The padding and its zeros on the left, if the op can take it in. Else the layer, and 0."""
    pad = value["input"]
    if pad.name != "constant_pad_nd" or plain_number(pad["value"]) != 0 or pad.cuts(pad["self"]):
        return value, 0
    left, right, *others = sides = pad["pad"] or (0, 0)
    if not all(map(assumed.fixes, sides)) or min(map(size_hint, sides)) < 0:
        return value, 0
    if any(map(assumed.pin, others)) or pad["self"].numel_hint == 0 or not pad.only_user:
        return value, 0
    assumed.pin(right)
    return pad, assumed.pin(left)


def _has_channels_last(load: Load) -> bool:
    strides = dict(zip(load.index, map(size_hint, load.value.strides), strict=True))
    return strides.get(_AXES[1]) == 1 != strides.get(_AXES[2])


def _laid_out_like(end: Value, filtered: Call, dims: tuple[int, ...]) -> Call:
    """The program may take views that only eager's strides allow. Inductor fuses a copy away."""
    order = sorted(range(3), key=lambda dim: -size_hint(end.strides[dim]))
    dense = filtered.permute([dims.index(dim) for dim in order]).contiguous()
    return dense.permute([order.index(dim) for dim in range(3)])
