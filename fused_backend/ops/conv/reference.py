"""Convolution in plain torch ops: the CPU kernels, and the oracle for the CUDA ones."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops.conv.geometry import Arguments


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(arithmetic_dtype(tensor.dtype))


def forward(given: Arguments) -> Tensor:
    images, window = given.window.padded(given.before.apply(given.input))
    bias = None if given.bias is None else _wide(given.bias)
    sums = F.conv2d(images, _wide(given.weight), bias, *window.plain())
    return given.empty_result().copy_(given.after.apply(sums))


def input_gradient(given: Arguments, grad: Tensor) -> Tensor:
    found = conv2d_input(given.input.shape, _wide(given.weight), _wide(grad), *given.window.plain())
    return given.empty_input_gradient().copy_(found)


def filter_gradients(given: Arguments, grad: Tensor) -> tuple[Tensor, Tensor]:
    grad, (for_weight, for_bias) = _wide(grad), given.empty_filter_gradients()
    found = conv2d_weight(_wide(given.input), given.weight.shape, grad, *given.window.plain())
    return for_weight.copy_(found), for_bias.copy_(grad.sum((0, 2, 3)))
