"""The raw ops, one for each pass, and the autograd that joins them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import OpOverload
from fused_backend.ops._library import arithmetic_dtype, define_raw, first_order_only
from fused_backend.ops.conv import launch, reference
from fused_backend.ops.conv.stage import STAGE_FIELDS, Stage, stage_schema
from fused_backend.ops.conv.window import (
    Window,
    empty_filter_gradients,
    empty_input_gradient,
    empty_result,
)
from fused_backend.ops.plan import Pass

_WINDOW = "int[2] stride, int[4] padding, int[2] dilation, int groups, str border"
_STAGES = f"{stage_schema('input_')}, {stage_schema()}"


def _define(
    schema: str, cpu: Callable[..., Any], results: Callable[..., Any], steps: Callable[..., None]
) -> OpOverload:
    """Each function takes three tensors, a window, a layout and perhaps two stages."""

    def gathered(args: tuple[Any, ...]) -> tuple[Any, ...]:
        stages = (Stage(*args[9:-STAGE_FIELDS]), Stage(*args[-STAGE_FIELDS:])) if args[9:] else ()
        return *args[:3], Window.of(*args[3:8]), args[8], *stages

    return define_raw(
        schema,
        cpu=lambda *args: cpu(*gathered(args)),
        cuda=Pass(
            lambda *args: results(*gathered(args)),
            lambda plan, out, *args: steps(plan, out, *gathered(args)),
        ),
    )


FORWARD = _define(
    f"_conv2d(Tensor input, Tensor weight, Tensor? bias, {_WINDOW}, bool channels_last, {_STAGES})"
    " -> Tensor",
    reference.forward,
    lambda input, weight, bias, window, last, *_: empty_result(input, weight, window, last),
    launch.forward,
)
_BACKWARD = f"Tensor grad, Tensor input, Tensor weight, {_WINDOW}, bool channels_last"
INPUT_GRADIENT = _define(
    f"_conv2d_input_gradient({_BACKWARD}) -> Tensor",
    reference.input_gradient,
    lambda grad, input, weight, window, last: empty_input_gradient(input, last),
    launch.input_gradient,
)
FILTER_GRADIENTS = _define(
    f"_conv2d_filter_gradients({_BACKWARD}) -> (Tensor, Tensor)",
    reference.filter_gradients,
    lambda grad, input, weight, window, last: empty_filter_gradients(weight),
    launch.filter_gradients,
)


class Convolution(torch.autograd.Function):
    """With a plain window, and no stages."""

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
        if ctx.torch_backward:
            found = _by_torch(*tensors, window=ctx.window, wanted=wanted)
        else:
            found = _by_our_kernels(tensors, ctx.window, ctx.channels_last, wanted)
        return *(x if w else None for x, w in zip(found, wanted, strict=True)), None, None, None


def _by_our_kernels(
    tensors: tuple[Tensor, ...], window: Window, channels_last: bool, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    grad, arguments = tensors[0], (*tensors, *window, channels_last)
    for_input = INPUT_GRADIENT(*arguments) if wanted[0] else None
    if wanted[1]:
        return for_input, *FILTER_GRADIENTS(*arguments)
    if wanted[2]:
        return (
            for_input,
            None,
            grad.sum((0, 2, 3), dtype=arithmetic_dtype(grad.dtype)).to(grad.dtype),
        )
    return for_input, None, None


def _by_torch(
    *tensors: Tensor, window: Window, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    stride, padding, dilation, groups = window.plain()
    bias_shape = tensors[2].shape[:1] if wanted[2] else None
    return torch.ops.aten.convolution_backward.default(
        *tensors, bias_shape, stride, padding, dilation, False, (0, 0), groups, wanted
    )
