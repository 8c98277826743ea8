"""The raw ops on a GPU: gives each pass to the kernel that suits it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.ops._target import convolution_allows_tf32
from fused_backend.ops.conv import depthwise, direct, narrow
from fused_backend.ops.conv.problem import Arguments, Convolving, Problem
from fused_backend.ops.plan import Plan


def takes_tensor_cores(problem: Problem, tf32: bool) -> bool:
    is_allowed = problem.dtype != torch.float32 or tf32
    return is_allowed and not depthwise.accepts(problem) and narrow.accepts(problem)


def forward(plan: Plan, out: Tensor, given: Arguments) -> None:
    if out.numel() == 0:
        return
    problem, input = given.problem, given.input
    affines = given.before.affine(None), given.after.affine(given.bias)
    work = Convolving(out, input, given.weight, *affines)
    if depthwise.accepts(problem):
        depthwise.convolve(plan, problem, work)
    # As cuDNN does, it follows the setting of each call.
    elif takes_tensor_cores(problem, input.itemsize == 4 and plan.asks(convolution_allows_tf32)):
        narrow.convolve(plan, problem, work)
    else:
        direct.convolve(plan, problem, work)


def input_gradient(plan: Plan, out: Tensor, given: Arguments, grad: Tensor) -> None:
    kernels = depthwise if depthwise.accepts(problem := given.problem, backward=True) else direct
    if out.numel():
        kernels.convolve(plan, problem, Convolving(out, grad, given.weight), transposed=True)


def filter_gradients(plan: Plan, out: Sequence[Tensor], given: Arguments, grad: Tensor) -> None:
    kernels = depthwise if depthwise.accepts(problem := given.problem, backward=True) else direct
    if grad.numel():
        kernels.filter_gradients(plan, problem, *out, grad, given.input)
    else:
        for gradient in out:
            plan.call(Tensor.zero_, gradient)
