"""Forward on a GPU: reduces each row's softmax in parts of the columns, then merges the parts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._grid import ceil_div
from fused_backend.ops.contrastive import kernels, partition, reference
from fused_backend.ops.contrastive.arguments import LogitsPass, smoothing
from fused_backend.ops.contrastive.logits import Forward, Logits, Wanted, empty_forward
from fused_backend.ops.contrastive.products import LiveRows
from fused_backend.ops.plan import Struct, matrix


class FirstBlock(NamedTuple):
    """The stored exponentials of the first block of rows: see first_block.cu.

    `tiles` holds the maximum and the sum of each of those rows within each tile.
    """

    block: Tensor
    tiles: Tensor


class Rows:
    """The buffers for the rows' partial and final results, and the launches that merge them.

    The columns are reduced in `parts` ranges, for up to `step` rows at a time.
    """

    def __init__(self, problem: LogitsPass, wanted: Wanted, parts: int, step: int) -> None:
        z, variant = problem.z, problem.variant
        self._problem, self._wanted = problem, wanted
        self.out = empty_forward(z, wanted)
        self._unreduced = z.new(z.m) if wanted.reduced else self.out.rows
        self.merged = 0
        self.sums = z.new(parts, step, 2)
        self.parts: Struct = dict(  # the `RowParts` struct
            parts=parts,
            sums=self.sums,
            best=z.new(parts, step, dtype=torch.int64) if variant.argmax else None,
            totals=z.new(parts, step, dtype=torch.float64) if variant.totals else None,
            picked=None if z.labels is None else z.new(step),
        )

    def block(
        self, live: LiveRows, rows: int, exponentials: Tensor | None = None, **others: Any
    ) -> Struct:
        """The `Block` struct of statistics.cuh."""
        own = dict(live=live, rows=rows, parts=self.parts)
        return (
            own
            | dict(columns=None, exponentials=matrix(exponentials), shift=None, only_if=None)
            | others
        )

    def merge(self, first: int, count: int) -> None:
        problem, wanted, out = self._problem, self._wanted, self.out
        results = dict(
            rows=self._unreduced,
            picked=out.picked,
            argmax=out.argmax,
            state=out.row_state,
            smoothing=smoothing(wanted),
            maxima=wanted.maxima,
        )
        block = dict(first=first, count=count, parts=self.parts)
        problem.launch("merge", "merge_rows", problem=problem.struct, **block, out=results)
        self.merged += count
        if wanted.reduced and self.merged == problem.z.m:
            problem.launch(
                "merge",
                "reduce_losses",
                problem=problem.struct,
                losses=dict(
                    rows=self._unreduced, row_states=out.row_state, column_states=out.column_state
                ),
                mean=wanted.reduction == "mean",
                out=out.rows,
                mean_factor=out.mean_factor,
            )


def forward(problem: LogitsPass, wanted: Wanted) -> Forward:
    if problem.variant.streams_forward:
        return _streamed(problem, wanted)
    z, others = problem.z, wanted._replace(expected=False)
    out = _per_query(problem, others) if z.per_query else _tiled(problem, others).out
    if wanted.expected:  # the graph was compiled for another width or another GPU
        out = out._replace(expected=z.new(z.m, z.d))
        problem.plan.compute([out.expected], lambda *x: [reference.expected(Logits(*x))], *z)
    return out


def forward_storing_first_block(problem: LogitsPass, wanted: Wanted) -> tuple[Forward, FirstBlock]:
    z = problem.z
    block = problem.new_block(partition.gradient_rows(problem.variant, z.m, z.n, z.d))
    rows = _tiled(problem, wanted, block)
    return rows.out, FirstBlock(block, rows.sums)


def _streamed(problem: LogitsPass, wanted: Wanted) -> Forward:
    z, variant = problem.z, problem.variant
    parts = partition.stream_parts(variant, z.m, z.n, problem.plan.multiprocessors)
    rows = Rows(problem, wanted, parts, z.m)
    products = z.new(parts, z.m, problem.width) if wanted.expected else None
    kernel = kernels.streaming("stream_forward", variant, EXPECTS=wanted.expected)
    problem.launch(kernel, "stream_forward", **problem.operands, rows=rows.parts, products=products)
    rows.merge(0, z.m)
    if wanted.expected:
        problem.launch(
            "merge",
            "merge_expected",
            problem=problem.struct,
            parts=rows.parts,
            state=rows.out.row_state,
            products=products,
            width=problem.width,
            b_dequant=problem.b.dequant_scale,
            out=rows.out.expected,
        )
    return rows.out


def _tiled(problem: LogitsPass, wanted: Wanted, block: Tensor | None = None) -> Rows:
    """Forward with the tiled GEMM.

    With a `block`, the first rows are processed last, and their exponentials are stored in it.
    """
    z, variant, tile = problem.z, problem.variant, problem.variant.tile
    stored_rows = 0 if block is None else block.shape[1]
    step = partition.statistics_rows(variant, max(z.m - stored_rows, 1), z.n)
    rows = Rows(problem, wanted, ceil_div(z.n, tile.width), max(step, stored_rows))
    columns = (
        z.new(ceil_div(max(step, stored_rows), tile.height), z.n, 2) if wanted.columns else None
    )

    def reduce(kernel: Kernel, first: int, count: int, into: Tensor | None = None) -> None:
        own = rows.block(LiveRows(count=None, first=first), count, into, columns=columns)
        problem.launch(kernel, "statistics", **problem.operands, block=own)
        if wanted.columns:
            problem.launch(
                "merge",
                "merge_columns",
                sums=columns,
                parts=ceil_div(count, tile.height),
                n=z.n,
                add=rows.merged > 0,
                is_loss=wanted.symmetric,
                maxima=wanted.maxima,
                state=rows.out.column_state,
                out=rows.out.columns,
            )
        rows.merge(first, count)

    problem.plan.may_launch(kernel := kernels.tiled("statistics", variant))
    for first in range(stored_rows, z.m, step):
        reduce(kernel, first, min(step, z.m - first))
    if block is not None:
        reduce(kernels.tiled("first_block", variant), 0, stored_rows, block)
    return rows


def _per_query(problem: LogitsPass, wanted: Wanted) -> Forward:
    rows = Rows(problem, wanted, 1, problem.z.m)
    arguments = dict(problem=problem.struct, all=problem.candidates, out=rows.parts)
    problem.launch("per_query", "per_query_forward", **arguments)
    rows.merge(0, problem.z.m)
    return rows.out
