"""The functions that a formula may call. csrc/common/formula.cuh implements each for CUDA."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Function:
    """A function of the grammar, with its PyTorch implementation in `torch`.

    `takes` has a letter for each parameter:

        n  a number
        b  a boolean
        c  a constant
        i  an integer, which is held in 64 bits
        s  a number that is passed to torch as a Python scalar if it is a constant. torch's scalar
           and tensor overloads of one function can differ in their gradient at a kink.
    """

    takes: str
    torch: Callable[..., Any]
    is_bool: bool = False
    is_integer: bool = False


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        low, high = (torch.as_tensor(bound, dtype=x.dtype) for bound in (low, high))
    return x.clamp(low, high)


def _gelu(x: Tensor) -> Tensor:
    """`F.gelu`, computed in float64.

    On the CPU, torch may pass float32 to oneDNN. Unlike torch's own kernels, that overflows for
    inputs beyond 1.7e38, and gives NaN for infinity.
    """
    return F.gelu(x.double()).to(x.dtype)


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


class _LogSigmoid(torch.autograd.Function):
    """`F.logsigmoid`, computed as in torch's kernels, so forward and backward share one `exp`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clamp(max=0) - x.abs().neg().exp().log1p()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        small = x.abs().neg().exp()
        return grad * (torch.where(x < 0, 1, small) / (1 + small))


class _LogisticLoss(torch.autograd.Function):
    """`F.binary_cross_entropy_with_logits`, with no cancellation in a low logit's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, pos_weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, target, pos_weight)
        return (1 - target) * x - ((pos_weight - 1) * target + 1) * _LogSigmoid.apply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, target, pos_weight = ctx.saved_tensors
        positive, log_p = pos_weight * target, _LogSigmoid.apply(x)
        return (
            ((positive + 1 - target) * x.sigmoid() - positive) * grad,
            (_LogSigmoid.apply(-x) - pos_weight * log_p) * grad,
            -target * log_p * grad,
        )


def _checked_index(index: Tensor, size: Tensor) -> Tensor:
    wrong = ((index < 0) | (index >= size)) & (index != NO_INDEX)
    if wrong.any():
        raise IndexError(f"index {int(index.expand_as(wrong)[wrong][0])} is out of bounds")
    return index


NO_INDEX = -(2**62)  # stands for the label of a row that has none, such as an ignored row

_UNARY = (
    "neg abs sign reciprocal sqrt rsqrt exp expm1 log log1p sin cos asin acos atan erf tanh sigmoid"
    " relu"
)

FUNCTIONS: dict[str, Function] = {
    **{name: Function("n", getattr(torch, name)) for name in _UNARY.split()},
    **{
        name: Function("nn", getattr(torch, name))
        for name in ("add", "sub", "mul", "div", "maximum", "minimum", "xlogy", "logaddexp")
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
    "logsigmoid": Function("n", _LogSigmoid.apply),
    "logistic_loss": Function("nnn", _LogisticLoss.apply),
    "mish": Function("n", F.mish),
    "hardsigmoid": Function("n", F.hardsigmoid),
    "hardswish": Function("n", F.hardswish),
    "gelu": Function("n", _gelu),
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

# Only the formulas of losses may call these functions. They compute with labels, ids, and the
# indices of rows and columns.
INTEGER_FUNCTIONS: dict[str, Function] = {
    **{
        f"int_{x}": Function("ii", getattr(torch, x), is_integer=True)
        for x in ("add", "sub", "mul")
    },
    **{f"int_{x}": Function("ii", getattr(torch, x), is_bool=True) for x in ("eq", "lt")},
    "int_abs": Function("i", torch.abs, is_integer=True),
    "int_where": Function("bii", torch.where, is_integer=True),
    "checked_index": Function("ii", _checked_index, is_integer=True),
}
POINTWISE = FUNCTIONS | INTEGER_FUNCTIONS
