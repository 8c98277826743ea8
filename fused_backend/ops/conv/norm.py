"""A batch norm in training with its activation and pooling: its arguments, and its reference."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.formula import UPSTREAM, evaluate, gradients, parse
from fused_backend.formula.expr import const
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops.conv.stage import ELEMENT, IDENTITY, Stage
from fused_backend.ops.conv.window import Window, empty_images, is_channels_last

SCHEMA = "Tensor statistics, Tensor? scale, Tensor? shift, float eps, str activation"
PIXELS = (0, 2, 3)  # the dimensions that a channel's sums run over


class Norm(NamedTuple):
    statistics: Tensor  # [2, channels]: the batch's mean, and its biased variance
    scale: Tensor | None
    shift: Tensor | None
    eps: float
    activation: str

    @property
    def stage(self) -> Stage:
        mean, variance = self.statistics[0], self.statistics[1]
        return Stage(self.scale, self.shift, self.activation, mean, variance, self.eps)

    def through_activation(self, images: Tensor, grad: Tensor) -> Tensor:
        """Backpropagates `grad` through the activation, to the result of the norm itself."""
        normalised = self.stage._replace(activation=IDENTITY).apply(images)
        slope = gradients(parse(self.activation), (0,)).get(ELEMENT, const(0))
        (found,) = evaluate([slope], {ELEMENT: normalised, UPSTREAM: grad}, normalised.dtype)
        return found.expand(images.shape)

    def gradients(self, images: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the images' gradient, and the `GradientSums` of csrc/conv/channel_sums.cuh."""
        grad, (mean, variance) = (
            self.through_activation(images, grad),
            self.statistics[..., None, None],
        )
        centred, count = images.to(grad.dtype) - mean, images.numel() // images.shape[1]
        sums = torch.stack([grad.sum(PIXELS), (grad * centred).sum(PIXELS)])
        offset, tilt = sums[..., None, None] / count
        slope = (variance + self.eps).rsqrt() * (
            1 if self.scale is None else self.scale[:, None, None]
        )
        return (grad - offset - centred * (tilt / (variance + self.eps))) * slope, sums

    def vector_gradients(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the scale and of the shift, from the two backward sums."""
        return sums[1] * (self.statistics[1] + self.eps).rsqrt(), sums[0].clone()


class Pooling(NamedTuple):
    """A max pooling. The default, a 1x1 window, means no pooling."""

    size: Sequence[int] = (1, 1)
    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0)

    @staticmethod
    def of(numbers: Sequence[int]) -> "Pooling":
        """Parses six numbers (size, stride and padding). An empty list means no pooling."""
        return Pooling(*(tuple(numbers[i : i + 2]) for i in range(0, len(numbers), 2)))

    @property
    def pools(self) -> bool:
        return self.size[0] * self.size[1] > 1

    @property
    def window(self) -> Window:
        return Window.of(self.stride, self.padding, (1, 1), 1)

    def corners(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """The first row and the first column of each window."""
        sides = zip(pooled.shape[2:], self.stride, self.padding, strict=True)
        rows, columns = (
            torch.arange(n, device=pooled.device) * step - pad for n, step, pad in sides
        )
        return rows[:, None], columns


def empty_like_images(
    images: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    return empty_images(
        images, images.shape if shape is None else shape, is_channels_last(images), dtype
    )


def empty_sums(images: Tensor) -> Tensor:
    return images.new_empty((2, images.shape[1]), dtype=arithmetic_dtype(images.dtype))


def empty_results(images: Tensor, norm: Norm, pooling: Pooling) -> list[Tensor]:
    """Allocates forward's results.

    With a pooling, they include the input that each window picked, and its index in the window.
    """
    if not pooling.pools:
        return [empty_like_images(images)]
    shape = *images.shape[:2], *pooling.window.result_size(images.shape, pooling.size)
    return [empty_like_images(images, shape, x) for x in (None, None, torch.uint8)]


def statistics(images: Tensor) -> Tensor:
    variance, mean = torch.var_mean(images.double(), PIXELS, correction=0)
    return empty_sums(images).copy_(torch.stack([mean, variance]))


def forward(images: Tensor, norm: Norm, pooling: Pooling) -> list[Tensor]:
    found = [norm.stage.apply(images).to(images.dtype)]
    if pooling.pools:
        pooled, at = F.max_pool2d_with_indices(found[0], *map(list, pooling))  # type: ignore[arg-type]
        (top, left), width = pooling.corners(pooled), images.shape[3]
        picked = images.flatten(2).gather(2, at.flatten(2)).view(at.shape)
        found = [pooled, picked, (at // width - top) * pooling.size[1] + at % width - left]
    return [x.copy_(y) for x, y in zip(empty_results(images, norm, pooling), found, strict=True)]


class Upstream(NamedTuple):
    """The tensors that backward reads. Forward saves `picked` and `places` only with a pooling."""

    images: Tensor
    grad: Tensor
    picked: Tensor | None
    places: Tensor | None


def empty_gradients(given: Upstream, norm: Norm, pooling: Pooling) -> list[Tensor]:
    return [empty_like_images(given.images), empty_sums(given.images)]


def backward(given: Upstream, norm: Norm, pooling: Pooling) -> list[Tensor]:
    images, grad = given.images, given.grad.to(arithmetic_dtype(given.grad.dtype))
    if given.places is not None:
        (top, left), places, columns = pooling.corners(grad), given.places.long(), pooling.size[1]
        at = (top + places // columns) * images.shape[3] + left + places % columns
        spread = grad.new_zeros(images.shape).flatten(2)
        grad = spread.scatter_add_(2, at.flatten(2), grad.flatten(2)).view(images.shape)
    found = norm.gradients(images, grad)
    return [x.copy_(y) for x, y in zip(empty_gradients(given, norm, pooling), found, strict=True)]
