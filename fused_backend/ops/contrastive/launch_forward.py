"""Forward on a GPU: parts of each row's softmax, then their merging."""

import torch
from torch import Tensor

from fused_backend.ops._launch import pointer
from fused_backend.ops.contrastive import kernels, reference
from fused_backend.ops.contrastive.arguments import Flat, Problem, real
from fused_backend.ops.contrastive.kernels import Variant, ceil_div
from fused_backend.ops.contrastive.logits import Forward, Logits, Wanted, empty_forward


class RowParts:
    """What each part of the columns leaves for each of up to `rows` rows."""

    def __init__(self, problem: Problem, parts: int, rows: int) -> None:
        z, variant = problem.z, problem.variant
        self._problem = problem
        self._tensors = (
            z.new(parts, rows, 2),
            z.new(parts, rows, dtype=torch.int64) if variant.argmax else None,
            z.new(parts, rows) if variant.totals else None,
            None if z.labels is None else z.new(rows),
        )
        self.flat: Flat = (parts, *map(pointer, self._tensors))

    def merge(self, first: int, count: int, wanted: Wanted, out: Forward) -> None:
        results = out.rows, _if_any(out.picked), _if_any(out.argmax), out.row_state
        smoothing = real(-1 if wanted.smoothing is None else wanted.smoothing)
        self._problem.entry("merge", "merge_rows")(
            *self._problem.flat, first, count, *self.flat, *map(pointer, results), smoothing
        )


def forward(z: Logits, wanted: Wanted) -> Forward:
    if z.m == 0 or z.n == 0:
        return reference.forward(z, wanted)
    problem, out = Problem(z, Variant.forward(z, wanted)), empty_forward(z, wanted)
    if problem.variant.streams_forward:
        _streamed(problem, wanted, out)
        return out
    (_per_query if z.per_query else _tiled)(problem, wanted, out)
    if wanted.expected:  # asked for on a hint of a smaller width; backward will not read it
        out.expected.zero_()
    return out


def _streamed(problem: Problem, wanted: Wanted, out: Forward) -> None:
    z, variant = problem.z, problem.variant
    parts = kernels.stream_parts(variant, z.m, z.n, problem.device)
    rows = RowParts(problem, parts, z.m)
    products = z.new(parts, z.m, problem.width) if wanted.expected else None
    kernel = kernels.streaming("stream_forward", variant, EXPECTS=wanted.expected)
    problem.entry(kernel, "stream_forward")(*problem.operands, *rows.flat, pointer(products))
    rows.merge(0, z.m, wanted, out)
    if wanted.expected:
        problem.entry("merge", "merge_expected")(
            *problem.flat,
            *rows.flat,
            *(pointer(out.row_state), pointer(products), problem.width),
            *(pointer(problem.b.unit), pointer(out.expected)),
        )


def _tiled(problem: Problem, wanted: Wanted, out: Forward) -> None:
    z, tile = problem.z, problem.variant.tile
    step = kernels.statistics_rows(problem.variant, z.m, z.n)
    rows = RowParts(problem, ceil_div(z.n, tile.width), step)
    columns = z.new(ceil_div(step, tile.height), z.n, 2) if wanted.columns else None
    statistics = problem.entry(kernels.tiled("statistics", problem.variant), "statistics")
    for first in range(0, z.m, step):
        count = min(step, z.m - first)
        statistics(*problem.operands, first, count, *rows.flat, pointer(columns))
        rows.merge(first, count, wanted, out)
        if wanted.columns:
            problem.entry("merge", "merge_columns")(
                *(pointer(columns), ceil_div(count, tile.height), z.n, first > 0),
                *(pointer(out.column_state), pointer(out.columns)),
            )


def _per_query(problem: Problem, wanted: Wanted, out: Forward) -> None:
    rows = RowParts(problem, 1, problem.z.m)
    problem.entry("per_query", "per_query_forward")(*problem.flat, *problem.candidates, *rows.flat)
    rows.merge(0, problem.z.m, wanted, out)


def _if_any(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.numel() else None
