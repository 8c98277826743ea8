"""The geometry of a convolution, and the shapes and layouts that follow from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import suggested_memory_format


class Window(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def result_size(self, image: Sequence[int], filter: Sequence[int]) -> list[int]:
        """The result's height and width."""
        sides = zip(image[-2:], filter[-2:], self.stride, self.padding, self.dilation, strict=True)
        return [(size + 2 * p - d * (taps - 1) - 1) // s + 1 for size, taps, s, p, d in sides]


def empty_result(input: Tensor, weight: Tensor, window: Window) -> Tensor:
    """Channels-last if either operand is, as cuDNN's result is."""
    last = torch.channels_last in map(suggested_memory_format, (input, weight))
    return torch.empty(
        (input.shape[0], weight.shape[0], *window.result_size(input.shape, weight.shape)),
        dtype=input.dtype,
        device=input.device,
        memory_format=torch.channels_last if last else torch.contiguous_format,
    )


def empty_gradient(of: Tensor) -> Tensor:
    return torch.empty_like(of, memory_format=suggested_memory_format(of))
