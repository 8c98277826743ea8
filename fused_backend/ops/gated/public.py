"""The schemas of the gate ops, the checks of their arguments, and their autograd."""

from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.ops._library import (
    check_floats,
    check_shape,
    define_public,
    define_raw,
    first_order_only,
    needs_grad,
)
from fused_backend.ops.gated import reference, stream
from fused_backend.ops.gated.signature import check_constants
from fused_backend.ops.plan import Pass

forward = define_raw(
    "_gate(Tensor[] tensors, Tensor? constants, str formula, int? dim, ScalarType dtype) -> Tensor",
    cpu=reference.forward,
    cuda=Pass(reference.empty_result, stream.forward),
)
backward = define_raw(
    "_gate_backward(Tensor grad, Tensor[] tensors, Tensor? constants, str formula, int? dim)"
    " -> Tensor[]",
    cpu=reference.backward,
    cuda=Pass(reference.empty_gradients, stream.backward),
)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        constants: Tensor | None,
        formula: str,
        dim: int | None,
        dtype: torch.dtype,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(constants, *tensors)
        ctx.formula, ctx.dim = formula, dim
        return forward(tensors, constants, formula, dim, dtype)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        constants, *tensors = ctx.saved_tensors
        return None, None, None, None, *backward(grad, tensors, constants, ctx.formula, ctx.dim)


def _apply(
    tensors: list[Tensor],
    constants: Tensor | None,
    formula: str,
    dim: int | None,
    dtype: torch.dtype | None,
) -> Tensor:
    check_constants("gate", formula, constants, tensors[0].device)
    dtype = dtype or torch.promote_types(tensors[0].dtype, tensors[-1].dtype)
    if needs_grad(*tensors):
        return _Gate.apply(constants, formula, dim, dtype, *tensors)
    return forward(tensors, constants, formula, dim, dtype)


def _gate(
    first: Tensor,
    second: Tensor,
    formula: str,
    dtype: torch.dtype | None = None,
    constants: Tensor | None = None,
) -> Tensor:
    check_floats("gate", dtype, first=first, second=second)
    check_shape("gate: second", second, first.shape)
    return _apply([first, second], constants, formula, None, dtype)


def _split_gate(
    x: Tensor,
    formula: str,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    constants: Tensor | None = None,
) -> Tensor:
    check_floats("split_gate", dtype, x=x)
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"split_gate: dim {dim} is out of range for x of shape {list(x.shape)}")
    check_value(x.shape[dim] % 2 == 0, lambda: f"split_gate: x has an odd size in dimension {dim}")
    return _apply([x], constants, formula, dim, dtype)


GATE = define_public(
    "gate(Tensor first, Tensor second, str formula, ScalarType? dtype=None,"
    " Tensor? constants=None) -> Tensor",
    _gate,
)
SPLIT_GATE = define_public(
    "split_gate(Tensor x, str formula, int dim=-1, ScalarType? dtype=None,"
    " Tensor? constants=None) -> Tensor",
    _split_gate,
)
