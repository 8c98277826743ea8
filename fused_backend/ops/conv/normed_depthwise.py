"""A depthwise layer between batch norms in training.

It applies the norm and the activation before it as it loads, in forward and for the filters'
gradient, so their result is never stored. The kernel for its input's gradient goes back through the
activation, and takes that norm's sums. Forward also takes the statistics for the norm after it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._library import check_shape, define_gathered, define_public, first_order_only
from fused_backend.ops.conv import depthwise, norm, norm_launch, reference
from fused_backend.ops.conv.geometry import Arguments, Convolving
from fused_backend.ops.conv.norm import Norm, empty_sums
from fused_backend.ops.conv.norm_op import checked
from fused_backend.ops.conv.public import check_layer
from fused_backend.ops.conv.raw import by_our_kernels
from fused_backend.ops.conv.stage import Stage
from fused_backend.ops.conv.window import Window, is_channels_last, memory_format
from fused_backend.ops.plan import Plan

_NAME = "_normed_depthwise"
# With no statistics, there is no norm before the layer.
_LAYER = (
    f"Tensor weight, Tensor? bias, {norm.SCHEMA.replace('Tensor ', 'Tensor? ')},"
    " int[2] stride, int[2] padding, int[2] dilation"
)


def _gathered(
    images: Tensor, weight: Tensor, bias: Tensor | None, *others: Any
) -> tuple[Arguments, Norm]:
    before, window = Norm(*others[:5]), Window.of(*others[5:8], int(weight.shape[0]))  # type: ignore[call-arg]
    stage = Stage() if others[0] is None else before.stage
    return Arguments(images, weight, bias, window, is_channels_last(images), stage), before


def _empty_results(given: Arguments, gives_statistics: bool) -> list[Tensor]:
    return [given.empty_result(), *([empty_sums(given.input)] if gives_statistics else [])]


def _reference(given: Arguments, gives_statistics: bool) -> list[Tensor]:
    result = reference.forward(given)
    return [result, *([norm.statistics(result)] if gives_statistics else [])]


def _steps(plan: Plan, out: list[Tensor], given: Arguments, gives_statistics: bool) -> None:
    affines = given.before.affine(None), given.after.affine(given.bias)
    work = Convolving(out[0], given.input, given.weight, *affines)
    depthwise.convolve(
        plan, given.problem, work._replace(totals=out[1] if gives_statistics else None)
    )


def _empty_gradients(given: Arguments, _: Norm, grad: Tensor, for_filters: bool) -> list[Tensor]:
    """The input's, the norm's sums, and perhaps the weight's and the bias's."""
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
    problem, affine = given.problem, given.before.affine(None)
    images, grad = (plan.dense(x, memory_format(given.channels_last)) for x in (given.input, grad))
    if for_filters:
        depthwise.filter_gradients(plan, problem, out[2], out[3], grad, images, affine)
    work = Convolving(out[0], grad, given.weight, affine, totals=out[1], normalised=images)
    depthwise.convolve(plan, problem, work, transposed=True)
    norm_launch.finish_gradient(plan, out, images, before)


_forward = define_gathered(
    f"_depthwise_beside_norms(Tensor images, {_LAYER}, bool gives_statistics) -> Tensor[]",
    lambda *args: (_gathered(*args)[0], args[-1]),
    cpu=_reference,
    results=_empty_results,
    steps=_steps,
)
_backward = define_gathered(
    f"_depthwise_and_norm_gradients(Tensor images, Tensor grad, {_LAYER}, bool for_filters)"
    " -> Tensor[]",
    lambda images, grad, *others: (*_gathered(images, *others), grad, others[-1]),
    cpu=_reference_gradients,
    results=_empty_gradients,
    steps=_gradient_steps,
)
IMAGES = {_forward: 1, _backward: 2}  # how many of their first arguments are


class _Layer(torch.autograd.Function):
    """Takes the arguments of the op."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, *others: Any
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(images, weight, *others[:3])
        ctx.settings = others[3:-1]
        result, *statistics = _forward(images, weight, bias, *others)
        ctx.mark_non_differentiable(*statistics)
        return result, *statistics

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, *others = ctx.saved_tensors + ctx.settings
        (given, before), wanted = _gathered(images, weight, None, *others), ctx.needs_input_grad
        found: Sequence[Tensor | None]
        if given.before.is_empty:
            found = by_our_kernels(
                (grad, images, weight), given.window, given.channels_last, wanted
            )
        else:
            for_images, sums, *filters = _backward(
                images, grad, weight, None, *others, any(wanted[1:3])
            )
            found = for_images, *(filters or (None, None)), None, *before.vector_gradients(sums)
        return tuple(found[i] if is_wanted else None for i, is_wanted in enumerate(wanted))


def _normed_depthwise(
    images: Tensor, weight: Tensor, bias: Tensor | None, *others: Any
) -> list[Tensor]:
    images = checked(_NAME, images, None if others[0] is None else Norm(*others[:5]))
    given, _ = _gathered(images, weight, bias, *others)
    check_layer(images, weight, bias, given.window)
    check_shape(f"{_NAME}: weight", weight, (images.shape[1], 1, *weight.shape[2:]))
    if not depthwise.accepts_window(given.window, weight.shape):
        raise ValueError(f"{_NAME}: there is no kernel for this filter, stride and padding")
    return [*_Layer.apply(images, weight, bias, *others)]


# It gives the layer's result, and then its statistics if they are asked for.
NORMED_DEPTHWISE = define_public(
    f"{_NAME}(Tensor images, {_LAYER}, bool gives_statistics) -> Tensor[]", _normed_depthwise
)
