"""What the `autograd.Function`s of all ops need."""

from collections.abc import Callable
from typing import Any

import torch


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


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
