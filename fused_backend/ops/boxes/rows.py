"""Launches csrc/boxes/rows.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import entry
from fused_backend.ops._layout import Ints, broadcast_strides, layout
from fused_backend.ops.boxes.signature import generated, signature

# Up to here one block sums sooner than a second launch would start.
_ONE_BLOCK_ROWS = 4096
_MAX_BLOCKS = 4096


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
    return Kernel.of("boxes/rows.cu", generated=generated(formula, dtypes, widths, trained), OUT=dtype)


@functools.lru_cache(maxsize=1024)
def _plan(
    formula: str,
    dtype: torch.dtype,
    trained: Ints,
    upstream_strides: Ints | None,
    *operands: tuple[torch.dtype, torch.Size, Ints],
) -> _Plan:
    used = signature(formula)
    dtypes, shapes, strides = zip(*operands, strict=True)
    shape = torch.broadcast_shapes(*used.rows(shapes))
    rows = zip(used.rows(shapes), used.rows(strides), strict=True)
    row_strides = [broadcast_strides(*row, len(shape)) for row in rows]
    if upstream_strides is not None:
        row_strides.append(upstream_strides or (0,) * len(shape))
    lane_strides = tuple(s[-1] if n else 1 for s, n in zip(strides, used.lanes, strict=True))
    made = _kernel(formula, dtypes, used.widths(shapes), dtype, trained)
    return _Plan(made, shape, lane_strides, layout(shape, *row_strides))


def _describe(operands: list[Tensor]) -> list[tuple[torch.dtype, torch.Size, Ints]]:
    return [(t.dtype, t.shape, t.stride()) for t in operands]


def _expanded(operands: list[Tensor], formula: str, shape: torch.Size) -> list[Tensor]:
    lanes = signature(formula).lanes
    return [t.expand(shape + t.shape[-1:] if n else shape) for t, n in zip(operands, lanes, strict=True)]


def forward(operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype) -> Tensor:
    made, shape, lane_strides, flat = _plan(formula, dtype, (), None, *_describe(operands))
    rows, first = shape.numel(), operands[0]
    result = first.new_empty(shape if reduction == "none" else (), dtype=dtype)
    if rows == 0:
        return result.fill_(torch.nan if reduction == "mean" else 0)
    if flat is None:
        dense = [t.contiguous() for t in _expanded(operands, formula, shape)]
        return forward(dense, formula, reduction, dtype)
    sources = (*[t.data_ptr() for t in operands], *lane_strides, *flat)
    if reduction == "none":
        entry(made, "values", first.get_device())(result.data_ptr(), *sources)
        return result
    launch, divisor = entry(made, "sum", first.get_device()), rows if reduction == "mean" else 1
    if rows <= _ONE_BLOCK_ROWS:
        launch(result.data_ptr(), 0, *sources, 1, divisor)
    else:
        partials = first.new_empty(_MAX_BLOCKS, dtype=torch.float32)
        launch(result.data_ptr(), partials.data_ptr(), *sources, _MAX_BLOCKS, divisor)
    return result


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
