"""Gates in plain torch ops: the CPU kernels, and the oracle for the CUDA ones.

The raw ops take `tensors`: the two sides and no `dim`, or the one tensor whose halves they are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend.formula import UPSTREAM, evaluate, gradients, parse
from fused_backend.formula.expr import const
from fused_backend.ops._library import arithmetic_dtype
from fused_backend.ops.gated.signature import SIDES, inputs


def sides(tensors: Sequence[Tensor], dim: int | None) -> Sequence[Tensor]:
    if dim is None:
        return tensors
    half = tensors[0].shape[dim] // 2
    return tensors[0].narrow(dim, 0, half), tensors[0].narrow(dim, half, half)


def empty_result(
    tensors: list[Tensor],
    constants: Tensor | None,
    formula: str,
    dim: int | None,
    dtype: torch.dtype,
) -> Tensor:
    return torch.empty_like(sides(tensors, dim)[0], dtype=dtype)


def empty_gradients(grad: Tensor, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in tensors]


def forward(
    tensors: list[Tensor],
    constants: Tensor | None,
    formula: str,
    dim: int | None,
    dtype: torch.dtype,
) -> Tensor:
    wide = arithmetic_dtype(*(tensor.dtype for tensor in tensors))
    (result,) = evaluate([parse(formula)], inputs(sides(tensors, dim), constants), wide)
    return empty_result(tensors, constants, formula, dim, dtype).copy_(result)


def backward(
    grad: Tensor, tensors: list[Tensor], constants: Tensor | None, formula: str, dim: int | None
) -> list[Tensor]:
    derived = gradients(parse(formula), (0, 1))
    wide = arithmetic_dtype(*(tensor.dtype for tensor in tensors))
    given = inputs(sides(tensors, dim), constants) | {UPSTREAM: grad}
    values = evaluate((derived.get(name, const(0)) for name in SIDES), given, wide)
    results = empty_gradients(grad, tensors)
    for target, value in zip(sides(results, dim), values, strict=True):
        target.copy_(value)
    return results
