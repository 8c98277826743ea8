"""A clamp whose bound is a Python number that changes, and so an operand of the formula."""

import functools

import torch

from fused_backend.formula.expr import Expr, call

CLAMPS = ("clamp", "clamp_min", "clamp_max")


def with_scalar_bounds(clamped: Expr) -> Expr:
    """The same values as one of the `CLAMPS`, with the gradient that numbers as its bounds give.

    Bounds that are operands count as tensors, for which torch has another slope at the bound.
    """
    x, *bounds = clamped.args
    above, below = ("ge", "le") if _passes_gradient_at_bound(clamped.op) else ("gt", "lt")
    tests = {"clamp": (above, below), "clamp_min": (above,), "clamp_max": (below,)}[clamped.op]
    inside = (call(test, x, bound) for test, bound in zip(tests, bounds, strict=True))
    passes = functools.reduce(lambda a, b: call("logical_and", a, b), inside)
    return call("where", passes, x, call("detach", clamped))


@functools.cache
def _passes_gradient_at_bound(name: str) -> bool:
    """Asks the installed autograd. Call it `in_isolation`."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    with torch.enable_grad():
        clamped = x.clamp(0, 1) if name == "clamp" else getattr(x, name)(0)
    return bool(torch.autograd.grad(clamped, x)[0])
