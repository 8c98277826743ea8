"""The schemas of the gate ops, the checks of their arguments, and their autograd."""

from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.ops._autograd import first_order_only, needs_grad
from fused_backend.ops._checks import check_floats, check_shape
from fused_backend.ops._library import define_gathered, public_op
from fused_backend.ops.gated import reference, stream
from fused_backend.ops.gated.signature import Gate, check_constants

_GATE = "Tensor[] tensors, Tensor? constants, str formula, int? dim"
forward = define_gathered(
    f"_gate({_GATE}, ScalarType dtype) -> Tensor",
    lambda *args: (Gate(*args[:-1]), args[-1]),
    cpu=reference.forward,
    results=reference.empty_result,
    steps=stream.forward,
)
backward = define_gathered(
    f"_gate_backward(Tensor grad, {_GATE}) -> Tensor[]",
    lambda grad, *fields: (Gate(*fields), grad),
    cpu=reference.backward,
    results=reference.empty_gradients,
    steps=stream.backward,
)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Gate, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        """`tensors` repeats `gate.tensors`, because autograd tracks only direct arguments."""
        ctx.save_for_backward(gate.constants, *tensors)
        ctx.formula, ctx.dim = gate.formula, gate.dim
        return forward(*gate, dtype)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        constants, *tensors = ctx.saved_tensors
        return None, None, *backward(grad, tensors, constants, ctx.formula, ctx.dim)


def _apply(gate: Gate, dtype: torch.dtype | None) -> Tensor:
    tensors = gate.tensors
    check_constants("gate", gate.formula, gate.constants, tensors[0].device)
    dtype = dtype or torch.promote_types(tensors[0].dtype, tensors[-1].dtype)
    if needs_grad(*tensors):
        return _Gate.apply(gate, dtype, *tensors)
    return forward(*gate, dtype)


@public_op
def gate(
    first: Tensor,
    second: Tensor,
    formula: str,
    dtype: torch.dtype | None = None,
    constants: Tensor | None = None,
) -> Tensor:
    """`formula` of `x0 = first` and `x1 = second`, which have one shape, computed in float32."""
    check_floats("gate", dtype, first=first, second=second)
    check_shape("gate: second", second, first.shape)
    return _apply(Gate([first, second], constants, formula, None), dtype)


@public_op
def split_gate(
    x: Tensor,
    formula: str,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    constants: Tensor | None = None,
) -> Tensor:
    """`gate(*x.chunk(2, dim), formula)`, with a backward that writes `x`'s gradient in one pass."""
    check_floats("split_gate", dtype, x=x)
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"split_gate: dim {dim} is out of range for x of shape {list(x.shape)}")
    check_value(x.shape[dim] % 2 == 0, lambda: f"split_gate: x has an odd size in dimension {dim}")
    return _apply(Gate([x], constants, formula, dim), dtype)
