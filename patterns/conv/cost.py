"""Where our kernels beat cuDNN.

A layer that has a tuned kernel, and is large enough, is timed. Where it cannot be, rules from
benchmarks/conv_sweep.py on an H100 decide: see docs/conv.md.
"""

import math
from collections.abc import Collection, Sequence

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.trace import Value
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._target import assumed, convolution_allows_tf32
from fused_backend.ops.conv import depthwise, launch, narrow
from fused_backend.ops.conv.geometry import ConvGeometry
from fused_backend.patterns.conv.blurs import Blurred
from fused_backend.patterns.conv.layer import Layer
from fused_backend.patterns.conv.timing import Times, Trial, times_of
from fused_backend.patterns.neighbours import fusable_consumer
from fused_backend.patterns.policy import decide
from fused_backend.patterns.probe import card_of

# How many times longer than our kernel cuDNN must take. The margin is there because a layer runs
# somewhat differently between its neighbours than when it is timed alone.
_MARGIN = 1.1
# A model of cuDNN on the shapes where we win. It takes as long as moving the input and the result
# `_CUDNN_PASSES` times or, in a depthwise layer, as `_CUDNN_TERMS` multiply-adds on the CUDA cores
# for each one that the layer needs.
_CUDNN_PASSES, _CUDNN_TERMS = 4.1, 4.5
# The op's launch overhead, in calls from Python (`Work.calls`), which the GPU's time must hide. The
# key says whether the layer requires grad. A graph's only convolution may run without Inductor, and
# then also pays for the op's argument checks if it requires grad or its sizes change.
_CALLS, _CALLS_WITH_CHECKS = {False: 1, True: 2}, {False: 3, True: 8}
# The fewest channels and steps of a filter over time, and the least height and width of a blur.
_SHORTEST_SIDE = 16
# The blur kernel's cost per pixel on an H200, in multiply-adds on the CUDA cores: a fixed cost for
# each pass, and a cost for each tap of the row and of the column.
_BLUR_TERMS, _BLUR_TAP_TERMS = 60, 4
_FEWEST_BLURRED_TAPS = 20  # row plus column taps, below which a single map is not worth blurring
# The most channels of a channels-last image to blur. The kernel reads one plane at a time, so the
# planes then share their sectors in L2.
_MOST_INTERLEAVED = 4
_MOST_WEIGHTS = 32 * 32 * 9  # the filter size at which cuDNN's kernel has caught up with ours


def costs_of(layers: Collection[Layer], may_time: bool) -> dict[Value, Cost]:
    """Returns each layer's cost, keyed by its value. `layers` must be all of the graph's layers."""
    is_alone = len(layers) == 1
    costs = {x: _lack_of_a_kernel(x, is_alone) or _estimate(x, is_alone) for x in layers}
    trials = {x: _trial(x) for x in layers if not decide(costs[x], card_of(x.value.device))}
    times = times_of(trials.values()) if may_time else {}
    for layer, trial in trials.items():
        if trial in times:
            costs[layer] = _measured(layer, times[trial], is_alone)
        elif not _wins_on_an_h100(layer.geometry, _saves_pass(layer)):
            costs[layer] = "cuDNN is as fast on this shape"
    return {layer.value: cost for layer, cost in costs.items()}


def sequence_cost(layer: Value, streams: int) -> Cost:
    """The cost of a depthwise `conv1d` that reads `streams` tensors of its result's size."""
    (channels, _, taps), steps = map(size_hint, layer["weight"].shape), size_hint(layer.shape[2])
    if assumed().large_batch:
        return None
    if min(channels, steps) < _SHORTEST_SIDE:
        return f"the kernel needs {_SHORTEST_SIDE} channels and as many steps to fill its warps"
    traffic, terms = (streams + 1) * layer.bytes_hint, layer.numel_hint * taps
    ours = Work([KernelWork(traffic, float_terms=terms)], _CALLS_WITH_CHECKS[layer.requires_grad])
    theirs = KernelWork(_CUDNN_PASSES * 2 * layer.bytes_hint, float_terms=_CUDNN_TERMS * terms)
    return Estimate(ours, Work([theirs]))


