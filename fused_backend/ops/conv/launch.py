"""The CUDA side of the raw ops: gives each pass to the kernel that suits it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._layout import Ints
from fused_backend.ops.conv import depthwise, direct, narrow
from fused_backend.ops.conv.problem import Launcher, Problem, allows_tf32
from fused_backend.ops.conv.stage import NO_AFFINE
from fused_backend.ops.conv.window import Window, empty_filter_gradients, memory_format


def takes_tensor_cores(problem: Problem, tf32: bool) -> bool:
    is_allowed = problem.dtype != torch.float32 or tf32
    return is_allowed and not depthwise.accepts(problem) and narrow.accepts(problem)


def forward_kernel(problem: Problem) -> Kernel:
    if takes_tensor_cores(problem, allows_tf32()):
        return narrow.plan(problem).kernel
    is_tuned = depthwise.accepts(problem)
    return depthwise.plan(problem, False).kernel if is_tuned else direct.kernel(problem, False)


def input_gradient_kernel(problem: Problem) -> Kernel:
    is_tuned = depthwise.accepts(problem, backward=True)
    return depthwise.plan(problem, True).kernel if is_tuned else direct.kernel(problem, True)


def filter_gradients_kernel(problem: Problem) -> Kernel:
    is_tuned = depthwise.accepts(problem, backward=True)
    return depthwise.gradient_plan(problem).kernel if is_tuned else direct.gradient_kernel(problem)


class Prepared(NamedTuple):
    """All of a call that is the same for tensors of the same shapes."""

    shape: Ints  # of what it makes
    strides: Ints
    convolve: Launcher | None  # None if that is empty


@functools.lru_cache(maxsize=4096)
def prepared(problem: Problem, transposed: bool, tf32: bool, device: int) -> Prepared:
    shape, layout = (
        problem.images if transposed else problem.result,
        memory_format(problem.channels_last),
    )
    strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    if 0 in shape:
        return Prepared(shape, strides, None)
    if not transposed and takes_tensor_cores(problem, tf32):
        return Prepared(shape, strides, narrow.launcher(problem, device))
    kernels = depthwise if depthwise.accepts(problem, backward=transposed) else direct
    return Prepared(shape, strides, kernels.launcher(problem, transposed, device))


@functools.lru_cache(maxsize=4096)
def _gradient_launcher(problem: Problem, device: int) -> Callable[..., None]:
    kernels = depthwise if depthwise.accepts(problem, backward=True) else direct
    return kernels.gradient_launcher(problem, device)


def input_gradient(
    grad: Tensor, input: Tensor, weight: Tensor, window: Window, channels_last: bool
) -> Tensor:
    problem = Problem(input.dtype, input.shape, weight.shape, window, channels_last)
    shape, strides, convolve = prepared(problem, True, False, input.get_device())
    result = input.new_empty_strided(shape, strides)
    if convolve:
        convolve(result, grad, weight, NO_AFFINE, NO_AFFINE)
    return result


def filter_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, window: Window, channels_last: bool
) -> tuple[Tensor, Tensor]:
    for_weight, for_bias = empty_filter_gradients(weight)
    if grad.numel() == 0:
        return for_weight.zero_(), for_bias.zero_()
    problem = Problem(input.dtype, input.shape, weight.shape, window, channels_last)
    _gradient_launcher(problem, input.get_device())(for_weight, for_bias, grad, input)
    return for_weight, for_bias
