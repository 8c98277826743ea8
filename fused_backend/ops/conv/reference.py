"""Convolution in plain torch ops: the CPU kernels, and the oracle for the CUDA ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.ops._library import arithmetic_dtype
from fused_backend.ops.conv.window import Window, empty_gradient, empty_result


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(arithmetic_dtype(tensor.dtype))


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    result = F.conv2d(_wide(input), _wide(weight), None if bias is None else _wide(bias), *window)
    return empty_result(input, weight, window).copy_(result)


def input_gradient(grad: Tensor, input: Tensor, weight: Tensor, window: Window) -> Tensor:
    result = torch.nn.grad.conv2d_input(input.shape, _wide(weight), _wide(grad), *window)
    return empty_gradient(input).copy_(result)


def weight_gradient(grad: Tensor, input: Tensor, weight: Tensor, window: Window) -> Tensor:
    result = torch.nn.grad.conv2d_weight(_wide(input), weight.shape, _wide(grad), *window)
    return empty_gradient(weight).copy_(result)
