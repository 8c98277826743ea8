"""The raw ops, one for each pass, and the autograd that joins them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._autograd import first_order_only
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._library import define_gathered
from fused_backend.ops.conv import launch, norm, reference, stem
from fused_backend.ops.conv.geometry import Arguments
from fused_backend.ops.conv.stage import STAGE_FIELDS, Stage, stage_schema
from fused_backend.ops.conv.window import Window
from fused_backend.ops.plan import Plan

_GEOMETRY = (
    "int[2] stride, int[4] padding, int[2] dilation, int groups, str border, bool channels_last"
)
_STAGES = f"{stage_schema('input_')}, {stage_schema()}"
_FORWARD = f"Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}, {_STAGES}"
_BACKWARD = f"Tensor grad, Tensor input, Tensor weight, {_GEOMETRY}"


def _of_forward(*args: Any) -> tuple[Arguments]:
    input, weight, bias, stride, padding, dilation, groups, border, channels_last, *stages = args
    window = Window.of(stride, padding, dilation, groups, border)
    before, after = Stage(*stages[:STAGE_FIELDS]), Stage(*stages[STAGE_FIELDS:])
    return (Arguments(input, weight, bias, window, channels_last, before, after),)


def _of_backward(*args: Any) -> tuple[Arguments, Tensor]:
    grad, input, weight, *window, channels_last = args
    return Arguments(input, weight, None, Window.of(*window), channels_last), grad


def _steps_with_statistics(plan: Plan, out: tuple[Tensor, Tensor], given: Arguments) -> None:
    result, statistics = out
    launch.forward(plan, result, given, statistics)


FORWARD = define_gathered(
    f"_conv2d({_FORWARD}) -> Tensor",
    _of_forward,
    cpu=reference.forward,
    results=Arguments.empty_result,
    steps=launch.forward,
)
# Like `FORWARD`, but also returns the mean and the biased variance of each channel of the result.
WITH_STATISTICS = define_gathered(
    f"_conv2d_and_statistics({_FORWARD}) -> (Tensor, Tensor)",
    _of_forward,
    cpu=lambda given: (result := reference.forward(given), norm.statistics(result)),
    results=lambda given: (result := given.empty_result(), norm.empty_sums(result)),
    steps=_steps_with_statistics,
)
INPUT_GRADIENT = define_gathered(
    f"_conv2d_input_gradient({_BACKWARD}) -> Tensor",
    _of_backward,
    cpu=reference.input_gradient,
    results=lambda given, grad: given.empty_input_gradient(),
    steps=launch.input_gradient,
)
FILTER_GRADIENTS = define_gathered(
    f"_conv2d_filter_gradients({_BACKWARD}) -> (Tensor, Tensor)",
    _of_backward,
    cpu=reference.filter_gradients,
    results=lambda given, grad: given.empty_filter_gradients(),
    steps=launch.filter_gradients,
)
STEM_GRADIENT = define_gathered(
    f"_conv2d_stem_gradient({_BACKWARD}) -> Tensor",
    _of_backward,
    cpu=lambda given, grad: reference.filter_gradients(given, grad)[0],
    results=lambda given, grad: given.empty_filter_gradients()[0],
    steps=stem.filter_gradient,
)


class Convolution(torch.autograd.Function):
    """A differentiable convolution with symmetric zero padding, and no prologue or epilogue."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        window: Window,
        channels_last: bool,
        torch_backward: bool,
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.window, ctx.channels_last, ctx.torch_backward = window, channels_last, torch_backward
        return FORWARD(input, weight, bias, *window, channels_last, *Stage(), *Stage())

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted, tensors = ctx.needs_input_grad[:3], (grad, *ctx.saved_tensors)
        found = layer_gradients(tensors, ctx.window, ctx.channels_last, ctx.torch_backward, wanted)
        return *(x if w else None for x, w in zip(found, wanted, strict=True)), None, None, None


def layer_gradients(
    tensors: Sequence[Tensor],
    window: Window,
    channels_last: bool,
    torch_backward: bool,
    wanted: Sequence[bool],
) -> Sequence[Tensor | None]:
    """Returns the gradients of the input, the weight and the bias.

    `tensors` are the upstream gradient, the input and the weight. With `torch_backward`, torch
    computes the gradients, except for a filter gradient that the stem kernel accepts.
    """
    if wanted[1] and stem.accepts(tensors[0].dtype, tensors[2].shape, window):
        return _of_a_stem(tensors, window, wanted)
    if torch_backward:
        return window.gradients_by_torch(*tensors, wanted=wanted)
    arguments = *tensors, *window, channels_last
    for_input = INPUT_GRADIENT(*arguments) if wanted[0] else None
    if wanted[1]:
        return for_input, *FILTER_GRADIENTS(*arguments)
    return for_input, None, _bias_gradient(tensors[0]) if wanted[2] else None


def _of_a_stem(
    tensors: Sequence[Tensor], window: Window, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    for_input = None
    if wanted[0]:
        for_input = window.gradients_by_torch(*tensors, wanted=(True, False, False))[0]
    for_bias = _bias_gradient(tensors[0]) if wanted[2] else None
    return for_input, STEM_GRADIENT(*tensors, *window, True), for_bias


def _bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum((0, 2, 3), dtype=arithmetic_dtype(grad.dtype)).to(grad.dtype)
