"""Launches csrc/conv/direct.cu and filter_gradient.cu, which take any convolution."""

import math

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div
from fused_backend.ops.conv.problem import Convolving, Problem, tensor4
from fused_backend.ops.plan import Plan

_STAGED_WEIGHTS = 8192  # floats of shared memory for the filters of one input channel
_SLICE_PIXELS = 4096  # fewer do not pay for a block's final reduction
_GRADIENT_BLOCKS = 2048
_PIXELS, _CHANNELS = 4, 16


def _tile(channels: int, most: int) -> int:
    """The channels that a thread sums at once: a power of two."""
    return min(1 << (channels - 1).bit_length(), 1 << max(most, 1).bit_length() - 1)


def convolve(plan: Plan, problem: Problem, work: Convolving, transposed: bool = False) -> None:
    groups = problem.window.groups
    produced = problem.filters[1] if transposed else problem.filters[0] // groups
    tile = _tile(produced, min(_CHANNELS, _STAGED_WEIGHTS // problem.taps))
    plan.launch(
        problem.kernel("direct", TRANSPOSED=transposed, PIXELS=_PIXELS, CHANNELS=tile),
        "convolve",
        **work.tensors(),
        before=work.before,
        after=work.after,
        padding=problem.padding,
        groups=groups,
    )


def filter_gradients(
    plan: Plan, problem: Problem, for_weight: Tensor, for_bias: Tensor, grad: Tensor, input: Tensor
) -> None:
    pixels, groups = math.prod(problem.result) // problem.filters[0], problem.window.groups
    blocks = ceil_div(math.prod(problem.filters), 72)
    slices = max(1, min(pixels // _SLICE_PIXELS, _GRADIENT_BLOCKS // blocks))
    partials = grad.new_empty((slices, *problem.filters), dtype=torch.float32)
    plan.launch(
        problem.kernel("filter_gradient", CHANNELS=_tile(problem.filters[0] // groups, 8)),
        "filter_gradient",
        partials=partials,
        upstream=tensor4(grad),
        in_=tensor4(input),
        padding=problem.padding,
        groups=groups,
        slices=slices,
    )
    plan.add_up(partials, into=for_weight)
    plan.compute([for_bias], lambda x: [x.sum((0, 2, 3), dtype=torch.float32)], grad)
