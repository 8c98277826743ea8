"""Where our kernels beat cuDNN. The rules come from benchmarks/conv_sweep.py: see docs/conv.md."""

import math

import torch

from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._target import assumed, convolution_allows_tf32
from fused_backend.ops.conv import depthwise, launch, narrow
from fused_backend.ops.conv.problem import Problem
from fused_backend.patterns.conv.layer import Layer
from fused_backend.patterns.neighbours import fusable_consumer

_AS_FAST = "cuDNN is as fast on this shape"
# On the shapes where we win, cuDNN takes as long as for so many passes over the images, or, in a
# depthwise layer, for so many terms of the float32 units in place of each of its own.
_CUDNN_PASSES, _CUDNN_TERMS = 4.1, 4.5
# The calls whose time that must hide. A graph's only convolution must also hide those of a step.
_INFERENCE_CALLS, _TRAINING_CALLS, _STEP_CALLS = 2, 3.5, 8
_MOST_WEIGHTS = 32 * 32 * 9  # here cuDNN's kernel has caught up with ours


def estimate(layer: Layer, is_alone: bool) -> Cost:
    """`is_alone` says that the graph has no other convolution."""
    problem, is_trained = layer.problem, layer.value.tracked
    # Inductor applies a bias or a stage in a pass of its own, unless that pass is needed anyway.
    has_stage = bool(layer.after.covers or layer.value["bias"])
    saves_pass = has_stage and fusable_consumer(layer.after.end) is None
    elements, passes, terms = math.prod(problem.result), _CUDNN_PASSES, 0
    if depthwise.accepts(problem):
        saves_pass &= not is_trained
        loses = None if _depthwise_wins(problem, saves_pass) else _AS_FAST
        terms = elements * problem.taps
        if problem.channels_last and not saves_pass:  # where cuDNN is nearest to us
            passes /= 3
    else:
        loses = _dense_objection(problem, saves_pass, is_alone and not problem.channels_last)
    if loses or assumed().large_batch:
        return loses
    traffic = (math.prod(problem.images) + elements) * problem.dtype.itemsize
    calls = (_STEP_CALLS if is_alone else _TRAINING_CALLS) if is_trained else _INFERENCE_CALLS
    theirs = KernelWork(passes * traffic, float_terms=_CUDNN_TERMS * terms)
    return Estimate(Work([KernelWork(traffic, float_terms=terms)], calls), Work([theirs]))


def _depthwise_wins(problem: Problem, saves_pass: bool) -> bool:
    if problem.taps == 1:
        return False
    if problem.channels_last and problem.dtype == torch.float32 and problem.taps < 25:
        return saves_pass  # both kernels are at the limit of the memory
    if problem.channels_last and problem.images[3] < 14 and problem.taps <= 25:
        return saves_pass  # a thread's strip is too short to pay for loading its filters
    # The rows of a small plane fill too little of a warp's accesses.
    return problem.channels_last or problem.result[3] >= (14 if problem.taps < 25 else 7)


def _dense_objection(problem: Problem, saves_pass: bool, stays_planar: bool) -> str | None:
    window, (_, inputs, *taps) = problem.window, problem.filters
    if window.groups > 1 and inputs > 1:
        return "there is no tuned kernel for grouped layers"
    if window.groups > 1:
        return _why_not_depthwise(problem)
    skips_pixels = any(step > side for step, side in zip(window.stride, taps, strict=True))
    if skips_pixels or max(window.dilation) > 2:
        return "the kernel reads whole patches, of which this stride or dilation skips too much"
    if launch.takes_tensor_cores(problem, convolution_allows_tf32()):
        return None if _tensor_cores_win(problem, saves_pass) else _AS_FAST
    # The direct kernel wins only on planes, which Inductor may give up for other layers.
    is_light = problem.dtype == torch.float32 and inputs * problem.taps <= 36
    if is_light and stays_planar and saves_pass:
        return None
    if narrow.accepts(problem):
        return "the kernel for float32 needs TF32: set torch.backends.cudnn.allow_tf32"
    size = "x".join(map(str, taps))
    return f"there is no tuned kernel for a {size} filter over {inputs} channels of this image"


def _why_not_depthwise(problem: Problem) -> str:
    if max(problem.window.dilation) > 1:
        return "there is no tuned kernel for dilated depthwise layers"
    if problem.filters[0] > problem.window.groups:
        return "there is no tuned kernel for so many outputs of each channel in this layout"
    return "the filter, stride, padding or image is too large for the depthwise kernel"


def _tensor_cores_win(problem: Problem, saves_pass: bool) -> bool:
    outputs, inputs, *_ = problem.filters
    if problem.taps == 1:
        pixels = math.prod(problem.result) // outputs
        return saves_pass and outputs <= 256 and (inputs <= 32 or pixels >= 2**19)
    if inputs <= 4:
        return True
    is_narrow = inputs <= 16 or (inputs <= 32 and (saves_pass or outputs <= 16))
    return is_narrow and math.prod(problem.filters) <= _MOST_WEIGHTS
