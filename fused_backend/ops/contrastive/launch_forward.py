"""Forward on a GPU: parts of each row's softmax, then their merging."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._grid import ceil_div
from fused_backend.ops.contrastive import kernels, reference
from fused_backend.ops.contrastive.arguments import Flat, Problem, matrix, run_pass, smoothing
from fused_backend.ops.contrastive.logits import Forward, Logits, Wanted, empty_forward


class Kept(NamedTuple):
    """The exponentials of the first rows, and the sums of their tiles: see kept.cu."""

    block: Tensor
    tiles: Tensor
    kernel: Kernel


class Rows:
    """The rows' results, merged from parts of the columns, up to `step` rows at a time."""

    def __init__(self, problem: Problem, wanted: Wanted, parts: int, step: int) -> None:
        z, variant = problem.z, problem.variant
        self._problem, self._wanted = problem, wanted
        self.out = empty_forward(z, wanted)
        self._unreduced = z.new(z.m) if wanted.reduced else self.out.rows
        self.merged = 0
        self.sums = z.new(parts, step, 2)
        self.parts: Flat = (
            parts,
            self.sums,
            z.new(parts, step, dtype=torch.int64) if variant.argmax else None,
            z.new(parts, step) if variant.totals else None,
            None if z.labels is None else z.new(step),
        )

    def merge(self, first: int, count: int) -> None:
        problem, wanted, out = self._problem, self._wanted, self.out
        inputs = *problem.flat, first, count, *self.parts
        outputs = self._unreduced, out.picked, out.argmax, out.row_state
        problem.launch("merge", "merge_rows", *inputs, *outputs, smoothing(wanted), wanted.maxima)
        self.merged += count
        if wanted.reduced and self.merged == problem.z.m:
            losses = self._unreduced, out.row_state, out.column_state, wanted.reduction == "mean"
            problem.launch("merge", "reduce_losses", *problem.flat, *losses, out.rows, out.share)


def forward(z: Logits, wanted: Wanted) -> Forward:
    if z.m == 0 or z.n == 0:
        return reference.forward(z, wanted)
    out = Forward(*run_pass(plan, z, wanted, None))
    if wanted.expected and out.expected is None:  # compiled for another width or another GPU
        return out._replace(expected=reference.expected(z))
    return out


def plan(problem: Problem, wanted: Wanted, _: None = None) -> Forward:
    if problem.variant.streams_forward:
        return _streamed(problem, wanted)
    wanted = wanted._replace(expected=False)
    return _per_query(problem, wanted) if problem.z.per_query else _tiled(problem, wanted).out


def plan_keeping(problem: Problem, wanted: Wanted) -> tuple[Forward, Kept]:
    z = problem.z
    block = problem.new_block(kernels.gradient_rows(problem.variant, z.m, z.n, z.d))
    rows = _tiled(problem, wanted, block)
    return rows.out, Kept(block, rows.sums, kernels.tiled("kept", problem.variant))


def _streamed(problem: Problem, wanted: Wanted) -> Forward:
    z, variant = problem.z, problem.variant
    parts = kernels.stream_parts(variant, z.m, z.n, problem.script.device.index)
    rows = Rows(problem, wanted, parts, z.m)
    products = z.new(parts, z.m, problem.width) if wanted.expected else None
    kernel = kernels.streaming("stream_forward", variant, EXPECTS=wanted.expected)
    problem.launch(kernel, "stream_forward", *problem.operands, *rows.parts, products)
    rows.merge(0, z.m)
    if wanted.expected:
        inputs = rows.out.row_state, products, problem.width, problem.b.unit
        problem.launch(
            "merge", "merge_expected", *problem.flat, *rows.parts, *inputs, rows.out.expected
        )
    return rows.out


def _tiled(problem: Problem, wanted: Wanted, block: Tensor | None = None) -> Rows:
    """The first rows, if they are kept in a `block`, come last."""
    z, variant, tile = problem.z, problem.variant, problem.variant.tile
    kept = 0 if block is None else block.shape[1]
    step = kernels.statistics_rows(variant, max(z.m - kept, 1), z.n)
    rows = Rows(problem, wanted, ceil_div(z.n, tile.width), max(step, kept))
    columns = z.new(ceil_div(max(step, kept), tile.height), z.n, 2) if wanted.columns else None
    outputs = *rows.parts, columns

    def merge(first: int, count: int) -> None:
        if wanted.columns:
            inputs = columns, ceil_div(count, tile.height), z.n, rows.merged > 0, wanted.symmetric
            merged = rows.out.column_state, rows.out.columns
            problem.launch("merge", "merge_columns", *inputs, wanted.maxima, *merged)
        rows.merge(first, count)

    for first in range(kept, z.m, step):
        count, kernel = min(step, z.m - first), kernels.tiled("statistics", variant)
        problem.launch(kernel, "statistics", *problem.operands, first, count, *outputs)
        merge(first, count)
    if block is not None:
        kernel = kernels.tiled("kept", variant)
        problem.launch(kernel, "keep", *problem.operands, *matrix(block), *outputs)
        merge(0, kept)
    return rows


def _per_query(problem: Problem, wanted: Wanted) -> Forward:
    rows = Rows(problem, wanted, 1, problem.z.m)
    arguments = *problem.flat, *problem.candidates, *rows.parts
    problem.launch("per_query", "per_query_forward", *arguments)
    rows.merge(0, problem.z.m)
    return rows.out
