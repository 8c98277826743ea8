"""A gate of two projections: the schemas of its ops, and the checks of their arguments."""

from typing import Any

from torch import Tensor

from fused_backend.ops._autograd import needs_grad
from fused_backend.ops._checks import check_floats, check_shape
from fused_backend.ops._library import define_public, public_op
from fused_backend.ops.gated import projections
from fused_backend.ops.gated.autograd import Down, train
from fused_backend.ops.gated.projections import Layer
from fused_backend.ops.gated.signature import check_constants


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
    if not needs_grad(x, first, second, first_bias, second_bias):
        return projections.forward(x, first, second, formula, first_bias, second_bias, constants)
    (gates,) = train(layer._replace(x=x[None].flatten(0, -2)), Down())
    return gates.view(*x.shape[:-1], first.shape[0])


def _gated_mlp(*fields: Any) -> list[Tensor]:
    count = len(Layer._fields)
    return train(Layer(*fields[:count]), Down(*fields[count:]))


# For the backend, which has checked the arguments.
GATED_MLP = define_public(
    f"_gated_mlp({projections.SCHEMA}, Tensor? down, Tensor? down_bias, Tensor? down_reduction,"
    " float dropout, float reduction_dropout=0.) -> Tensor[]",
    _gated_mlp,
    needs_inductor=True,
)
