"""Gates in plain torch ops: the CPU kernels, and the oracle for the CUDA ones."""

import torch
from torch import Tensor

from fused_backend.formula import UPSTREAM, Input, evaluate, gradients, parse
from fused_backend.formula.expr import const
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops.gated.signature import CONSTANTS, SIDES, Gate


def empty_result(gate: Gate, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(gate.sides(gate.tensors)[0], dtype=dtype)


def empty_gradients(gate: Gate, grad: Tensor) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in gate.tensors]


def forward(gate: Gate, dtype: torch.dtype) -> Tensor:
    wide = arithmetic_dtype(*(tensor.dtype for tensor in gate.tensors))
    (result,) = evaluate([parse(gate.formula)], _inputs(gate), wide)
    return empty_result(gate, dtype).copy_(result)


def backward(gate: Gate, grad: Tensor) -> list[Tensor]:
    derived = gradients(parse(gate.formula), (0, 1))
    wide = arithmetic_dtype(*(tensor.dtype for tensor in gate.tensors))
    given = _inputs(gate) | {UPSTREAM: grad}
    values = evaluate((derived.get(name, const(0)) for name in SIDES), given, wide)
    results = empty_gradients(gate, grad)
    for target, value in zip(gate.sides(results), values, strict=True):
        target.copy_(value)
    return results


def _inputs(gate: Gate) -> dict[Input, Tensor]:
    numbers = () if gate.constants is None else gate.constants.unbind()
    sides = dict(zip(SIDES, gate.sides(gate.tensors), strict=True))
    return sides | {Input(CONSTANTS, i): x for i, x in enumerate(numbers)}
