"""Launches the all-pairs kernels (csrc/boxes/pairs.cuh), which tile the last two dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops._grid import ceil_div, even_slices
from fused_backend.ops._layout import layout
from fused_backend.ops._ranking import INDEX_LIMIT, Best
from fused_backend.ops.boxes.operands import Operands
from fused_backend.ops.boxes.reference import WANTED, Wanted
from fused_backend.ops.plan import Plan, Struct

GROUP_DEPTH = constant("boxes/top.cu", "kGroupDepth")
# The number of columns in a warp's tile. Narrow tiles follow the diagonal of a `triu` or `tril`
# more closely, and so skip more of its zeros.
WIDE, NARROW = 128, 32
# A matrix with fewer columns is written by the row kernel, which leaves no thread idle.
FEWEST_COLUMNS = 48
# A task is one warp's chunk of rows in one tile of columns. We aim for _TASKS, which fill an H100
# eight times, so that a partial last wave matters little. If warps must merge the maxima of their
# columns, we aim for only _MERGING_TASKS. If whole columns give _FEWEST_TASKS or more, they may
# stay whole, and then need no merging.
_TASKS, _MERGING_TASKS, _FEWEST_TASKS = 2**15, 2**13, 2**10
_FEWEST_CHUNK_ROWS, _MOST_CHUNK_ROWS = 16, 256
_BLOCK_WARPS = constant("boxes/pairs.cuh", "kWarps")
TOPK_WORKSPACE_BYTES = 2**28  # A top-k that would need more is taken in parts.


def _chunk_rows(rows: int, tiles: int, merges_columns: bool, has_tables: bool) -> int:
    """The number of rows in a warp's chunk. `tiles` counts the column tiles of the whole batch.

    With lookup tables, the chunks are rounded to whole blocks, so that a block's warps work on one
    tile and share its tables in L1.
    """
    if merges_columns and tiles >= _FEWEST_TASKS and rows <= _MOST_CHUNK_ROWS:
        return rows
    most_rows = rows * tiles // (_MERGING_TASKS if merges_columns else _TASKS)
    chunks = ceil_div(rows, min(max(most_rows, _FEWEST_CHUNK_ROWS), _MOST_CHUNK_ROWS))
    if has_tables and chunks > _BLOCK_WARPS:
        chunks -= chunks % _BLOCK_WARPS
    return ceil_div(rows, chunks)


class Tiling(NamedTuple):
    """How the pairs are divided among warps."""

    operands: Operands
    along_rows: int  # a bit for each operand that varies along the rows
    along_columns: int
    swapped: bool  # the kernel's rows are the result's columns
    width: int  # the columns in a tile
    chunks: int  # the number of chunks of rows
    tiles: int  # the number of tiles of columns
    pairs: Struct

    @staticmethod
    def of(
        operands: Operands,
        grad: Tensor | None = None,
        swapped: bool = False,
        width: int = WIDE,
        merges_columns: bool = False,
    ) -> "Tiling | None":
        """The tiling, or None if the operands do not form all pairs or the sizes do not fit.

        One operand must vary along the rows alone, and another along the columns alone.
        """
        shape, sides = operands.shape, [(1, 1, *x)[-2:] for x in operands.row_shapes]
        along_rows, along_columns = (
            sum((side[axis] != 1) << n for n, side in enumerate(sides)) for axis in (0, 1)
        )
        tables = sum(1 << n for n in operands.used.tables)  # Each pair reads its own lane.
        along_rows, along_columns = along_rows | tables, along_columns | tables
        if not (along_rows & ~along_columns and along_columns & ~along_rows):
            return None
        strides = [*operands.strides(), operands.strides_of_upstream(grad)]
        batch = layout(shape[:-2], *(steps[:-2] for steps in strides))
        if batch is None or not shape.numel() or max(shape[-2:]) >= INDEX_LIMIT:
            return None
        down, across = (-1, -2) if swapped else (-2, -1)
        rows, tiles = shape[down], ceil_div(shape[across], width)
        chunk_rows = _chunk_rows(rows, shape[:-2].numel() * tiles, merges_columns, bool(tables))
        pairs = dict(
            sources=operands.sources(),
            rows=rows,
            columns=shape[across],
            chunk_rows=chunk_rows,
            row_stride=[steps[down] for steps in strides],
            column_stride=[steps[across] for steps in strides],
            batch=batch,
        )
        chunks = ceil_div(rows, chunk_rows)
        return Tiling(operands, along_rows, along_columns, swapped, width, chunks, tiles, pairs)

    def kernel(self, source: str, out: torch.dtype, **others: Any) -> Kernel:
        varying: dict[str, Any] = dict(ALONG_ROWS=self.along_rows, ALONG_COLUMNS=self.along_columns)
        sides = () if "trained" in others else (self.along_rows, self.along_columns)
        return self.operands.kernel(source, out, sides=sides, WIDTH=self.width, **varying, **others)


def forward(plan: Plan, out: Tensor, tiling: Tiling, reduction: str) -> None:
    kernel, shape = tiling.kernel("pairs", out.dtype), tiling.operands.shape
    if reduction == "none":
        plan.launch(kernel, "values", out=out, p=tiling.pairs)
        return
    sums = out.new_empty((*shape[:-2], tiling.chunks, tiling.tiles), dtype=torch.float32)
    plan.launch(kernel, "sums", out=sums, p=tiling.pairs)
    plan.call(_divide_total, out, sums, shape.numel() if reduction == "mean" else 1)


def _divide_total(out: Tensor, sums: Tensor, divisor: int) -> None:
    torch.div(sums.sum(), divisor, out=out)


def backward(
    plan: Plan, out: dict[int, Tensor], tiling: Tiling, grad: Tensor, divisor: int
) -> None:
    """`out` maps an operand's index to the tensor that receives its gradient."""
    operands, partials = tiling.operands, {}
    *batch, rows, columns = operands.shape
    for n in out:
        if not tiling.along_columns >> n & 1:
            shape = (tiling.tiles, *batch, rows, 1)
        elif not tiling.along_rows >> n & 1:
            shape = (tiling.chunks, *batch, 1, columns)
        else:
            shape = (1, *batch, rows, columns)
        partials[n] = grad.new_empty(operands.with_lanes(n, shape), dtype=torch.float32)
    plan.launch(
        tiling.kernel("pair_gradients", grad.dtype, trained=out),
        "backward",
        gradients=operands.gradients(partials),
        upstream=grad,
        divisor=divisor,
        p=tiling.pairs,
    )
    for number, result in out.items():
        plan.add_up(partials[number], into=result)


