"""What a gate's formula may use, and the C++ that it becomes."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.formula import Expr, FormulaError, Input, functor, parse
from fused_backend.formula.expr import leaves

SIDES = (Input(0), Input(1))
CONSTANTS = 2  # the operand that holds them
MAX_CONSTANTS = 8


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


def inputs(sides: Sequence[Tensor], constants: Tensor | None) -> dict[Input, Tensor]:
    numbers = () if constants is None else constants.unbind()
    return dict(zip(SIDES, sides, strict=True)) | {
        Input(CONSTANTS, i): x for i, x in enumerate(numbers)
    }


@functools.lru_cache(maxsize=1024)
def generated(formula: str) -> str:
    """The header that csrc/gated/formula.cuh includes."""
    root: Expr = parse(formula)
    slots = {name: name.operand + (name.lane or 0) for name in (*SIDES, *leaves(root))}
    return f"{functor(root, slots, (0, 1))}constexpr int kConstants = {constant_count(formula)};\n"
