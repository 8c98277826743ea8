"""The records that describe a convolution: its geometry, its arguments and its kernel's tensors."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._layout import Ints
from fused_backend.ops.conv.stage import IDENTITY, NO_AFFINE, Stage, generated
from fused_backend.ops.conv.window import Window, empty_images, is_channels_last
from fused_backend.ops.plan import Struct


class ConvGeometry(NamedTuple):
    """Everything that the choice of a kernel and of its tile sizes depends on."""

    dtype: torch.dtype
    images: Ints
    filters: Ints
    window: Window
    channels_last: bool  # the layout of the result
    before: str | None = None  # the prologue's activation, or None if there is no prologue
    after: str = IDENTITY
    is_separable: bool = False  # the filters are given as a row and a column

    @property
    def result(self) -> Ints:
        size = self.window.result_size(self.images, self.filters)
        return (self.images[0], self.filters[0], *size)

    @property
    def traffic(self) -> int:
        """The bytes of the input images plus those of the result."""
        return (math.prod(self.images) + math.prod(self.result)) * self.dtype.itemsize

    @property
    def taps(self) -> int:
        return self.filters[2] * self.filters[3]

    @property
    def padding(self) -> Struct:
        """The `Padding` of geometry.cuh."""
        top, left = self.window.top_left
        return dict(y=top, x=left)

    def kernel(self, source: str, is_trained: bool = False, **macros: Any) -> Kernel:
        """The kernel `source`, with the macros of geometry.cuh and the header that stage.cuh needs.

        With `is_trained`, the header also defines the activations' gradients.
        """
        window = self.window
        return Kernel.of(
            f"conv/{source}.cu",
            generated=generated(self.before, self.after, is_trained),
            T=self.dtype,
            ROWS=self.filters[2],
            COLUMNS=self.filters[3],
            STRIDE_Y=window.stride[0],
            STRIDE_X=window.stride[1],
            DILATION_Y=window.dilation[0],
            DILATION_X=window.dilation[1],
            BORDER=window.border if any(window.padding) else "none",
            **macros,
        )


class Arguments(NamedTuple):
    """The arguments of a raw convolution op.

    The backward ops of raw.py have no bias and no stages, and take the upstream gradient
    separately.
    """

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    window: Window
    channels_last: bool  # the layout of the result
    before: Stage = Stage()
    after: Stage = Stage()

    @property
    def geometry(self) -> ConvGeometry:
        input, weight, _, window, channels_last, before, after = self
        activations = None if before.is_empty else before.activation, after.activation
        return ConvGeometry(
            input.dtype, input.shape, weight.shape, window, channels_last, *activations
        )

    def empty_result(self) -> Tensor:
        return empty_images(self.input, self.geometry.result, self.channels_last)

    def empty_input_gradient(self) -> Tensor:
        return empty_images(self.input, self.input.shape, self.channels_last)

    def empty_filter_gradients(self) -> tuple[Tensor, Tensor]:
        """Allocates the gradients of the weight and of the bias."""
        like_weight = empty_images(self.weight, self.weight.shape, is_channels_last(self.weight))
        return like_weight, self.weight.new_empty(self.weight.shape[:1])


class Convolving(NamedTuple):
    """The tensors of a convolution, or of its transpose, and the `Affine`s of its stages."""

    out: Tensor
    source: Tensor
    weight: Tensor
    before: Struct = NO_AFFINE
    after: Struct = NO_AFFINE
    column: Tensor | None = None  # the column of a separable filter; `weight` is then its row
    # For a neighbouring batch norm, the kernel writes `totals`, of shape [2, channels]. In forward
    # they are the result's mean and variance. The transpose backpropagates through the activation
    # of `before`, evaluated on the norm's input `normalised`, and writes the norm's backward sums.
    totals: Tensor | None = None
    normalised: Tensor | None = None

    def tensors(self) -> Struct:
        return dict(out=tensor4(self.out), in_=tensor4(self.source), filter=tensor4(self.weight))


def tensor4(tensor: Tensor) -> Struct:
    """The `Tensor4` of geometry.cuh."""
    return dict(data=tensor, size=tensor.shape, stride=tensor.stride())


def channel_sums(totals: Tensor | None, parts: int, count: int = 0) -> Struct:
    """The `ChannelSums` of channel_sums.cuh. Allocates `parts` partial sums for each channel."""
    if totals is None:
        return dict(partials=None, totals=None, parts=0, channels=0, count=0)
    channels = totals.shape[1]
    partials = totals.new_empty((parts, channels, 2), dtype=torch.float64)
    return dict(partials=partials, totals=totals, parts=parts, channels=channels, count=count)
