"""Launches csrc/conv/direct.cu and filter_gradient.cu, which take any convolution."""

import functools

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import entry
from fused_backend.ops.conv.problem import Ints, Problem, ceil_div, flat

_STAGED_WEIGHTS = 8192  # floats of shared memory for the filters of one input channel
_SLICE_PIXELS = 4096  # fewer do not pay for a block's final reduction
_GRADIENT_BLOCKS = 2048
_PIXELS, _CHANNELS = 4, 16


def _tile(channels: int, most: int) -> int:
    """The channels that a thread sums at once: a power of two."""
    return min(1 << (channels - 1).bit_length(), 1 << max(most, 1).bit_length() - 1)


@functools.lru_cache(maxsize=1024)
def kernel(problem: Problem, transposed: bool) -> Kernel:
    produced = problem.filters[1] if transposed else problem.filters[0] // problem.window.groups
    tile = _tile(produced, min(_CHANNELS, _STAGED_WEIGHTS // problem.taps))
    return problem.kernel("direct", TRANSPOSED=transposed, PIXELS=_PIXELS, CHANNELS=tile)


@functools.lru_cache(maxsize=1024)
def gradient_kernel(problem: Problem) -> Kernel:
    tile = _tile(problem.filters[0] // problem.window.groups, 8)
    return problem.kernel("filter_gradient", CHANNELS=tile)


def convolve(
    problem: Problem, transposed: bool, result: Tensor, source: Tensor, weight: Tensor, lines: Ints
) -> None:
    launch = entry(kernel(problem, transposed), "convolve", result.get_device())
    launch(*flat(result, source, weight), *lines, *problem.window.top_left, problem.window.groups)


def filter_gradients(
    problem: Problem, for_weight: Tensor, for_bias: Tensor, grad: Tensor, input: Tensor
) -> None:
    pixels, blocks = grad.numel() // grad.shape[1], ceil_div(for_weight.numel(), 72)
    slices = max(1, min(pixels // _SLICE_PIXELS, _GRADIENT_BLOCKS // blocks))
    partials = grad.new_empty((slices, *for_weight.shape), dtype=torch.float32)
    launch = entry(gradient_kernel(problem), "filter_gradient", grad.get_device())
    window = problem.window
    launch(partials.data_ptr(), *flat(grad, input), *window.top_left, window.groups, slices)
    for_weight.copy_(partials.sum(0))
    for_bias.copy_(grad.sum((0, 2, 3), dtype=torch.float32))
