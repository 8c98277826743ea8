"""The functions that a formula may call. Each has a twin in csrc/common/formula.cuh."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Function:
    """`takes` has a letter for each parameter:

    n: a number; b: a truth value; c: a constant;
    s: a number that torch is given as a Python scalar when it is a constant. torch's scalar and
       tensor overloads of one function can differ in their gradient at a kink.
    """

    takes: str
    torch: Callable[..., Any]
    is_bool: bool = False


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        low, high = (torch.as_tensor(bound, dtype=x.dtype) for bound in (low, high))
    return x.clamp(low, high)


class _SigmoidGate(torch.autograd.Function):
    """`x * sigmoid(y)`, with the gradient of `F.glu`, in which a huge x does not overflow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        return x * y.sigmoid()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, y = ctx.saved_tensors
        gate = y.sigmoid()
        return grad * gate, (1 - gate) * gate * x * grad


_UNARY = (
    "neg abs sign reciprocal sqrt rsqrt exp expm1 log log1p sin cos asin atan erf tanh sigmoid relu"
)

FUNCTIONS: dict[str, Function] = {
    **{name: Function("n", getattr(torch, name)) for name in _UNARY.split()},
    **{
        name: Function("nn", getattr(torch, name))
        for name in ("add", "sub", "mul", "div", "maximum", "minimum")
    },
    **{
        name: Function("nn", getattr(torch, name), is_bool=True)
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    },
    "pow": Function("nc", torch.pow),
    "clamp": Function("nss", _clamp),
    "clamp_min": Function("ns", torch.clamp_min),
    "clamp_max": Function("ns", torch.clamp_max),
    "hardtanh": Function("ncc", F.hardtanh),
    "leaky_relu": Function("nc", F.leaky_relu),
    "silu": Function("n", F.silu),
    "elu": Function("nc", F.elu),
    "softplus": Function("ncc", F.softplus),
    "mish": Function("n", F.mish),
    "hardsigmoid": Function("n", F.hardsigmoid),
    "hardswish": Function("n", F.hardswish),
    "gelu": Function("n", F.gelu),
    "gelu_tanh": Function("n", lambda x: F.gelu(x, approximate="tanh")),
    "sigmoid_gate": Function("nn", _SigmoidGate.apply),
    "where": Function("bnn", torch.where),
    "logical_and": Function("bb", torch.logical_and, is_bool=True),
    "logical_or": Function("bb", torch.logical_or, is_bool=True),
    "logical_not": Function("b", torch.logical_not, is_bool=True),
    "detach": Function("n", torch.detach),
    "round_float16": Function("n", lambda x: x.half().to(x.dtype)),
    "round_bfloat16": Function("n", lambda x: x.bfloat16().to(x.dtype)),
}
