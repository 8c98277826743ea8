"""The geometry of a convolution, and the shapes and layouts that follow from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._torch import suggest_memory_format

LEAST_LAST_CHANNELS = 8  # fewer channels underfill a channels-last depthwise kernel's loads
BORDERS = ("zeros", "reflect", "replicate")


class Window(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]  # left, right, top, bottom, as F.pad has it
    dilation: Sequence[int]
    groups: int
    border: str = "zeros"

    @staticmethod
    def of(
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        border: str = "zeros",
    ) -> "Window":
        """`padding` may also be one number for both directions, or one for each."""
        if len(padding) in (1, 2):
            padding = (padding[-1], padding[-1], padding[0], padding[0])
        return Window(tuple(stride), tuple(padding), tuple(dilation), groups, border)

    @property
    def top_left(self) -> tuple[int, int]:
        return self.padding[2], self.padding[0]

    @property
    def is_plain(self) -> bool:
        """Whether `F.conv2d` can do this padding itself."""
        left, right, top, bottom = self.padding
        return self.border == "zeros" and left == right and top == bottom

    def plain(self) -> tuple[Sequence[int], Sequence[int], Sequence[int], int]:
        """The last arguments of `F.conv2d`, for a window that `is_plain`."""
        return self.stride, self.top_left, self.dilation, self.groups

    def gradients_by_torch(self, *tensors: Tensor, wanted: Sequence[bool]) -> Sequence[Any]:
        """Returns the gradients of the input, the weight and the bias, computed by torch.

        `tensors` are the upstream gradient, the input and the weight.
        """
        *geometry, groups = self.plain()
        bias_shape = tensors[2].shape[:1] if wanted[2] else None
        return torch.ops.aten.convolution_backward.default(
            *tensors, bias_shape, *geometry, False, (0, 0), groups, wanted
        )

    def padded(self, input: Tensor) -> tuple[Tensor, "Window"]:
        """Applies any padding that `F.conv2d` cannot. Returns the input and a plain window."""
        if self.is_plain:
            return input, self
        mode = "constant" if self.border == "zeros" else self.border
        return F.pad(input, self.padding, mode), self._replace(padding=(0,) * 4, border="zeros")

    def result_size(self, image: Sequence[int], filter: Sequence[int]) -> list[int]:
        """The result's height and width."""
        added = sum(self.padding[2:]), sum(self.padding[:2])
        sides = zip(image[-2:], filter[-2:], self.stride, added, self.dilation, strict=True)
        return [(size + p - d * (taps - 1) - 1) // s + 1 for size, taps, s, p, d in sides]


def suits_channels_last(filters: Sequence[int], groups: int) -> bool:
    """Whether the op switches from planar to channels-last when Inductor's graph does."""
    return groups == 1 or (tuple(filters[:2]) == (groups, 1) and groups >= LEAST_LAST_CHANNELS)


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def is_channels_last(tensor: Tensor) -> bool:
    """Asking torch takes 10 us, so strides that are clearly planar are recognised first."""
    channel, _, column = tensor.stride()[1:]
    if type(channel) is type(column) is int and channel > column:
        return False
    return suggest_memory_format(tensor) == torch.channels_last


def empty_images(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    if not channels_last:
        return like.new_empty(shape, dtype=dtype)
    _, channels, height, width = shape
    strides = height * width * channels, 1, width * channels, channels
    return like.new_empty_strided(shape, strides, dtype=dtype)
