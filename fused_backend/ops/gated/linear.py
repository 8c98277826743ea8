"""A gate of two projections: its schema, the checks of its arguments, and its autograd."""

from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import size_hint
from fused_backend.ops._library import (
    check_floats,
    check_shape,
    first_order_only,
    needs_grad,
    public_op,
)
from fused_backend.ops.gated import projections, public
from fused_backend.ops.gated.projections import Layer
from fused_backend.ops.gated.signature import check_constants


class _GatedLinear(torch.autograd.Function):
    """Takes the fields of `Layer`, and gives the gates and the projections."""

    @staticmethod
    def forward(ctx: Any, *fields: Any) -> tuple[Tensor, Tensor]:
        layer, needs = Layer(*fields), Layer(*ctx.needs_input_grad)
        result, sides = projections.forward_keeping(*layer)
        x = layer.x if needs.first or needs.second else None
        weights = (layer.first, layer.second) if needs.x else (None, None)
        ctx.save_for_backward(sides, layer.constants, x, *weights)
        ctx.set_materialize_grads(False)
        ctx.formula = layer.formula
        ctx.transposed = [size_hint(weight.stride(0)) == 1 for weight, _ in layer.weights]
        return result, sides

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(Layer._fields)
        sides, constants, x, first, second = ctx.saved_tensors
        needs = Layer(*ctx.needs_input_grad)
        both = public.backward(grad, sides.unbind(), constants, ctx.formula, None)
        to_first, to_second = map(_rows, both)
        with torch.autocast("cuda" if grad.is_cuda else "cpu", enabled=False):
            return (
                both[0] @ first + both[1] @ second if needs.x else None,
                _weight_gradient(to_first, x, ctx.transposed[0]) if needs.first else None,
                _weight_gradient(to_second, x, ctx.transposed[1]) if needs.second else None,
                None,
                to_first.sum(0) if needs.first_bias else None,
                to_second.sum(0) if needs.second_bias else None,
                None,
            )


def _weight_gradient(grad: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """Laid out like its weight."""
    return (_rows(x).T @ grad).T if transposed else grad.T @ _rows(x)


def _rows(tensor: Tensor) -> Tensor:
    return tensor[None].flatten(0, -2)


def _check(layer: Layer) -> None:
    tensors = {
        name: t
        for name, t in layer._asdict().items()
        if isinstance(t, Tensor) and name != "constants"
    }
    check_floats("gated_linear", None, **tensors)
    check_constants("gated_linear", layer.formula, layer.constants, layer.x.device)
    if layer.x.ndim == 0 or layer.first.ndim != 2:
        raise ValueError("gated_linear: x must have a dimension, and first must be a matrix")
    shape = (layer.first.shape[0], layer.x.shape[-1])
    for name, tensor in tensors.items():
        if tensor.dtype != layer.x.dtype:
            raise TypeError(f"gated_linear: {name} is {tensor.dtype}, but x is {layer.x.dtype}")
        if name != "x":
            check_shape(
                f"gated_linear: {name}", tensor, shape[:1] if name.endswith("bias") else shape
            )


@public_op
def gated_linear(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    formula: str,
    first_bias: Tensor | None = None,
    second_bias: Tensor | None = None,
    constants: Tensor | None = None,
) -> Tensor:
    """`gate(F.linear(x, first, first_bias), F.linear(x, second, second_bias), formula)`.

    Unless a gradient is needed, the two projections are never stored whole.
    """
    _check(layer := Layer(x, first, second, formula, first_bias, second_bias, constants))
    if needs_grad(x, first, second, first_bias, second_bias):
        return _GatedLinear.apply(*layer)[0]
    return projections.forward(*layer)
