"""Launches csrc/conv/direct.cu and filter_gradient.cu, which take any convolution."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._grid import ceil_div
from fused_backend.ops._launch import entry
from fused_backend.ops.conv.problem import Launcher, Problem, flat

_STAGED_WEIGHTS = 8192  # floats of shared memory for the filters of one input channel
_SLICE_PIXELS = 4096  # fewer do not pay for a block's final reduction
_GRADIENT_BLOCKS = 2048
_PIXELS, _CHANNELS = 4, 16


def _tile(channels: int, most: int) -> int:
    """The channels that a thread sums at once: a power of two."""
    return min(1 << (channels - 1).bit_length(), 1 << max(most, 1).bit_length() - 1)


def kernel(problem: Problem, transposed: bool) -> Kernel:
    produced = problem.filters[1] if transposed else problem.filters[0] // problem.window.groups
    tile = _tile(produced, min(_CHANNELS, _STAGED_WEIGHTS // problem.taps))
    return problem.kernel("direct", TRANSPOSED=transposed, PIXELS=_PIXELS, CHANNELS=tile)


def gradient_kernel(problem: Problem) -> Kernel:
    tile = _tile(problem.filters[0] // problem.window.groups, 8)
    return problem.kernel("filter_gradient", CHANNELS=tile)


def launcher(problem: Problem, transposed: bool, device: int) -> Launcher:
    launch = entry(kernel(problem, transposed), "convolve", device)
    return Launcher(launch, (*problem.window.top_left, problem.window.groups))


def gradient_launcher(problem: Problem, device: int) -> Callable[..., None]:
    launch = entry(gradient_kernel(problem), "filter_gradient", device)
    pixels = math.prod(problem.result) // problem.filters[0]
    blocks = ceil_div(math.prod(problem.filters), 72)
    slices = max(1, min(pixels // _SLICE_PIXELS, _GRADIENT_BLOCKS // blocks))
    numbers = *problem.window.top_left, problem.window.groups, slices

    def add_up(for_weight: Tensor, for_bias: Tensor, grad: Tensor, input: Tensor) -> None:
        partials = grad.new_empty((slices, *problem.filters), dtype=torch.float32)
        launch(partials.data_ptr(), *flat(grad, input), *numbers)
        for_weight.copy_(partials.sum(0))
        for_bias.copy_(grad.sum((0, 2, 3), dtype=torch.float32))

    return add_up
