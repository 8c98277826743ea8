"""The logits of a linear head, represented by the operands that they are computed from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Gradients = Sequence[Tensor | None]


class Formula(NamedTuple):
    """What a head applies after its GEMM: a constant factor, a soft cap and a cast."""

    factor: float
    softcap: float | None
    dtype: torch.dtype  # of the logits


class Operands(NamedTuple):
    hidden: Tensor  # [..., D]
    weight: Tensor  # [N, D]
    scale: Tensor | None  # 0-d
    bias: Tensor | None  # [N]

    def as_leaves(self, trained: Sequence[bool]) -> "Operands":
        """Returns detached aliases for a separate backward pass. `trained` ones require grad."""
        pairs = zip(self, trained, strict=True)
        return Operands(*(x if x is None else x.detach().requires_grad_(t) for x, t in pairs))  # type: ignore[arg-type]

    def gradients(self, result: Tensor, upstream: Tensor, **options: Any) -> Gradients:
        trained = [x for x in self if x is not None and x.requires_grad]
        found = iter(torch.autograd.grad(result, trained, upstream, **options))
        return [next(found) if x is not None and x.requires_grad else None for x in self]


def logits_of(operands: Operands, formula: Formula) -> Tensor:
    """`cap(factor * scale * hidden @ weight.T + bias)`, in new and contiguous memory."""
    hidden, weight, scale, bias = operands
    if formula.factor == 1 and scale is None and (bias is None or bias.dtype == weight.dtype):
        logits = F.linear(hidden, weight, bias)
    else:
        factor = formula.factor if scale is None else formula.factor * scale
        logits = F.linear(hidden, weight).float() * factor
        logits = logits if bias is None else logits + bias
    if formula.softcap is not None:
        logits = formula.softcap * (logits.float() / formula.softcap).tanh()
    return logits.to(formula.dtype).contiguous()


class Head(NamedTuple):
    """The `Cell.origin` of deferred logits. Nothing else can write to its operands."""

    operands: Operands
    formula: Formula
    trained: tuple[bool, ...]
    identity: object  # a token that identifies the head without keeping its tensors alive
