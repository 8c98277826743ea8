"""Clamps whose bound is a Python number that changes between calls, and so becomes an operand."""

import functools

import torch

from fused_backend.formula.expr import Expr, call

CLAMPS = ("clamp", "clamp_min", "clamp_max")


def with_scalar_bounds(clamped: Expr) -> Expr:
    """Rewrites a call of one of `CLAMPS` to have the gradient that Python numbers as bounds give.

    The values do not change. Bounds that are operands would otherwise count as tensors, for which
    torch uses a different slope exactly at the bound.
    """
    x, *bounds = clamped.args
    above, below = ("ge", "le") if _passes_gradient_at_bound(clamped.op) else ("gt", "lt")
    tests = {"clamp": (above, below), "clamp_min": (above,), "clamp_max": (below,)}[clamped.op]
    inside = (call(test, x, bound) for test, bound in zip(tests, bounds, strict=True))
    passes = functools.reduce(lambda a, b: call("logical_and", a, b), inside)
    return call("where", passes, x, call("detach", clamped))


@functools.cache
def _passes_gradient_at_bound(name: str) -> bool:
    """Whether the installed torch has a nonzero slope at the bound. Call this `in_isolation`."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    with torch.enable_grad():
        clamped = x.clamp(0, 1) if name == "clamp" else getattr(x, name)(0)
    return bool(torch.autograd.grad(clamped, x)[0])
