"""A gate's operands, what its formula may use, and the C++ that it becomes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.formula import FormulaError, Input, functor, parse
from fused_backend.formula.expr import leaves

SIDES = (Input(0), Input(1))
CONSTANTS = 2  # the index of the operand that holds the constants, `x2`
MAX_CONSTANTS = 8


class Gate(NamedTuple):
    """A gate's arguments. `tensors` holds both sides, or with `dim`, one tensor to halve there."""

    tensors: Sequence[Tensor]
    constants: Tensor | None
    formula: str
    dim: int | None

    def sides(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The two sides within `tensors`, which are the gate's own tensors or their gradients."""
        if self.dim is None:
            return tensors
        half = tensors[0].shape[self.dim] // 2
        return tensors[0].narrow(self.dim, 0, half), tensors[0].narrow(self.dim, half, half)


@functools.lru_cache(maxsize=1024)
def constant_count(formula: str) -> int:
    others = set(leaves(parse(formula))) - set(SIDES)
    if not others <= {Input(CONSTANTS, lane) for lane in range(MAX_CONSTANTS)}:
        raise FormulaError(
            f"a gate's formula may use only x0, x1 and x2[0] to x2[{MAX_CONSTANTS - 1}]:"
            f" {formula!r}"
        )
    return max((name.lane + 1 for name in others), default=0)


def check_constants(op: str, formula: str, constants: Tensor | None, device: torch.device) -> None:
    count = constant_count(formula)
    if constants is None and not count:
        return
    if constants is None or constants.shape != (count,) or constants.dtype != torch.float32:
        raise ValueError(f"{op}: constants must be a float32 vector of {count} elements")
    if constants.device != device or (constants.requires_grad and torch.is_grad_enabled()):
        raise ValueError(f"{op}: constants must be on {device}, and must not require a gradient")


@functools.lru_cache(maxsize=1024)
def generated(formula: str) -> str:
    """The header that csrc/gated/formula.cuh includes."""
    root = parse(formula)
    slots = {name: name.operand + (name.lane or 0) for name in (*SIDES, *leaves(root))}
    return f"{functor(root, slots, (0, 1))}constexpr int kConstants = {constant_count(formula)};\n"
