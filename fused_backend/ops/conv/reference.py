"""Convolution in plain torch ops: the CPU kernels, and the oracle for the CUDA ones."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from fused_backend.ops._library import arithmetic_dtype
from fused_backend.ops.conv.stage import Stage
from fused_backend.ops.conv.window import (
    Window,
    empty_filter_gradients,
    empty_input_gradient,
    empty_result,
)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(arithmetic_dtype(tensor.dtype))


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
    before: Stage,
    after: Stage,
) -> Tensor:
    images, plain = window.padded(before.apply(input))
    sums = F.conv2d(images, _wide(weight), None if bias is None else _wide(bias), *plain.plain())
    return empty_result(input, weight, window, channels_last).copy_(after.apply(sums))


def input_gradient(
    grad: Tensor, input: Tensor, weight: Tensor, window: Window, channels_last: bool
) -> Tensor:
    result = conv2d_input(input.shape, _wide(weight), _wide(grad), *window.plain())
    return empty_input_gradient(input, channels_last).copy_(result)


def filter_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, window: Window, channels_last: bool
) -> tuple[Tensor, Tensor]:
    result = conv2d_weight(_wide(input), weight.shape, _wide(grad), *window.plain())
    for_weight, for_bias = empty_filter_gradients(weight)
    return for_weight.copy_(result), for_bias.copy_(_wide(grad).sum((0, 2, 3)))
