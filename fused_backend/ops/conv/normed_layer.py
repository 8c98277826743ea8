"""A convolution fused with the batch norms before and after it, in training.

Forward computes the statistics for the norm after the layer. A depthwise layer also applies the
norm and the activation before it while loading its input, both in forward and for the filter
gradient, so their result is never stored. The kernel for its input gradient backpropagates through
that activation, and computes that norm's backward sums.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._autograd import first_order_only
from fused_backend.ops._library import define_gathered, define_public
from fused_backend.ops.conv import depthwise, norm, norm_launch, reference
from fused_backend.ops.conv.geometry import Arguments, Convolving
from fused_backend.ops.conv.norm import Norm, empty_sums
from fused_backend.ops.conv.norm_op import checked
from fused_backend.ops.conv.public import check_layer
from fused_backend.ops.conv.raw import FORWARD, WITH_STATISTICS, layer_gradients
from fused_backend.ops.conv.stage import IDENTITY, Stage
from fused_backend.ops.conv.window import Window, is_channels_last, memory_format
from fused_backend.ops.plan import Plan, either

_NAME = "_normed_layer"
NO_NORM = None, None, None, 0.0, IDENTITY  # the arguments of a layer with no norm before it
_LAYER = (
    f"Tensor weight, Tensor? bias, {norm.SCHEMA.replace('Tensor ', 'Tensor? ')},"
    " int[2] stride, int[2] padding, int[2] dilation"
)


def _gathered(
    images: Tensor, weight: Tensor, bias: Tensor | None, *others: Any
) -> tuple[Arguments, Norm]:
    before, groups = Norm(*others[:5]), int(images.shape[1]) // int(weight.shape[1])
    window = Window.of(*others[5:8], groups)  # type: ignore[call-arg]
    stage, last = Stage() if others[0] is None else before.stage, is_channels_last(images)
    if not _is_depthwise(images, weight):
        # Inductor's lowering may choose channels-last where eager does not, so list both kernels.
        last = last or is_channels_last(weight) or (images.is_meta and either("stem last", False))
    return Arguments(images, weight, bias, window, last, stage), before


def _is_depthwise(images: Tensor, weight: Tensor) -> bool:
    return bool(weight.shape[0] == images.shape[1] and weight.shape[1] == 1)


def _empty_gradients(given: Arguments, _: Norm, grad: Tensor, for_filters: bool) -> list[Tensor]:
    """Allocates the input gradient, the norm's sums, and perhaps weight and bias gradients."""
    filters = given.empty_filter_gradients() if for_filters else ()
    return [given.empty_input_gradient(), empty_sums(given.input), *filters]


def _reference_gradients(
    given: Arguments, before: Norm, grad: Tensor, for_filters: bool
) -> list[Tensor]:
    activated = given._replace(input=given.before.apply(given.input))
    found = [*before.gradients(given.input, reference.input_gradient(activated, grad))]
    found += reference.filter_gradients(activated, grad) if for_filters else ()
    out = _empty_gradients(given, before, grad, for_filters)
    return [x.copy_(y) for x, y in zip(out, found, strict=True)]


def _gradient_steps(
    plan: Plan, out: list[Tensor], given: Arguments, before: Norm, grad: Tensor, for_filters: bool
) -> None:
    geometry, affine = given.geometry, given.before.affine(None)
    images, grad = (plan.dense(x, memory_format(given.channels_last)) for x in (given.input, grad))
    for_images, sums, *of_filters = out
    if for_filters:
        for_weight, for_bias = of_filters
        depthwise.filter_gradients(plan, geometry, for_weight, for_bias, grad, images, affine)
    work = Convolving(for_images, grad, given.weight, affine, totals=sums, normalised=images)
    depthwise.convolve(plan, geometry, work, transposed=True)
    norm_launch.finish_gradient(plan, for_images, sums, images, before)


_backward = define_gathered(
    f"_depthwise_and_norm_gradients(Tensor images, Tensor grad, {_LAYER}, bool for_filters)"
    " -> Tensor[]",
    lambda images, grad, *others: (*_gathered(images, *others), grad, others[-1]),
    cpu=_reference_gradients,
    results=_empty_gradients,
    steps=_gradient_steps,
)
IMAGES = {_backward: 2}  # the number of leading arguments that are images, for layouts.py


class _Layer(torch.autograd.Function):
    """Takes the same arguments as `NORMED_LAYER`."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, *others: Any
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(images, weight, *others[:3])
        ctx.settings = others[3:-1]
        given, _ = _gathered(images, weight, bias, *others)
        arguments = *given[:3], *given.window, given.channels_last, *given.before, *Stage()
        if not others[-1]:
            return (FORWARD(*arguments),)
        result, statistics = WITH_STATISTICS(*arguments)
        ctx.mark_non_differentiable(statistics)
        return result, statistics

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, *others = ctx.saved_tensors + ctx.settings
        (given, before), wanted = _gathered(images, weight, None, *others), ctx.needs_input_grad
        found: Sequence[Tensor | None]
        if given.before.is_empty:
            tensors, is_dense = (grad, images, weight), not _is_depthwise(images, weight)
            found = layer_gradients(
                tensors, given.window, given.channels_last, is_dense, wanted[:3]
            )
        else:
            for_images, sums, *filters = _backward(
                images, grad, weight, None, *others, any(wanted[1:3])
            )
            found = for_images, *(filters or (None, None)), None, *before.vector_gradients(sums)
        return tuple(found[i] if is_wanted else None for i, is_wanted in enumerate(wanted))


def _normed_layer(
    images: Tensor, weight: Tensor, bias: Tensor | None, *others: Any
) -> list[Tensor]:
    images = checked(_NAME, images, None if others[0] is None else Norm(*others[:5]))
    given, _ = _gathered(images, weight, bias, *others)
    check_layer(images, weight, bias, given.window)
    fits = depthwise.accepts_window(given.window, weight.shape)
    if others[0] is not None and not (fits and _is_depthwise(images, weight)):
        raise ValueError(f"{_NAME}: no kernel applies a norm under this filter, stride and padding")
    return [*_Layer.apply(images, weight, bias, *others)]


# Returns the layer's result, followed by the result's statistics if `gives_statistics` is set.
NORMED_LAYER = define_public(
    f"{_NAME}(Tensor images, {_LAYER}, bool gives_statistics) -> Tensor[]", _normed_layer
)
