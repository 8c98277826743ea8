"""The ops that the backend calls for a batch norm in training, and their autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.ops._autograd import first_order_only
from fused_backend.ops._checks import arithmetic_dtype, check_floats, check_shape
from fused_backend.ops._library import define_gathered, define_public
from fused_backend.ops.conv import norm, norm_launch
from fused_backend.ops.conv.norm import SCHEMA, Norm, Pooling, Upstream
from fused_backend.ops.conv.stage import check_activation
from fused_backend.ops.conv.window import is_channels_last, memory_format
from fused_backend.ops.plan import either

MOST_POOLED = 16  # the most pixels in a pooling window

_statistics = define_gathered(
    "_channel_statistics(Tensor images) -> Tensor",
    lambda images: (images,),
    cpu=norm.statistics,
    results=norm.empty_sums,
    steps=norm_launch.statistics,
)
_forward = define_gathered(
    f"_norm(Tensor images, {SCHEMA}, int[] pooling) -> Tensor[]",
    lambda images, *rest: (images, Norm(*rest[:-1]), Pooling.of(rest[-1])),
    cpu=norm.forward,
    results=norm.empty_results,
    steps=norm_launch.forward,
)
_backward = define_gathered(
    "_norm_gradients(Tensor images, Tensor grad, Tensor? picked, Tensor? places,"
    f" {SCHEMA}, int[] pooling) -> Tensor[]",
    lambda *args: (Upstream(*args[:4]), Norm(*args[4:-1]), Pooling.of(args[-1])),
    cpu=norm.backward,
    results=norm.empty_gradients,
    steps=norm_launch.backward,
    may_overwrite=True,
)
# For each op, the number of its leading arguments that are images. layouts.py reads this.
IMAGES = {_statistics: 1, _forward: 1, _backward: 4}


class _Normalised(torch.autograd.Function):
    """Takes the images, the fields of `Norm`, and the list of numbers for `Pooling.of`."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, *others: Any) -> Tensor:
        result, *picks = _forward(images, *others)
        ctx.save_for_backward(images, *(picks or (None, None)), *others[:3])
        ctx.settings = others[3:]
        return result

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        images, *others = ctx.saved_tensors + ctx.settings
        for_images, sums = _backward(images, grad, *others)
        found = for_images, None, *Norm(*others[2:-1]).vector_gradients(sums), None, None, None
        return tuple(x if y else None for x, y in zip(found, ctx.needs_input_grad, strict=True))


def checked(op: str, images: Tensor, given: Norm | None = None) -> Tensor:
    """Validates the arguments, and returns the images.

    A run on meta tensors, which lists the kernels to build, tries planar images in both layouts,
    since Inductor chooses the layout later.
    """
    check_floats(op, None, images=images)
    check_value(images.ndim == 4, lambda: f"{op}: images must have 4 dimensions")
    check_value(images.numel() > 0, lambda: f"{op}: the images are empty")
    if given:
        check_activation(given.activation)
        shapes = (2, images.shape[1]), images.shape[1:2], images.shape[1:2]
        for name, tensor, shape in zip(Norm._fields, given, shapes, strict=False):
            if isinstance(tensor, Tensor):
                check_shape(f"{op}: {name}", tensor, shape)
                if (tensor.dtype, tensor.device) != (arithmetic_dtype(images.dtype), images.device):
                    raise TypeError(f"{op}: {name} must be float32, and on the images' device")
    if images.is_meta and not is_channels_last(images):
        return images.contiguous(memory_format=memory_format(either("channels last", False)))
    return images


def pools_with_a_kernel(pooling: Pooling) -> bool:
    """Whether a pixel lies in at most two windows in each direction, and a window is small."""
    sides = zip(*pooling, strict=True)
    fits = all(0 < step <= size <= 2 * step and 0 <= 2 * pad <= size for size, step, pad in sides)
    return fits and 1 < pooling.size[0] * pooling.size[1] <= MOST_POOLED


def _batch_norm(images: Tensor, *others: Any) -> Tensor:
    numbers: Sequence[int] = others[-1]
    images = checked("_batch_norm", images, Norm(*others[:-1]))
    if numbers:
        if len(numbers) != 6 or not pools_with_a_kernel(pooling := Pooling.of(numbers)):
            raise ValueError(f"_batch_norm: there is no kernel for the pooling {numbers}")
        for size in pooling.window.result_size(images.shape, pooling.size):
            check_value(size > 0, lambda: "_batch_norm: the window is larger than the images")
    return _Normalised.apply(images, *others)


# The mean and the biased variance of each channel, without a gradient.
BATCH_STATISTICS = define_public(
    "_batch_statistics(Tensor images) -> Tensor",
    lambda images: _statistics(checked("_batch_statistics", images.detach())),
)
# The statistics must be those of these images, because the images' gradient includes the terms that
# flow through the mean and the variance. `pooling` lists a size, a stride and a padding, or is
# empty.
BATCH_NORM = define_public(
    f"_batch_norm(Tensor images, {SCHEMA}, int[] pooling) -> Tensor",
    _batch_norm,
    needs_inductor=True,
)
