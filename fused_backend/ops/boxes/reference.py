"""Box formulas in plain torch ops: the CPU kernels, and the oracle for the CUDA ones."""

import torch
from torch import Tensor

from fused_backend.formula import UPSTREAM, evaluate, gradients
from fused_backend.ops._library import arithmetic_dtype
from fused_backend.ops.boxes.signature import signature


def row_shape(operands: list[Tensor], formula: str) -> torch.Size:
    return signature(formula).row_shape([t.shape for t in operands])


def empty_result(operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype) -> Tensor:
    shape = row_shape(operands, formula)
    return operands[0].new_empty(shape if reduction == "none" else (), dtype=dtype)


def empty_gradients(
    grad: Tensor, operands: list[Tensor], formula: str, reduction: str, trained: list[int]
) -> list[Tensor]:
    return [operands[n].new_empty(operands[n].shape) for n in trained]


def forward(operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype) -> Tensor:
    used, result = signature(formula), empty_result(operands, formula, reduction, dtype)
    wide = arithmetic_dtype(*(t.dtype for t in operands))
    (values,) = evaluate([used.root], used.inputs(operands), wide)
    if reduction != "none":
        values = values.sum() if reduction == "sum" else values.mean()
    return result.copy_(values)


def backward(
    grad: Tensor, operands: list[Tensor], formula: str, reduction: str, trained: list[int]
) -> list[Tensor]:
    used, shape = signature(formula), row_shape(operands, formula)
    wide = arithmetic_dtype(*(t.dtype for t in operands))
    upstream = (grad.to(wide) / (shape.numel() if reduction == "mean" else 1)).expand(shape)
    derived = gradients(used.root, tuple(trained))
    values = evaluate(derived.values(), used.inputs(operands) | {UPSTREAM: upstream}, wide)
    results = [t.new_zeros(t.shape) for t in operands]
    targets = used.inputs(results)
    for name, value in zip(derived, values, strict=True):
        targets[name].copy_(value.expand(shape).sum_to_size(targets[name].shape))
    return [results[n] for n in trained]
