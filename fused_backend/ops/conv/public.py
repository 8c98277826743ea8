"""The schemas of the convolution ops, the checks of their arguments, and their autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fused_backend._torch import OpOverload, check_value
from fused_backend.build import Kernel
from fused_backend.ops._library import (
    arithmetic_dtype,
    check_floats,
    define_public,
    define_raw,
    needs_grad,
)
from fused_backend.ops.conv import direct, reference
from fused_backend.ops.conv.window import Window, empty_gradient, empty_result

_ONE = (1, 1)


def _window(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int) -> Window:
    return Window(tuple(stride), tuple(padding), tuple(dilation), groups)


def _define_pass(head: str, **implementations: Callable[..., Tensor]) -> OpOverload:
    """A raw op of three tensors and a window."""

    def flattened(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda a, b, c, *window: run(a, b, c, _window(*window))

    schema = f"{head}, int[2] stride, int[2] padding, int[2] dilation, int groups) -> Tensor"
    cpu, cuda, fake = (flattened(implementations[name]) for name in ("cpu", "cuda", "fake"))
    return define_raw(schema, cpu=cpu, cuda=cuda, fake=fake)


_forward = _define_pass(
    "_conv2d(Tensor input, Tensor weight, Tensor? bias",
    cpu=reference.forward,
    cuda=direct.forward,
    fake=lambda input, weight, bias, window: empty_result(input, weight, window),
)
_input_gradient = _define_pass(
    "_conv2d_input_gradient(Tensor grad, Tensor input, Tensor weight",
    cpu=reference.input_gradient,
    cuda=direct.input_gradient,
    fake=lambda grad, input, weight, window: empty_gradient(input),
)
_weight_gradient = _define_pass(
    "_conv2d_weight_gradient(Tensor grad, Tensor input, Tensor weight",
    cpu=reference.weight_gradient,
    cuda=direct.weight_gradient,
    fake=lambda grad, input, weight, window: empty_gradient(weight),
)


class _Conv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.window = window
        return _forward(input, weight, bias, *window)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        arguments = (grad, *ctx.saved_tensors, *ctx.window)
        return (
            _input_gradient(*arguments) if for_input else None,
            _weight_gradient(*arguments) if for_weight else None,
            grad.sum((0, 2, 3), dtype=arithmetic_dtype(grad.dtype)).to(grad.dtype) if for_bias else None,
            None,
        )


def _check(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> None:
    others = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    check_floats("conv2d", None, input=input, **others)
    for name, tensor in others.items():
        if tensor.dtype != input.dtype:
            raise TypeError(f"conv2d: {name} is {tensor.dtype}, but input is {input.dtype}")
    if input.ndim not in (3, 4):
        raise ValueError(f"conv2d: input must have 3 or 4 dimensions, not {input.ndim}")
    if weight.ndim != 4 or 0 in weight.shape:
        raise ValueError(f"conv2d: weight must have 4 dimensions, none empty: {list(weight.shape)}")
    for name, least in (("stride", 1), ("padding", 0), ("dilation", 1)):
        if len(pair := getattr(window, name)) != 2 or min(pair) < least:
            raise ValueError(f"conv2d: {name} must be two numbers of at least {least}, not {pair}")
    if window.groups < 1 or weight.shape[0] % window.groups:
        raise ValueError(f"conv2d: groups={window.groups} must divide weight's {weight.shape[0]} filters")
    if input.shape[-3] != (channels := weight.shape[1] * window.groups):
        raise ValueError(f"conv2d: input has {input.shape[-3]} channels, but weight expects {channels}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"conv2d: bias must have shape [{weight.shape[0]}], not {list(bias.shape)}")
    for size in window.result_size(input.shape, weight.shape):
        check_value(size > 0, lambda: "conv2d: weight's window is larger than the padded input")


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = _ONE,
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = _ONE,
    groups: int = 1,
) -> Tensor:
    window = _window(stride, padding, dilation, groups)
    _check(input, weight, bias, window)
    if input.ndim == 3:
        return _conv2d(input.unsqueeze(0), weight, bias, *window).squeeze(0)
    if needs_grad(input, weight, bias):
        return _Conv2d.apply(input, weight, bias, window)
    return _forward(input, weight, bias, *window)


def _kernels(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = _ONE,
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = _ONE,
    groups: int = 1,
) -> list[Kernel]:
    window = (stride, padding, dilation, groups)
    parts = {"result": True, "input": needs_grad(input), "weight": needs_grad(weight)}
    return [direct.kernel(part, weight, _window(*window)) for part, run in parts.items() if run]


CONV2D = define_public(
    "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0,"
    " int[2] dilation=1, int groups=1) -> Tensor",
    _conv2d,
    kernels=_kernels,
)
