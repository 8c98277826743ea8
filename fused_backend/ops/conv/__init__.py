"""Two-dimensional convolution."""

from collections.abc import Sequence

from torch import Tensor

from fused_backend.ops.conv.public import CONV2D

__all__ = ["conv2d"]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv2d`, with sums in float32."""
    return CONV2D(input, weight, bias, stride, padding, dilation, groups)
