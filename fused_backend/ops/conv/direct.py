"""Launches csrc/conv/direct.cu and filter_gradient.cu, which take any convolution."""

import functools
from typing import Any

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import entry, pointer
from fused_backend.ops.conv.window import Window, empty_gradient, empty_result

_STAGED_WEIGHTS = 8192  # floats of shared memory for the filters of one input channel
_SLICE_PIXELS = 4096  # fewer do not pay for a block's final reduction
_GRADIENT_BLOCKS = 2048
PIXELS, CHANNELS = 4, 16


def _tile(channels: int, most: int) -> int:
    """The channels that a thread sums at once: a power of two."""
    return min(1 << (channels - 1).bit_length(), 1 << max(most, 1).bit_length() - 1)


@functools.lru_cache(maxsize=1024)
def _kernel(part: str, dtype: torch.dtype, filters: tuple[int, ...], window: Window) -> Kernel:
    outputs, depth, rows, columns = filters
    macros: dict[str, Any] = {
        "T": dtype, "ROWS": rows, "COLUMNS": columns, "PADDED": any(window.padding),
        "STRIDE_Y": window.stride[0], "STRIDE_X": window.stride[1],
        "DILATION_Y": window.dilation[0], "DILATION_X": window.dilation[1],
    }  # fmt: skip
    if part == "weight":
        tile = _tile(outputs // window.groups, 8)
        return Kernel.of("conv/filter_gradient.cu", CHANNELS=tile, **macros)
    produced = depth if part == "input" else outputs // window.groups
    tile = _tile(produced, min(CHANNELS, _STAGED_WEIGHTS // (rows * columns)))
    return Kernel.of("conv/direct.cu", TRANSPOSED=part == "input", PIXELS=PIXELS, CHANNELS=tile, **macros)


def kernel(part: str, weight: Tensor, window: Window) -> Kernel:
    """The kernel for the "result", or for the gradient of the "input" or the "weight"."""
    return _kernel(part, weight.dtype, tuple(map(int, weight.shape)), window)


def _flat(*tensors: Tensor) -> list[int]:
    return [number for t in tensors for number in (t.data_ptr(), *t.shape, *t.stride())]


def _convolve(
    part: str, result: Tensor, source: Tensor, weight: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    if result.numel():
        launch = entry(kernel(part, weight, window), "convolve", result.get_device())
        launch(*_flat(result, source, weight), pointer(bias), *window.padding, window.groups)
    return result


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return _convolve("result", empty_result(input, weight, window), input, weight, bias, window)


def input_gradient(grad: Tensor, input: Tensor, weight: Tensor, window: Window) -> Tensor:
    return _convolve("input", empty_gradient(input), grad, weight, None, window)


def weight_gradient(grad: Tensor, input: Tensor, weight: Tensor, window: Window) -> Tensor:
    if grad.numel() == 0:
        return empty_gradient(weight).zero_()
    pixels, blocks = grad.numel() // grad.shape[1], -(-weight.numel() // 72)
    slices = max(1, min(pixels // _SLICE_PIXELS, _GRADIENT_BLOCKS // blocks))
    partials = weight.new_empty((slices, *weight.shape), dtype=torch.float32)
    launch = entry(kernel("weight", weight, window), "filter_gradient", grad.get_device())
    launch(partials.data_ptr(), *_flat(grad, input), *window.padding, window.groups, slices)
    return empty_gradient(weight).copy_(partials.sum(0))
