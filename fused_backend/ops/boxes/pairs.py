"""Launches the kernels over all pairs (csrc/boxes/pairs.cuh): the last two dimensions' product."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import size_hint
from fused_backend.build import Kernel
from fused_backend.ops._grid import ceil_div
from fused_backend.ops._launch import entry, pointer
from fused_backend.ops._layout import Ints, broadcast_strides, cached_unless_symbolic, layout
from fused_backend.ops.boxes import reference
from fused_backend.ops.boxes.signature import generated, signature

_WARP_COLUMNS = 128
# Narrower matrices are written by the kernel for rows, whose threads are all busy.
FEWEST_COLUMNS = 48
# A warp takes a chunk of rows. Enough warps to fill an H100 eight times even out the last wave.
_TASKS = 2**15
_CHUNK_ROWS = (16, 256)


class Axes(NamedTuple):
    """A bit for each operand that varies along the rows, and for each along the columns."""

    rows: int
    columns: int

    @staticmethod
    def of(operands: Sequence[Tensor], formula: str) -> "Axes | None":
        """None unless one operand has rows alone, and another columns alone."""
        return _axes(formula, *[t.shape for t in operands])


@cached_unless_symbolic
def _axes(formula: str, *shapes: Sequence[int]) -> Axes | None:
    sides = [(1, 1, *shape)[-2:] for shape in signature(formula).rows(shapes)]
    rows, columns = (
        sum((size_hint(side[axis]) != 1) << n for n, side in enumerate(sides)) for axis in (0, 1)
    )
    return Axes(rows, columns) if rows & ~columns and columns & ~rows else None


def kernel(
    source: str,
    operands: Sequence[Tensor],
    formula: str,
    dtype: torch.dtype,
    trained: Ints = (),
    **macros: int,
) -> Kernel:
    widths = signature(formula).widths([t.shape for t in operands])
    header = generated(formula, tuple(t.dtype for t in operands), widths, trained)
    return _kernel(source, header, dtype, Axes.of(operands, formula), **macros)


@functools.lru_cache(maxsize=1024)
def _kernel(source: str, header: str, dtype: torch.dtype, axes: Axes, **macros: int) -> Kernel:
    varying = {"ALONG_ROWS": axes.rows, "ALONG_COLUMNS": axes.columns}
    return Kernel.of(
        f"boxes/{source}.cu", generated=header, hopper=False, OUT=dtype, **varying, **macros
    )


class _Problem(NamedTuple):
    shape: torch.Size
    chunks: int
    tiles: int
    numbers: Ints  # all of `Pairs` but the operands' addresses


def _problem(
    operands: Sequence[Tensor], formula: str, upstream: Ints = (), swapped: bool = False
) -> _Problem | None:
    return _plan(
        formula,
        tuple(t.shape for t in operands),
        tuple(t.stride() for t in operands),
        upstream,
        swapped,
    )


@functools.lru_cache(maxsize=1024)
def _plan(
    formula: str, shapes: tuple[Ints, ...], strides: tuple[Ints, ...], upstream: Ints, swapped: bool
) -> _Problem | None:
    used = signature(formula)
    shape = used.row_shape(shapes)
    steps = [
        broadcast_strides(*row, len(shape))
        for row in zip(used.rows(shapes), used.rows(strides), strict=True)
    ]
    steps.append(upstream or (0,) * len(shape))
    batch = layout(shape[:-2], *(step[:-2] for step in steps))
    if batch is None or not shape.numel() or max(shape[-2:]) >= 2**31:
        return None
    axes = (-1, -2) if swapped else (-2, -1)
    rows, columns = (shape[axis] for axis in axes)
    tiles = ceil_div(columns, _WARP_COLUMNS)
    chunk_rows = min(
        max(shape[:-2].numel() * rows * tiles // _TASKS, _CHUNK_ROWS[0]), _CHUNK_ROWS[1]
    )
    chunks = ceil_div(rows, chunk_rows)
    chunk_rows = ceil_div(rows, chunks)
    lane_strides = (s[-1] if n else 1 for s, n in zip(strides, used.lanes, strict=True))
    along = (step[axis] for axis in axes for step in steps)
    return _Problem(
        shape,
        ceil_div(rows, chunk_rows),
        tiles,
        (*lane_strides, rows, columns, chunk_rows, *along, *batch),
    )


def _launch(
    made: Kernel, name: str, leading: Sequence[int], operands: Sequence[Tensor], problem: _Problem
) -> None:
    entry(made, name, operands[0].get_device())(
        *leading, *map(Tensor.data_ptr, operands), *problem.numbers
    )


def forward(
    operands: list[Tensor], formula: str, reduction: str, dtype: torch.dtype
) -> Tensor | None:
    """None if the kernel for rows has to do it."""
    problem = Axes.of(operands, formula) and _problem(operands, formula)
    if not problem or problem.shape[-1] < FEWEST_COLUMNS:
        return None
    made = kernel("pairs", operands, formula, dtype)
    if reduction == "none":
        result = operands[0].new_empty(problem.shape, dtype=dtype)
        _launch(made, "values", [result.data_ptr()], operands, problem)
        return result
    sums = operands[0].new_empty(
        (*problem.shape[:-2], problem.chunks, problem.tiles), dtype=torch.float32
    )
    _launch(made, "sums", [sums.data_ptr()], operands, problem)
    return (sums.sum() / (problem.shape.numel() if reduction == "mean" else 1)).to(dtype)


def backward(
    grad: Tensor, operands: list[Tensor], formula: str, reduction: str, trained: list[int]
) -> list[Tensor] | None:
    axes = Axes.of(operands, formula)
    if not axes or not (problem := _problem(operands, formula, grad.stride())):
        return None
    (*batch, rows, columns), lanes = problem.shape, signature(formula).lanes
    partials = {}
    for n in trained:
        if not axes.columns >> n & 1:
            shape = (problem.tiles, *batch, rows, 1)
        else:
            shape = (
                (1, *batch, rows, columns)
                if axes.rows >> n & 1
                else (problem.chunks, *batch, 1, columns)
            )
        partials[n] = grad.new_empty(
            shape + operands[n].shape[-1:] * bool(lanes[n]), dtype=torch.float32
        )
    targets = [pointer(partials.get(n)) for n in range(len(operands))]
    divisor = problem.shape.numel() if reduction == "mean" else 1
    made = kernel("pair_gradients", operands, formula, grad.dtype, tuple(trained))
    _launch(made, "backward", [*targets, grad.data_ptr(), divisor], operands, problem)
    return [partials[n].sum_to_size(operands[n].shape).to(operands[n].dtype) for n in trained]


def best_kernel(
    operands: Sequence[Tensor], formula: str, rows: str, columns: str, dtype: torch.dtype
) -> Kernel:
    wanted = reference.WANTED.index
    return kernel("best", operands, formula, dtype, ROWS=wanted(rows), COLUMNS=wanted(columns))


def best(
    operands: list[Tensor], formula: str, rows: str, columns: str, dtype: torch.dtype
) -> tuple[Tensor, ...] | None:
    if not Axes.of(operands, formula) or not (problem := _problem(operands, formula)):
        return None
    # The threads run along the longer axis.
    if swapped := problem.shape[-2] > problem.shape[-1]:
        problem = _problem(operands, formula, swapped=True) or problem
    sides = []
    for wanted, size in zip((rows, columns), problem.shape[-2:], strict=True):
        shape = (0,) if wanted == "none" else (*problem.shape[:-2], size)
        sides.append([operands[0].new_empty(shape, dtype=kind) for kind in (dtype, torch.int64)])
    addresses = [t.data_ptr() for side in sides[:: -1 if swapped else 1] for t in side]
    _launch(
        best_kernel(operands, formula, rows, columns, dtype),
        "best",
        [*addresses, swapped],
        operands,
        problem,
    )
    return reference.as_wanted(sides, rows, columns)
