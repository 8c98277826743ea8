"""Depthwise `conv1d`: the filters over time of state-space, linear-attention and speech models."""

from collections.abc import Iterator

from fused_backend._torch import size_hint
from fused_backend.formula import unparse
from fused_backend.graph.call import Call
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import Assumptions, describe
from fused_backend.graph.trace import Value
from fused_backend.graph.values import plain_number
from fused_backend.graph.views import Along, Axis, Load, view_map
from fused_backend.ops._checks import FLOATS
from fused_backend.ops.conv import FILTER_SEQUENCES
from fused_backend.ops.conv.sequence_launch import MOST_STEPS, MOST_TAPS, TAPS_AT_ONCE
from fused_backend.patterns.conv.cost import sequence_cost
from fused_backend.patterns.conv.sequence_sides import Result, result_of, signal_of

_AXES = [Axis(0), Axis(1), Axis(2)]


def skips_steps(layer: Value) -> bool:
    """Whether the layer is depthwise with a stride or a dilation. It then runs as a 2-D layer."""
    is_depthwise = size_hint(layer["weight"].shape[1]) == 1 < size_hint(layer["groups"])
    return is_depthwise and max(map(size_hint, (*layer["stride"], *layer["dilation"]))) > 1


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
        return "there is no kernel for a single channel with a stride or a dilation"
    if taps > MOST_TAPS or size_hint(value.shape[2]) > MOST_STEPS // 2:
        return f"a filter over time may have {MOST_TAPS} taps and {MOST_STEPS // 2} steps at most"
    return None


def _describe(match: Match, taken: set[Value]) -> None:
    value, assumed = match.root, match.assumptions
    reader, left = _padded_by(value, assumed)
    signal = signal_of(reader.args[0], reader, taken)
    is_long = assumed.pin(value["weight"].shape[2]) > TAPS_AT_ONCE
    result = Result(value) if is_long else result_of(value, taken | signal.covers, assumed)
    channels_last = _has_channels_last(signal.inputs[0])
    inputs, gate, parts = signal.inputs, result.gate, signal.parts
    streams = [*inputs, *filter(None, [gate])]
    if len(inputs) == 2 and (found := _as_parts(streams, assumed) or _as_parts(inputs, assumed)):
        whole, parts = found
        inputs = [whole]
    filtered = Call(
        FILTER_SEQUENCES,
        [x.arranged(_AXES) for x in inputs],
        Call.of(value["weight"]).squeeze(1),
        value["bias"] and Call.of(value["bias"]),
        gate.arranged(_AXES) if gate and len(parts) < 3 else None,
        *map(unparse, (signal.formula, result.formula)),
        left + assumed.pin(value["padding"][0]) - result.first,
        result.end.shape[result.dims[2]],
        channels_last,
        [*parts],
    )
    match.replacements[result.end] = filtered.permute([*map(result.dims.index, range(3))])
    match.covers |= {reader, *signal.covers, *result.covers}
    match.cost = sequence_cost(value, len(streams))


def _padded_by(value: Value, assumed: Assumptions) -> tuple[Value, int]:
    """Returns the preceding padding op and its left padding if it can be fused, else (layer, 0)."""
    pad = value["input"]
    if pad.name != "constant_pad_nd" or plain_number(pad["value"]) != 0 or pad.cuts(pad["self"]):
        return value, 0
    left, right, *others = sides = pad["pad"] or (0, 0)
    if not all(map(assumed.fixes, sides)) or min(map(size_hint, sides)) < 0:
        return value, 0
    if any(map(assumed.pin, others)) or not pad.only_user:
        return value, 0
    if not assumed.hold(pad["self"].shape[2] > 0):
        return value, 0
    assumed.pin(right)
    return pad, assumed.pin(left)


def _as_parts(loads: list[Load], assumed: Assumptions) -> tuple[Load, tuple[int, ...]] | None:
    """Recognises loads that together are all the equal channel chunks of one tensor.

    Returns that tensor and the chunk index of each load, or None.
    """
    first, parts = loads[0], list[int]()
    if _AXES[1] not in first.index or not all(view_map(x.value) for x in loads):
        return None
    whole, dim = first.value.args[0], first.index.index(_AXES[1])
    size = first.value.shape[dim]
    for load in loads:
        runs = view_map(load.value) or []
        is_alike = load.value.args[0] is whole and load.index == first.index
        if not is_alike or load.value.cuts(whole) or len(runs) != 3:
            return None
        *others, cut = runs[:dim] + runs[dim + 1 :] + [runs[dim]]
        if not isinstance(cut, Along) or (cut.dim, cut.step) != (dim, 1):
            return None
        parts.append(size_hint(cut.start) // size_hint(size))
        are_whole = all(x == Along(n + (n >= dim)) for n, x in enumerate(others))
        if not (are_whole and assumed.hold(cut.start == parts[-1] * size)):
            return None
    are_all = sorted(parts) == [*range(len(loads))]
    if are_all and assumed.hold(whole.shape[dim] == len(loads) * size):
        return Load(whole, first.index), tuple(parts)
    return None


def _has_channels_last(load: Load) -> bool:
    strides = dict(zip(load.index, map(size_hint, load.value.strides), strict=True))
    return strides.get(_AXES[1]) == 1 != strides.get(_AXES[2])
