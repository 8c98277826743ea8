"""The raw ops on a GPU: gives each pass to the kernel that suits it."""

import torch
from torch import Tensor

from fused_backend.ops._target import convolution_allows_tf32
from fused_backend.ops.conv import depthwise, direct, narrow
from fused_backend.ops.conv.problem import Convolving, Problem
from fused_backend.ops.conv.stage import Stage
from fused_backend.ops.conv.window import Window
from fused_backend.ops.plan import Plan


def takes_tensor_cores(problem: Problem, tf32: bool) -> bool:
    is_allowed = problem.dtype != torch.float32 or tf32
    return is_allowed and not depthwise.accepts(problem) and narrow.accepts(problem)


def forward(
    plan: Plan,
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
    before: Stage,
    after: Stage,
) -> None:
    if out.numel() == 0:
        return
    activations = None if before.is_empty else before.activation, after.activation
    problem = Problem(input.dtype, input.shape, weight.shape, window, channels_last, *activations)
    work = Convolving(out, input, weight, before.affine(None), after.affine(bias))
    if depthwise.accepts(problem):
        depthwise.convolve(plan, problem, work)
    # As cuDNN does, it follows the setting of each call.
    elif takes_tensor_cores(problem, input.itemsize == 4 and plan.asks(convolution_allows_tf32)):
        narrow.convolve(plan, problem, work)
    else:
        direct.convolve(plan, problem, work)


def input_gradient(
    plan: Plan,
    out: Tensor,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    window: Window,
    channels_last: bool,
) -> None:
    problem = Problem(input.dtype, input.shape, weight.shape, window, channels_last)
    kernels = depthwise if depthwise.accepts(problem, backward=True) else direct
    if out.numel():
        kernels.convolve(plan, problem, Convolving(out, grad, weight), transposed=True)


def filter_gradients(
    plan: Plan,
    out: tuple[Tensor, Tensor],
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    window: Window,
    channels_last: bool,
) -> None:
    problem = Problem(input.dtype, input.shape, weight.shape, window, channels_last)
    kernels = depthwise if depthwise.accepts(problem, backward=True) else direct
    if grad.numel():
        kernels.filter_gradients(plan, problem, *out, grad, input)
    else:
        for gradient in out:
            plan.call(Tensor.zero_, gradient)
