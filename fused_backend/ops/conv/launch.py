"""The CUDA side of the raw ops: gives each pass to the kernel that suits it."""

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import pointer
from fused_backend.ops.conv import depthwise, direct, narrow
from fused_backend.ops.conv.problem import Problem, allows_tf32
from fused_backend.ops.conv.stage import Stage
from fused_backend.ops.conv.window import (
    Window,
    empty_filter_gradients,
    empty_input_gradient,
    empty_result,
)

_NO_LINES = (0,) * 6


def takes_tensor_cores(problem: Problem) -> bool:
    is_allowed = problem.dtype != torch.float32 or allows_tf32()
    return is_allowed and not depthwise.accepts(problem) and narrow.accepts(problem)


def forward_kernel(problem: Problem) -> Kernel:
    if depthwise.accepts(problem):
        return depthwise.plan(problem, False).kernel
    return (
        narrow.plan(problem).kernel
        if takes_tensor_cores(problem)
        else direct.kernel(problem, False)
    )


def input_gradient_kernel(problem: Problem) -> Kernel:
    is_tuned = depthwise.accepts(problem, backward=True)
    return depthwise.plan(problem, True).kernel if is_tuned else direct.kernel(problem, True)


def filter_gradients_kernel(problem: Problem) -> Kernel:
    is_tuned = depthwise.accepts(problem, backward=True)
    return depthwise.gradient_plan(problem).kernel if is_tuned else direct.gradient_kernel(problem)


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
    before: Stage,
    after: Stage,
) -> Tensor:
    result = empty_result(input, weight, window, channels_last)
    if result.numel() == 0:
        return result
    formulas = None if before.is_empty else before.activation, after.activation
    problem = Problem(input.dtype, input.shape, weight.shape, window, channels_last, *formulas)
    vectors = [x if x is None else x.contiguous() for x in (None, *before[:2], bias, *after[:2])]
    lines = tuple(map(pointer, vectors))
    if takes_tensor_cores(problem):
        narrow.convolve(problem, result, input, weight, lines[3:])
    else:
        kernels = depthwise if depthwise.accepts(problem) else direct
        kernels.convolve(problem, False, result, input, weight, lines)
    return result


def input_gradient(
    grad: Tensor, input: Tensor, weight: Tensor, window: Window, channels_last: bool
) -> Tensor:
    result = empty_input_gradient(input, channels_last)
    if result.numel():
        problem = Problem(input.dtype, input.shape, weight.shape, window, channels_last)
        kernels = depthwise if depthwise.accepts(problem, backward=True) else direct
        kernels.convolve(problem, True, result, grad, weight, _NO_LINES)
    return result


def filter_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, window: Window, channels_last: bool
) -> tuple[Tensor, Tensor]:
    for_weight, for_bias = empty_filter_gradients(weight)
    if grad.numel() == 0:
        return for_weight.zero_(), for_bias.zero_()
    problem = Problem(input.dtype, input.shape, weight.shape, window, channels_last)
    kernels = depthwise if depthwise.accepts(problem, backward=True) else direct
    kernels.filter_gradients(problem, for_weight, for_bias, grad, input)
    return for_weight, for_bias
