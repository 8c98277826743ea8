"""Ops for 2-D convolutions, batch norms, depthwise 1-D filters over time, and separable blurs.

Throughout this package, a "tap" is one position of a filter, a "plane" is one channel of one image,
and "planar" means the NCHW layout, as opposed to channels-last.
"""

from collections.abc import Sequence

from torch import Tensor

from fused_backend.ops._autograd import refusing_lost_tangents
from fused_backend.ops.conv.blur_op import BLURRED_FORMULA
from fused_backend.ops.conv.norm_op import BATCH_NORM, BATCH_STATISTICS
from fused_backend.ops.conv.normed_layer import NORMED_LAYER
from fused_backend.ops.conv.public import CONV2D
from fused_backend.ops.conv.sequence_op import FILTER_SEQUENCES
from fused_backend.ops.conv.stage import IDENTITY

__all__ = [
    "BATCH_NORM",
    "BATCH_STATISTICS",
    "BLURRED_FORMULA",
    "FILTER_SEQUENCES",
    "NORMED_LAYER",
    "conv2d",
]


@refusing_lost_tangents
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str = IDENTITY,
) -> Tensor:
    """`activation(F.conv2d(...) * scale + shift)`, with sums in float32.

    `padding` is as for `F.conv2d`, or four numbers as for `F.pad`; `padding_mode` is "zeros",
    "reflect" or "replicate". `scale` and `shift` are float32 vectors over the result's channels,
    and `activation` is a formula of `x0`, such as "relu(x0)".
    """
    if isinstance(padding, str):
        padding = _named_padding(padding, weight, _pair(stride), _pair(dilation))
    window = (stride, _pair(padding), dilation, groups, padding_mode)
    return CONV2D(input, weight, bias, *window, scale, shift, activation)


def _pair(numbers: int | Sequence[int]) -> Sequence[int]:
    return (numbers, numbers) if isinstance(numbers, int) else numbers


def _named_padding(
    name: str, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]
) -> Sequence[int]:
    if name == "valid":
        return (0, 0)
    if name != "same" or max(stride) > 1:
        raise ValueError(f'conv2d: padding may be "valid", or "same" with stride 1, not {name!r}')
    down, across = (d * (taps - 1) for d, taps in zip(dilation, weight.shape[-2:], strict=True))
    return across // 2, across - across // 2, down // 2, down - down // 2
