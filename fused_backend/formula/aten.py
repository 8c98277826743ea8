"""Rules that express each pointwise ATen op in the functions of grammar.py.

`RULES` is keyed by the op's name. A rule takes the op's arguments, with an `Expr` in place of each
tensor. The same rules translate a user's program, and the ops that autograd runs in a formula's
backward pass.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fused_backend.formula.expr import Expr, FormulaError, as_bool, as_number, call, const
from fused_backend.formula.grammar import FUNCTIONS

_ROUNDINGS = {torch.float16: "round_float16", torch.bfloat16: "round_bfloat16"}


def convert(x: Expr, source: torch.dtype, target: torch.dtype) -> Expr:
    """A cast. Arithmetic is in float32 throughout, so only a cast to 16 bits rounds."""
    if target == torch.bool:
        return as_bool(x)
    if not target.is_floating_point:
        raise FormulaError(f"formulas have no cast to {target}")
    if target in _ROUNDINGS and source not in (target, torch.bool):
        return call(_ROUNDINGS[target], x)
    return as_number(x)


def _scaled(x: Any, alpha: Any) -> Any:
    return x if not isinstance(alpha, Expr) and alpha == 1 else call("mul", x, alpha)


def _div(x: Any, y: Any, rounding_mode: str | None = None) -> Expr:
    if rounding_mode:
        raise FormulaError("formulas have no rounded division")
    return call("div", x, y)


def _clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    if max is None:
        return call("clamp_min", x, min)
    return call("clamp_max", x, max) if min is None else call("clamp", x, min, max)


def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        density = call("exp", -0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
        return grad * (0.5 * (1 + call("erf", x * math.sqrt(0.5))) + x * density)
    beta, kappa = math.sqrt(2 / math.pi), 0.044715
    t = call("tanh", beta * (x + kappa * (x * x * x)))
    return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * (beta * (1 + 3 * kappa * (x * x))))


def _silu_backward(grad: Expr, x: Expr) -> Expr:
    s = call("sigmoid", x)
    return grad * s * (1 + x * (1 - s))


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    if (scale, input_scale) != (1, 1):
        raise FormulaError("formulas have no scaled elu")
    return call("elu", x, alpha)


def _softplus_backward(grad: Expr, x: Expr, beta: float, threshold: float) -> Expr:
    return call("where", call("gt", x * beta, threshold), grad, grad * call("sigmoid", x * beta))


def _mish_backward(grad: Expr, x: Expr) -> Expr:
    t = call("tanh", call("log1p", call("exp", x)))
    return grad * (t + x * call("sigmoid", x) * (1 - t * t))


def _hardsigmoid_backward(grad: Expr, x: Expr) -> Expr:
    is_rising = call("logical_and", call("gt", x, -3), call("lt", x, 3))
    return call("where", is_rising, grad * (1 / 6), 0)


def _hardswish_backward(grad: Expr, x: Expr) -> Expr:
    rising = call("where", call("lt", x, 3), grad * (x * (1 / 3) + 0.5), grad)
    return call("where", call("le", x, -3), 0, rising)


RULES: dict[str, Callable[..., Expr]] = {
    **{name: partial(call, name) for name in FUNCTIONS if hasattr(torch.ops.aten, name)},
    **{f"bitwise_{name}": partial(call, f"logical_{name}") for name in ("and", "or", "not")},
    "add": lambda x, y, alpha=1: call("add", x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: call("sub", x, _scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: call("sub", y, _scaled(x, alpha)),
    "div": _div,
    "log_sigmoid_forward": partial(call, "logsigmoid"),
    "log2": lambda x: call("log", x) * (1 / math.log(2)),
    "log10": lambda x: call("log", x) * (1 / math.log(10)),
    "isinf": lambda x: call("eq", call("abs", x), math.inf),
    "sgn": partial(call, "sign"),
    "isnan": lambda x: call("ne", x, x),
    "clamp": _clamp,
    "hardtanh": lambda x, low=-1, high=1: call("hardtanh", x, low, high),
    "leaky_relu": lambda x, slope=0.01: call("leaky_relu", x, slope),
    "gelu": lambda x, approximate="none": call("gelu" if approximate == "none" else "gelu_tanh", x),
    "elu": _elu,
    "softplus": lambda x, beta=1, threshold=20: call("softplus", x, beta, threshold),
    "masked_fill": lambda x, mask, value: call("where", mask, value, x),
    "addcmul": lambda x, y, z, value=1: call("add", x, _scaled(y, value) * z),
    "scalar_tensor": lambda value, **_: const(value),
    "threshold_backward": lambda grad, x, limit: call("where", call("le", x, limit), 0, grad),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "silu_backward": _silu_backward,
    "elu_backward": lambda grad, alpha, scale, input_scale, is_result, x: call(
        "where", call("le", x, 0), grad * alpha * call("exp", x), grad
    ),
    "softplus_backward": _softplus_backward,
    "mish_backward": _mish_backward,
    "hardsigmoid_backward": _hardsigmoid_backward,
    "hardswish_backward": _hardswish_backward,
    "gelu_backward": _gelu_backward,
    "leaky_relu_backward": lambda grad, x, slope, _: call(
        "where", call("gt", x, 0), grad, grad * slope
    ),
    "hardtanh_backward": lambda grad, x, low, high: call(
        "where", call("logical_or", call("le", x, low), call("ge", x, high)), 0, grad
    ),
}
