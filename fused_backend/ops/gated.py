"""Gated activations: a formula of two tensors, such as `relu(x0) * x1`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fused_backend._torch import check_value
from fused_backend.build import Kernel
from fused_backend.formula import UPSTREAM, Expr, FormulaError, Input, evaluate, gradients, parse
from fused_backend.formula.emit import functor
from fused_backend.formula.expr import const, leaves
from fused_backend.ops._launch import entry
from fused_backend.ops._layout import layout
from fused_backend.ops._library import (
    arithmetic_dtype,
    check_floats,
    define_public,
    define_raw,
    needs_grad,
)

_INPUTS = (Input(0), Input(1))


def gate(first: Tensor, second: Tensor, formula: str, dtype: torch.dtype | None = None) -> Tensor:
    """`formula` of `x0 = first` and `x1 = second`, which have one shape, computed in float32."""
    return GATE(first, second, formula, dtype)


def split_gate(x: Tensor, formula: str, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`gate(*x.chunk(2, dim), formula)`, with a backward that writes `x`'s gradient in one pass."""
    return SPLIT_GATE(x, formula, dim, dtype)


@functools.lru_cache(maxsize=1024)
def _parse(formula: str) -> Expr:
    root = parse(formula)
    if not set(leaves(root)) <= set(_INPUTS):
        raise FormulaError(f"a gate's formula may use only x0 and x1: {formula!r}")
    return root


@functools.lru_cache(maxsize=1024)
def _kernel(formula: str, first: torch.dtype, second: torch.dtype, out: torch.dtype) -> Kernel:
    generated = functor(_parse(formula), {name: name.operand for name in _INPUTS}, (0, 1))
    return Kernel.of("gated/gate.cu", generated=generated, FIRST=first, SECOND=second, OUT=out)


# The raw ops take `tensors`: the two inputs and no `dim`, or the one whose halves they are.


def _halves(tensors: Sequence[Tensor], dim: int | None) -> Sequence[Tensor]:
    if dim is None:
        return tensors
    half = tensors[0].shape[dim] // 2
    return tensors[0].narrow(dim, 0, half), tensors[0].narrow(dim, half, half)


def _empty_result(tensors: list[Tensor], formula: str, dim: int | None, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(_halves(tensors, dim)[0], dtype=dtype)


def _empty_gradients(grad: Tensor, tensors: list[Tensor], formula: str, dim: int | None) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in tensors]


def _reference(tensors: list[Tensor], formula: str, dim: int | None, dtype: torch.dtype) -> Tensor:
    inputs = dict(zip(_INPUTS, _halves(tensors, dim), strict=True))
    wide = arithmetic_dtype(*(tensor.dtype for tensor in tensors))
    (result,) = evaluate([_parse(formula)], inputs, wide)
    return _empty_result(tensors, formula, dim, dtype).copy_(result)


def _reference_backward(
    grad: Tensor, tensors: list[Tensor], formula: str, dim: int | None
) -> list[Tensor]:
    inputs = dict(zip(_INPUTS, _halves(tensors, dim), strict=True)) | {UPSTREAM: grad}
    derived = gradients(_parse(formula), (0, 1))
    wide = arithmetic_dtype(*(tensor.dtype for tensor in tensors))
    values = evaluate((derived.get(name, const(0)) for name in _INPUTS), inputs, wide)
    results = _empty_gradients(grad, tensors, formula, dim)
    for target, value in zip(_halves(results, dim), values, strict=True):
        target.copy_(value)
    return results