def blur_cost(
    maps: Sequence[Blurred],
    inputs: Sequence[Value],
    slopes: int,
    gradients: int,
    stores_result: bool,
) -> Cost:
    """The cost of blurred maps that feed one formula.

    Forward saves `slopes` float32 images for backward, and `gradients` inputs require grad.
    """
    if assumed().large_batch:
        return None
    like, layers = inputs[0], maps[0].layers
    if (
        size_hint(like.strides[3]) > _MOST_INTERLEAVED
        or min(map(size_hint, like.shape[2:])) < _SHORTEST_SIDE
    ):
        return "the kernel takes large planes, one at a time"
    taps = sum(max(x.filters[dim] for x in layers) for dim in (2, 3))
    if len(maps) == 1 and taps < _FEWEST_BLURRED_TAPS:
        return "the depthwise kernel is faster on one map under so small a window"
    pixels, size = maps[0].result.numel_hint, maps[0].result.bytes_hint
    count = len(maps) + sum(x.result.requires_grad for x in maps)  # blurs, in forward and backward
    padded = len(inputs) * size * (maps[0].window.border != "zeros")
    streams = (len(inputs) + 2 * stores_result) * (1 + bool(gradients)) + gradients
    traffic = streams * size + 8 * slopes * pixels + 3 * padded
    each = _BLUR_TERMS * (1 + bool(gradients)) + count * taps * _BLUR_TAP_TERMS
    ours = KernelWork(traffic, float_terms=pixels * each)
    terms = count * pixels * sum(x.geometry.taps for x in layers)
    theirs = KernelWork(
        _CUDNN_PASSES * count * len(layers) * size, float_terms=_CUDNN_TERMS * terms
    )
    return Estimate(
        Work([ours], _CALLS_WITH_CHECKS[False], 4 * slopes * pixels + padded),
        Work([theirs], peak_bytes=(len(maps) + 1) * size + padded),
    )


def _saves_pass(layer: Layer) -> bool:
    """Whether fusing the bias or the epilogue saves a pass over memory.

    Inductor applies them in a separate kernel, unless it can fuse them into one that it needs
    anyway.
    """
    has_stage = bool(layer.after.covers or layer.value["bias"])
    is_minor = layer.value.requires_grad and layer.has_tuned_backward  # only one pass among several
    return has_stage and not is_minor and fusable_consumer(layer.after.end) is None


def _calls(layer: Layer, is_alone: bool) -> int:
    is_fixed = all(isinstance(size, int) for size in layer.input.shape)
    has_checks = is_alone and (layer.value.requires_grad or not is_fixed)
    return (_CALLS_WITH_CHECKS if has_checks else _CALLS)[layer.value.requires_grad]


def _estimate(layer: Layer, is_alone: bool) -> Estimate | None:
    """Estimates the work on both sides, assuming that this is a shape on which our kernel wins."""
    if assumed().large_batch:
        return None
    geometry, passes, terms = layer.geometry, _CUDNN_PASSES, 0
    if depthwise.accepts(geometry):
        terms = math.prod(geometry.result) * geometry.taps
        is_plain = max(geometry.window.dilation) == 1 and not _saves_pass(layer)
        is_plain &= not layer.value.requires_grad or max(geometry.window.stride) == 1
        if geometry.channels_last and is_plain:  # where cuDNN is nearest to us
            passes /= 3
    ours = Work([KernelWork(geometry.traffic, float_terms=terms)], _calls(layer, is_alone))
    theirs = KernelWork(passes * geometry.traffic, float_terms=_CUDNN_TERMS * terms)
    return Estimate(ours, Work([theirs]))


def _trial(layer: Layer) -> Trial:
    is_ours = layer.value.requires_grad and layer.has_tuned_backward
    for_images, for_filters = (
        is_ours and x.requires_grad for x in (layer.input, layer.value["weight"])
    )
    return Trial(layer.geometry, layer.value.device, (for_images, for_filters))


