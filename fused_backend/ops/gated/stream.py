"""Launches csrc/gated/gate.cu."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import entry, pointer
from fused_backend.ops._layout import Ints, layout
from fused_backend.ops.gated.reference import empty_gradients, sides
from fused_backend.ops.gated.signature import generated


@functools.lru_cache(maxsize=1024)
def kernel(formula: str, first: torch.dtype, second: torch.dtype, out: torch.dtype) -> Kernel:
    return Kernel.of(
        "gated/gate.cu", generated=generated(formula), FIRST=first, SECOND=second, OUT=out
    )


def forward(
    tensors: list[Tensor],
    constants: Tensor | None,
    formula: str,
    dim: int | None,
    dtype: torch.dtype,
) -> Tensor:
    first, second = sides(tensors, dim)
    result = torch.empty_like(first, dtype=dtype)
    launch(
        "forward",
        kernel(formula, first.dtype, second.dtype, dtype),
        [result],
        [first, second],
        constants,
    )
    return result


def backward(
    grad: Tensor, tensors: list[Tensor], constants: Tensor | None, formula: str, dim: int | None
) -> list[Tensor]:
    first, second = sides(tensors, dim)
    results = empty_gradients(grad, tensors)
    made = kernel(formula, first.dtype, second.dtype, grad.dtype)
    launch("backward", made, sides(results, dim), [grad, first, second], constants)
    return results


def launch(
    name: str,
    made: Kernel,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    constants: Tensor | None,
) -> None:
    """Walks the tensors in the order of the first output's memory."""
    tensors, lead = (*outputs, *inputs), outputs[0]
    if lead.numel() == 0:
        return
    if flat := _memory_order_layout(lead.shape, *(tensor.stride() for tensor in tensors)):
        constants = None if constants is None else constants.contiguous()
        entry(made, name, lead.get_device())(
            *(t.data_ptr() for t in tensors), pointer(constants), *flat
        )
        return
    dense = [tensor.new_empty(tensor.shape) for tensor in outputs]
    launch(name, made, dense, [tensor.contiguous() for tensor in inputs], constants)
    for target, value in zip(outputs, dense, strict=True):
        target.copy_(value)


@functools.lru_cache(maxsize=1024)
def _memory_order_layout(shape: Ints, *strides: Ints) -> Ints | None:
    order = sorted(range(len(shape)), key=lambda dim: -strides[0][dim])
    return layout(*(tuple(sizes[dim] for dim in order) for sizes in (shape, *strides)))