def _launch(name: str, kernel: Kernel, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Walks the tensors in the order of the first output's memory."""
    tensors, lead = (*outputs, *inputs), outputs[0]
    if lead.numel() == 0:
        return
    if flat := _memory_order_layout(lead.shape, *(tensor.stride() for tensor in tensors)):
        entry(kernel, name, lead.get_device())(*(tensor.data_ptr() for tensor in tensors), *flat)
        return
    dense = [tensor.new_empty(tensor.shape) for tensor in outputs]
    _launch(name, kernel, dense, [tensor.contiguous() for tensor in inputs])
    for target, value in zip(outputs, dense, strict=True):
        target.copy_(value)


@functools.lru_cache(maxsize=1024)
def _memory_order_layout(shape: tuple[int, ...], *strides: tuple[int, ...]) -> tuple[int, ...] | None:
    order = sorted(range(len(shape)), key=lambda dim: -strides[0][dim])
    return layout(*(tuple(sizes[dim] for dim in order) for sizes in (shape, *strides)))


def _cuda(tensors: list[Tensor], formula: str, dim: int | None, dtype: torch.dtype) -> Tensor:
    first, second = _halves(tensors, dim)
    result = torch.empty_like(first, dtype=dtype)
    _launch("forward", _kernel(formula, first.dtype, second.dtype, dtype), [result], [first, second])
    return result


def _cuda_backward(grad: Tensor, tensors: list[Tensor], formula: str, dim: int | None) -> list[Tensor]:
    first, second = _halves(tensors, dim)
    results = _empty_gradients(grad, tensors, formula, dim)
    kernel = _kernel(formula, first.dtype, second.dtype, grad.dtype)
    _launch("backward", kernel, _halves(results, dim), [grad, first, second])
    return results


_forward = define_raw(
    "_gate(Tensor[] tensors, str formula, int? dim, ScalarType dtype) -> Tensor",
    cpu=_reference,
    cuda=_cuda,
    fake=_empty_result,
)
_backward = define_raw(
    "_gate_backward(Tensor grad, Tensor[] tensors, str formula, int? dim) -> Tensor[]",
    cpu=_reference_backward,
    cuda=_cuda_backward,
    fake=_empty_gradients,
)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: str, dim: int | None, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.formula, ctx.dim = formula, dim
        return _forward(tensors, formula, dim, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_backward(grad, ctx.saved_tensors, ctx.formula, ctx.dim)


def _apply(tensors: list[Tensor], formula: str, dim: int | None, dtype: torch.dtype | None) -> Tensor:
    _parse(formula)
    dtype = dtype or torch.promote_types(tensors[0].dtype, tensors[-1].dtype)
    if needs_grad(*tensors):
        return _Gate.apply(formula, dim, dtype, *tensors)
    return _forward(tensors, formula, dim, dtype)


def _gate(first: Tensor, second: Tensor, formula: str, dtype: torch.dtype | None = None) -> Tensor:
    check_floats("gate", dtype, first=first, second=second)

    def mismatch() -> str:
        return f"gate: second has shape {list(second.shape)}, but first has {list(first.shape)}"

    check_value(first.ndim == second.ndim, mismatch)
    for size, other in zip(first.shape, second.shape, strict=True):
        check_value(size == other, mismatch)
    return _apply([first, second], formula, None, dtype)


def _split_gate(x: Tensor, formula: str, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    check_floats("split_gate", dtype, x=x)
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"split_gate: dim {dim} is out of range for x of shape {list(x.shape)}")
    check_value(x.shape[dim] % 2 == 0, lambda: f"split_gate: x has an odd size in dimension {dim}")
    return _apply([x], formula, dim, dtype)


def _gate_kernels(
    first: Tensor, second: Tensor, formula: str, dtype: torch.dtype | None = None
) -> list[Kernel]:
    dtype = dtype or torch.promote_types(first.dtype, second.dtype)
    return [_kernel(formula, first.dtype, second.dtype, dtype)]


GATE = define_public(
    "gate(Tensor first, Tensor second, str formula, ScalarType? dtype=None) -> Tensor",
    _gate,
    kernels=_gate_kernels,
)
SPLIT_GATE = define_public(
    "split_gate(Tensor x, str formula, int dim=-1, ScalarType? dtype=None) -> Tensor",
    _split_gate,
    kernels=lambda x, formula, dim=-1, dtype=None: _gate_kernels(x, x, formula, dtype),
)