def _measured(layer: Layer, times: Times, is_alone: bool) -> Estimate:
    stage = KernelWork(2 * layer.value.bytes_hint * _saves_pass(layer))
    return Estimate(
        Work([KernelWork(microseconds=_MARGIN * times.ours)], _calls(layer, is_alone)),
        Work([KernelWork(microseconds=times.cudnn), stage]),
        if_slower=f"cuDNN is as fast: it took {times.cudnn:.0f} us, and the op {times.ours:.0f}",
    )


def _wins_on_an_h100(geometry: ConvGeometry, saves_pass: bool) -> bool:
    if depthwise.accepts(geometry):
        return _depthwise_wins(geometry, saves_pass)
    takes_tensor_cores = launch.takes_tensor_cores(geometry, convolution_allows_tf32())
    return not takes_tensor_cores or _tensor_cores_win(geometry, saves_pass)


def _depthwise_wins(geometry: ConvGeometry, saves_pass: bool) -> bool:
    if geometry.taps == 1:
        return False
    if max(geometry.window.dilation) > 1:  # in a planar image, a strip's pixels are not adjacent
        return (geometry.channels_last or geometry.images[2] == 1) and geometry.dtype.itemsize == 2
    if geometry.channels_last and geometry.dtype == torch.float32 and geometry.taps < 25:
        return saves_pass  # both kernels are memory-bound
    if geometry.channels_last and geometry.images[3] < 14 and geometry.taps <= 25:
        return saves_pass  # a thread's strip is too short to pay for loading its filters
    # The rows of a small planar image are too short to fill a warp's memory accesses.
    return geometry.channels_last or geometry.result[3] >= (14 if geometry.taps < 25 else 7)


def _lack_of_a_kernel(layer: Layer, is_alone: bool) -> str | None:
    if depthwise.accepts(geometry := layer.geometry):
        return None
    window, (_, inputs, *taps) = geometry.window, geometry.filters
    if window.groups > 1 and inputs > 1:
        return "there is no tuned kernel for grouped layers"
    if window.groups > 1:
        return _why_not_depthwise(geometry)
    skips_pixels = any(step > side for step, side in zip(window.stride, taps, strict=True))
    if skips_pixels or max(window.dilation) > 2:
        return "the kernel reads whole patches, of which this stride or dilation skips too much"
    if launch.takes_tensor_cores(geometry, convolution_allows_tf32()):
        return None
    # The direct kernel wins only on planar images, and with other layers in the graph Inductor may
    # switch to channels-last.
    is_light = geometry.dtype == torch.float32 and inputs * geometry.taps <= 36
    if is_light and is_alone and not geometry.channels_last and _saves_pass(layer):
        return None
    if narrow.accepts(geometry):
        return "the kernel for float32 needs TF32: set torch.backends.cudnn.allow_tf32"
    size = "x".join(map(str, taps))
    return f"there is no tuned kernel for a {size} filter over {inputs} channels of this image"


def _why_not_depthwise(geometry: ConvGeometry) -> str:
    window = geometry.window
    if max(window.dilation) > 1 and (max(window.stride) > 1 or window.border != "zeros"):
        return "a dilated depthwise layer must have no stride, and be padded with zeros"
    if geometry.filters[0] > geometry.window.groups:
        return "there is no tuned kernel for so many outputs of each channel in this layout"
    return "the filter, stride, padding or image is too large for the depthwise kernel"


def _tensor_cores_win(geometry: ConvGeometry, saves_pass: bool) -> bool:
    outputs, inputs, *_ = geometry.filters
    if geometry.taps == 1:
        pixels = math.prod(geometry.result) // outputs
        return saves_pass and outputs <= 256 and (inputs <= 32 or pixels >= 2**19)
    if inputs <= 4:
        return True
    is_narrow = inputs <= 16 or (inputs <= 32 and (saves_pass or outputs <= 16))
    return is_narrow and math.prod(geometry.filters) <= _MOST_WEIGHTS
