"""When replacing a batch norm in training pays, and what work a neighbouring layer takes over.

Memory traffic is counted in passes. One pass reads or writes a tensor of the size of the norm's
input.
"""

from fused_backend.formula import parse
from fused_backend.formula.expr import walk
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._target import assumed, convolution_allows_tf32
from fused_backend.ops.conv import depthwise, launch
from fused_backend.patterns.conv.layer import Layer
from fused_backend.patterns.conv.norms import TrainedNorm
from fused_backend.patterns.neighbours import fusable_consumer, fusable_producer

# Each of these ops takes an instruction or two, and so does its gradient.
_CHEAP = {
    "leaf", "const", "add", "sub", "mul", "relu", "hardtanh", "leaky_relu", "clamp", "clamp_min",
    "clamp_max", "maximum", "minimum",
}  # fmt: skip
# A layer applies an activation while loading if it has at most `_MOST_STEPS` ops, all of which are
# cheap or affordable.
_AFFORDABLE, _MOST_STEPS = {"sigmoid", "silu", "hardsigmoid", "hardswish"}, 3
_MOST_TAPS = 25  # A larger filter leaves its kernel neither registers nor idle cycles for a norm.
# The time of Inductor's kernels per element on an H200, forward plus backward, in multiply-adds on
# the CUDA cores: with a cheap activation, with any other activation, and extra for a max pooling.
_CHEAP_TERMS, _DEAR_TERMS, _POOLING_TERMS = 130, 220, 220


def takes_statistics(layer: Layer) -> bool:
    """Whether the layer's kernel should compute the statistics for the norm after it."""
    geometry = layer.geometry
    if depthwise.accepts(geometry):
        return _has_room_for_a_norm(layer)
    return launch.takes_tensor_cores(geometry, convolution_allows_tf32())


def is_applied_on_loading(norm: TrainedNorm, layer: Layer) -> bool:
    """Whether the next layer should apply the norm while loading, about twice for each pixel."""
    steps = [x.op for x in walk(parse(norm.after.activation)) if x.args]
    is_short = len(steps) <= _MOST_STEPS and {*steps} <= _CHEAP | _AFFORDABLE
    return is_short and _has_room_for_a_norm(layer)


def _has_room_for_a_norm(layer: Layer) -> bool:
    return layer.has_tuned_backward and layer.geometry.taps <= _MOST_TAPS


def norm_cost(norm: TrainedNorm, follows_layer: bool, feeds_layer: bool) -> Cost:
    """Estimates the norm's work on both sides.

    With `follows_layer`, the layer before it computes the statistics. With `feeds_layer`, the layer
    after it applies the norm and the activation.
    """
    if assumed().large_batch:
        return None
    value, end = norm.value, norm.after.end
    size, fraction = value.bytes_hint, end.numel_hint / value.numel_hint
    # Forward reads twice and writes once. Backward reads two tensors twice, and writes one.
    theirs, terms = (
        3.0 + 5 * value.requires_grad,
        float(_CHEAP_TERMS if _is_cheap(norm) else _DEAR_TERMS),
    )
    ours = theirs - follows_layer - feeds_layer * (2 + value.requires_grad)
    if norm.pooling:
        ours, terms = (
            2 + 2.5 * fraction + (2 + 3.5 * fraction) * value.requires_grad,
            terms + _POOLING_TERMS,
        )
        theirs += (1 + 1.5 * fraction) * (1 + value.requires_grad)
    # Inductor would fuse a pointwise neighbour into its kernels. Our op cannot, which costs an
    # extra write and read in each direction.
    neighbours = bool(fusable_consumer(end)) * fraction + bool(fusable_producer([norm.input])) / 2
    ours += 2 * neighbours * (1 + value.requires_grad)
    terms *= value.numel_hint * (1 if value.requires_grad else 3 / 8)
    return Estimate(
        Work([KernelWork(ours * size, launches=1)], 2 + value.requires_grad),
        Work([KernelWork(theirs * size, float_terms=terms)]),
        if_slower="Inductor is as fast on this norm, with its neighbours",
    )


def _is_cheap(norm: TrainedNorm) -> bool:
    return all(x.op in _CHEAP for x in walk(parse(norm.after.activation)))
