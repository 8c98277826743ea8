"""Launches csrc/boxes/rows.cu."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import allocator
from fused_backend.build import Kernel
from fused_backend.ops._launch import entry
from fused_backend.ops._layout import Ints, broadcast_strides, layout
from fused_backend.ops.boxes.reference import empty_result, row_shape
from fused_backend.ops.boxes.signature import generated, signature

# Up to here one block sums sooner than a second launch would start.
_ONE_BLOCK_ROWS = 4096
_MAX_BLOCKS = 4096

Described = tuple[torch.dtype, torch.Size, Ints]


class _Plan(NamedTuple):
    """All that follows from the operands' metadata. Small calls are bound by the host."""

    kernel: Kernel
    shape: torch.Size
    lane_strides: Ints
    layout: Ints | None


def kernel(operands: list[Tensor], formula: str, dtype: torch.dtype, trained: Ints) -> Kernel:
    widths = signature(formula).widths([t.shape for t in operands])
    return _kernel(formula, tuple(t.dtype for t in operands), widths, dtype, trained)


def _kernel(
    formula: str, dtypes: tuple[torch.dtype, ...], widths: Ints, dtype: torch.dtype, trained: Ints
) -> Kernel:
    return Kernel.of(
        "boxes/rows.cu", generated=generated(formula, dtypes, widths, trained), OUT=dtype
    )


@functools.lru_cache(maxsize=1024)
def _plan(
    formula: str,
    dtype: torch.dtype,
    trained: Ints,
    upstream_strides: Ints | None,
    *operands: Described,
) -> _Plan:
    used = signature(formula)
    dtypes, shapes, strides = zip(*operands, strict=True)
    shape = used.row_shape(shapes)
    rows = zip(used.rows(shapes), used.rows(strides), strict=True)
    row_strides = [broadcast_strides(*row, len(shape)) for row in rows]
    if upstream_strides is not None:
        row_strides.append(upstream_strides or (0,) * len(shape))
    lane_strides = tuple(s[-1] if n else 1 for s, n in zip(strides, used.lanes, strict=True))
    made = _kernel(formula, dtypes, used.widths(shapes), dtype, trained)
    return _Plan(made, shape, lane_strides, layout(shape, *row_strides))


def _describe(operands: list[Tensor]) -> list[Described]:
    return [(t.dtype, t.shape, t.stride()) for t in operands]


def _expanded(operands: list[Tensor], formula: str, shape: torch.Size) -> list[Tensor]:
    lanes = signature(formula).lanes
    return [
        t.expand(shape + t.shape[-1:] if n else shape) for t, n in zip(operands, lanes, strict=True)
    ]


def prepare(
    operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype
) -> Callable[..., Tensor] | None:
    """The launch for such operands, or None if they are not fit for the kernel as they are."""
    return _prepare(formula, reduction, dtype, operands[0].get_device(), *_describe(operands))


@functools.lru_cache(maxsize=1024)
def _prepare(
    formula: str, reduction: str, dtype: torch.dtype, device: int, *operands: Described
) -> Callable[..., Tensor] | None:
    made, shape, lane_strides, flat = _plan(formula, dtype, (), None, *operands)
    if flat is None or not (rows := shape.numel()):
        return None
    launch = entry(made, "values" if reduction == "none" else "sum", device)
    allocate = allocator(shape if reduction == "none" else (), dtype, device)
    blocks = 1 if rows <= _ONE_BLOCK_ROWS or reduction == "none" else _MAX_BLOCKS
    allocate_partials = allocator((blocks,), torch.float32, device)
    arguments = (*lane_strides, *flat)
    if reduction != "none":
        arguments += (blocks, rows if reduction == "mean" else 1)

    def run(*tensors: Tensor) -> Tensor:
        result = allocate()
        partials = result if blocks == 1 else allocate_partials()
        launch(result.data_ptr(), partials.data_ptr(), *map(Tensor.data_ptr, tensors), *arguments)
        return result

    return run


def forward(operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype) -> Tensor:
    if run := prepare(operands, formula, reduction, dtype):
        return run(*operands)
    shape = row_shape(operands, formula)
    if shape.numel() == 0:
        return empty_result(operands, formula, reduction, dtype).fill_(
            torch.nan if reduction == "mean" else 0
        )
    return forward(
        [t.contiguous() for t in _expanded(operands, formula, shape)], formula, reduction, dtype
    )


def backward(
    grad: Tensor, operands: list[Tensor], formula: str, reduction: str, trained: list[int]
) -> list[Tensor]:
    plan = _plan(formula, grad.dtype, tuple(trained), grad.stride(), *_describe(operands))
    made, shape, lane_strides, flat = plan
    expanded = _expanded(operands, formula, shape)
    if flat is None:
        dense = [t.contiguous() for t in expanded]
        results = backward(grad.contiguous(), dense, formula, reduction, trained)
    else:
        results = [expanded[n].new_empty(expanded[n].shape) for n in trained]
        if rows := shape.numel():
            targets = dict(zip(trained, (t.data_ptr() for t in results), strict=True))
            entry(made, "backward", grad.get_device())(
                *(targets.get(n, 0) for n in range(len(operands))),
                *(t.data_ptr() for t in (grad, *operands)),
                *lane_strides,
                *flat,
                rows if reduction == "mean" else 1,
            )
    return [t.sum_to_size(operands[n].shape) for n, t in zip(trained, results, strict=True)]