def best(plan: Plan, out: list[Tensor], tiling: Tiling, wanted: Wanted) -> None:
    sides, results, levels = [], iter(out), [*map(WANTED.index, wanted[:2])]
    for side, level in enumerate(levels):
        values, positions = (next(results) if x < level else None for x in range(2))
        # Only the tie marks need these maxima.
        if wanted.ties == -1 - side and not level:
            shape = (*tiling.operands.shape[:-2], tiling.operands.shape[side - 2])
            values, levels[side] = out[0].new_empty(shape, dtype=wanted.dtype), 1
        if (
            values is not None
            and levels[side] == 1
            and (side == tiling.swapped or tiling.chunks > 1)
        ):
            positions = values.new_empty(values.shape, dtype=torch.int64)  # scratch for merging
        sides.append(dict(values=values, positions=positions))
    low, high = sorted(-x if tiling.swapped else x for x in wanted.band or (0, 0))
    macros = dict(ROWS=levels[0], COLUMNS=levels[1], BAND=bool(wanted.band), TIES=bool(wanted.ties))
    plan.launch(
        tiling.kernel("best", wanted.dtype, **macros),
        "best",
        of_rows=sides[tiling.swapped],
        of_columns=sides[not tiling.swapped],
        marks=next(results, None),
        swapped=tiling.swapped,
        band=dict(low=low, high=high),
        p=tiling.pairs,
    )


def topk_bytes(rows: int, columns: int, k: int) -> int:
    """The workspace for the top k of all the rows at once.

    It holds each group's best value, the 64-bit ranks of the selected groups, and their values.
    """
    groups = ceil_div(columns, 2**GROUP_DEPTH)
    selected = min(k, groups)
    return rows * (4 * groups + 8 * (selected + 1) + 4 * (selected << GROUP_DEPTH))


def topk(
    plan: Plan, out: Sequence[Tensor], tiling: Tiling, largest: bool, dtype: torch.dtype
) -> None:
    """`out` holds the values and the indices. It is halved until its workspace is small enough."""
    shape, k = tiling.operands.shape, out[0].shape[-1]
    # The outermost dimension keeps the halves contiguous. A single row would need another kernel.
    dims = [dim for dim in range(-len(shape), -1) if shape[dim] >= (4 if dim == -2 else 2)]
    if not dims or topk_bytes(shape[:-1].numel(), shape[-1], k) <= TOPK_WORKSPACE_BYTES:
        _topk_at_once(plan, [x.view(-1, k) for x in out], tiling, largest, dtype)
        return
    for half in even_slices(shape[dims[0]], ceil_div(shape[dims[0]], 2)):
        where = dims[0], half.start, half.stop - half.start
        own = Tiling.of(tiling.operands.narrow(*where))
        assert own, "a slice of all pairs is all pairs"
        topk(plan, [x.narrow(*where) for x in out], own, largest, dtype)


def _topk_at_once(
    plan: Plan, out: Sequence[Tensor], tiling: Tiling, largest: bool, dtype: torch.dtype
) -> None:
    """The batch is flattened into the rows of `out`."""
    kernel, n = tiling.kernel("top", dtype, LARGEST=largest), tiling.operands.shape[-1]
    values, _ = out
    bests = values.new_empty((len(values), ceil_div(n, 2**GROUP_DEPTH)))
    plan.launch(kernel, "scan", bests=bests, p=tiling.pairs)
    chosen = Best(plan, values.shape[1], largest)
    groups, numbers = chosen.best_groups(bests, GROUP_DEPTH)
    measured = dict(numbers=numbers, count=numbers.shape[1], groups=groups.struct)
    plan.launch(kernel, "measure", **measured, p=tiling.pairs)
    chosen.add(numbers, n, groups=groups, into=out)
