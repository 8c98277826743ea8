"""What the `autograd.Function`s of all ops need."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd.forward_ad import unpack_dual

from fused_backend._torch import is_in_forward_mode, tree_leaves

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def refusing_lost_tangents(op: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Decorates an op so that it raises where it would drop forward-mode tangents.

    torch would take those for zeros. No kernel propagates them, but most of the CPU's references
    do, since they are torch ops.
    """

    @functools.wraps(op)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        results = op(*args, **kwargs)
        given = _with_tangents((args, kwargs)) if is_in_forward_mode() else []
        if given and not (given[0].is_cpu and _with_tangents(results)):
            raise NotImplementedError(f"{op.__name__} does not support forward-mode autograd")
        return results

    return call


def _with_tangents(tree: Any) -> list[torch.Tensor]:
    tensors = (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
    return [x for x in tensors if unpack_dual(x).tangent is not None]


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a `Function.backward` so that double backward raises, as it does under Inductor.

    torch's `once_differentiable` silently gives zero instead, unless the upstream gradient requires
    grad. The node that raises is linked to the graph through the saved tensors, so the Function
    must save every input, or else one of its outputs.
    """

    def run(ctx: Any, *grads: Any) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        with torch.no_grad():
            results = backward(ctx, *grads)
        links = [torch.empty(0, requires_grad=True), *grads, *ctx.saved_tensors]
        return tuple(x if x is None else _NoSecondOrder.apply(x, *links) for x in results)

    return run


class _NoSecondOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *links: torch.Tensor | None) -> torch.Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> None:
        raise RuntimeError("the fused ops do not support double backward")
