"""The schedule that runs any job on any GPU.

cuBLAS stores the scores of a block of rows, and csrc/pairs/rows.cu runs the sweeps over them.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.formula import Expr
from fused_backend.ops._grid import ceil_div, even_slices
from fused_backend.ops._ranking import best_of_segments, select, tied_bests
from fused_backend.ops._target import matmul_allows_tf32, setting
from fused_backend.ops.contrastive.arguments import check_rows
from fused_backend.ops.contrastive.partition import block_rows, sums_in_float32
from fused_backend.ops.contrastive.products import multiply_with_cublas
from fused_backend.ops.pairs import arguments
from fused_backend.ops.pairs.derive import NOMINAL_UPSTREAM
from fused_backend.ops.pairs.emit import header
from fused_backend.ops.pairs.job import TIMES_A, TIMES_B, Job, Operands, padded_width
from fused_backend.ops.pairs.reference import expand
from fused_backend.ops.pairs.sweeps import Sweep, sweeps_of
from fused_backend.ops.plan import Plan, Struct

# The threads per thread block, and the bytes of a row that it caches in shared memory, keyed by
# whether the GPU is a Hopper. An SM runs 1024 of these threads at once, and on some GPUs has only
# 100 KiB of shared memory. On an H200, other choices from 128 to 1024 threads and from 0 to 208 KiB
# were at best 9% faster for a loss, and up to 37% slower.
_THREADS, _CACHED_BYTES = {True: 256, False: 512}, {True: 52 * 1024, False: 46 * 1024}
_LARGEST_CLUSTER = 8
_PRODUCTS = (*TIMES_B, *TIMES_A)
# "Wide" outputs are computed from a temporary float32 matrix, which the last sweep stores.
_WIDE = ("column_sum", "matrix", "top", "gathered", "tied_best")
_WIDE_BYTES = 2**28  # the size limit of each float32 matrix that a sweep reads or writes

# Maps each (formula, score) from `matrices_of` to a block of rows of its matrix.
Rounded = dict[tuple[Expr, ...], Tensor]


def matrices_of(job: Job) -> tuple[list[tuple[Expr, ...]], list[Expr]]:
    """The matrices that the last sweep stores, as two lists.

    The "rounded" ones have the scores' dtype. Each is a tuple of its formula and the score that it
    may overwrite. The "wide" ones are formulas that are stored in float32.
    """
    rounded = [x.args for x in job.named(*_PRODUCTS)]
    rounded += [x.args for x in job.named("stored") if x.args[0] is not x.args[1]]
    return [*dict.fromkeys(rounded)], [*dict.fromkeys(x.args[0] for x in job.named(*_WIDE))]


def sweeps(job: Job) -> tuple[Sweep, ...]:
    rounded, wide = matrices_of(job)
    return sweeps_of(job, [*(formula for formula, _ in rounded), *wide])


def cached_bytes(hopper: bool) -> int:
    """How many bytes of a row stay in shared memory between its sweeps."""
    return _CACHED_BYTES[hopper] * (_LARGEST_CLUSTER if hopper else 1)


def rows_at_once(m: int, n: int, widths: Sequence[int], dtype: torch.dtype) -> int:
    """The number of rows in a block.

    It is the same in forward and backward, so that cuBLAS gives the scores the same bits in both.
    """
    row_bytes = padded_width(max(n, 1)) * dtype.itemsize * len(widths)
    return block_rows(m, row_bytes, 8 * max(widths), 2048 // len(widths))


def wide_rows(job: Job, height: int, n: int) -> int:
    """How many of a block's rows are swept at once."""
    has_wide = matrices_of(job)[1] or job.expanded
    return min(height, max(_WIDE_BYTES // (4 * padded_width(max(n, 1))), 1)) if has_wide else height


class Blocks:
    """Plans a job, one block of rows after another."""

    def __init__(self, plan: Plan, out: list[Tensor], given: Operands, tf32: bool) -> None:
        job, (m, n) = given.job, given.shape
        check_rows(m, n)
        self._plan, self._out, self._given, self._tf32 = plan, out, given, tf32
        self._results = list(zip(job.results, out, strict=True))
        self._rounded, self._wide = matrices_of(job)
        self._sweeps = sweeps(job)
        self._factors = {x: [*map(plan.dense, given.tensors[x][:2])] for x in job.scores}
        # `_stored` has the scores that forward saved for this pass. `_storing` has this pass's
        # outputs that are saved for backward: the scores, or a matrix that overwrites them.
        self._stored = {x: plan.dense(y) for x in job.scores for y in given.tensors[x][2:]}
        self._storing = {x.args[1]: y for x, y in self._results if x.op == "stored"}
        widths = [a.shape[1] for a, _ in self._factors.values()]
        needs_no_room = len(self._storing) == len(widths) and not self._wide
        self._height = m if needs_no_room else rows_at_once(m, n, widths, given.a.dtype)
        is_wider = sums_in_float32(m, self._height, given.a.dtype)
        self._sums = {
            x: y.new_empty(y.shape, dtype=torch.float32)
            if is_wider or (x.op == "times_both" and y.itemsize == 2)
            else y
            for x, y in self._results
            if x.op in TIMES_A
        }

    def sweep(self) -> None:
        m, n = self._given.shape
        for first in range(0, m, self._height):
            self._take(slice(first, min(first + self._height, m)), n)
        for result, target in self._results:
            if self._sums.get(result, target) is not target:
                self._plan.call(Tensor.copy_, target, self._sums[result])

    def _take(self, rows: slice, n: int) -> None:
        rounded = self._sweep(rows)
        for result, target in self._results:
            if result.op in _PRODUCTS:
                self._multiply(result, rounded[result.args][:, :n], rows, target)

    def _sweep(self, rows: slice) -> Rounded:
        plan, given, height = self._plan, self._given, rows.stop - rows.start
        n = given.shape[1]
        new = functools.partial(given.a.new_empty, (height, padded_width(n)))
        whole = self._stored | self._storing
        scores = {x: whole[x][rows] if x in whole else new() for x in self._factors}
        if self._storing or (self._sweeps and not self._stored):
            for x, (a, b) in self._factors.items():
                _store_scores(plan, a[rows], b, scores[x], self._tf32)
        # A gradient overwrites its scores, unless they were saved: a second backward may read them.
        rounded = {x: new() if self._stored else scores[x[1]] for x in self._rounded}
        for own in even_slices(height, wide_rows(given.job, height, n)):
            self._sweep_stored(
                slice(rows.start + own.start, rows.start + own.stop),
                *([x[own] for x in stored.values()] for stored in (scores, rounded)),
            )
        return rounded

    def _sweep_stored(self, rows: slice, scores: list[Tensor], rounded: list[Tensor]) -> None:
        plan, given, (height, stride) = self._plan, self._given, scores[0].shape
        new = functools.partial(given.a.new_empty, (height, stride), dtype=torch.float32)
        wide = {x: new() for x in self._wide}
        expanded = {x: new() for x in given.job.expanded}
        for x, stored in expanded.items():
            plan.call(expand, stored[:, : given.shape[1]], *(y[rows] for y in given.tensors[x]))
        matrices: Sequence[Tensor | None] = [*rounded, *wide.values()] or [None]
        block = dict(first_row=rows.start, rows=height, stride=stride, scores=scores)
        plan.launch(
            self._kernel,
            "sweep_rows",
            x=arguments.sources(given, expanded, rows.start),
            block=block | dict(matrices=matrices) | _row_partition(plan, given, len(self._sweeps)),
            out=arguments.targets(given, self._out),
        )
        for result, target in self._results:
            if result.op in _WIDE:
                self._collect(result, wide[result.args[0]][:, : given.shape[1]], rows, target)

    @functools.cached_property
    def _kernel(self) -> Kernel:
        given, hopper = self._given, self._plan.is_for_hopper
        return Kernel.of(
            "pairs/rows.cu",
            generated=header(given.job, self._sweeps, arguments.source_dtypes(given)).text,
            hopper=hopper,
            T=given.a.dtype,
            CLUSTER=_LARGEST_CLUSTER if hopper else 1,
            SHARED=_CACHED_BYTES[hopper],
            THREADS=_THREADS[hopper],
            ROUNDED=len(self._rounded),
        )

    def _multiply(self, result: Expr, dz: Tensor, rows: slice, target: Tensor) -> None:
        plan, (a, b) = self._plan, self._factors[result.args[1]]
        if result.op in TIMES_A:
            multiply_with_cublas(plan, dz.mT, a[rows], self._sums[result], True, add=rows.start > 0)
        if result.op == "times_both":
            multiply_with_cublas(plan, dz, b, self._sums[result][rows], False, add=True)
        elif result.op == "times_b":
            _times_b(plan, dz, b, target[rows])

    def _collect(self, result: Expr, matrix: Tensor, rows: slice, target: Tensor) -> None:
        if result.op == "column_sum":
            self._plan.call(_add_column_sums, target, matrix, rows.start == 0)
        elif result.op == "matrix":
            self._plan.call(Tensor.copy_, target[rows], matrix)
        elif result.op != "gathered" and result.args[2].payload:
            count, largest = target.shape[1], bool(result.args[1].payload)
            find = best_of_segments if result.op == "top" else tied_bests
            self._plan.compute([target[rows]], lambda x: [find(x, count, largest)], matrix)
        elif result.op == "top":
            numbers = matrix.new_empty(target[rows].shape)
            select(self._plan, matrix, bool(result.args[1].payload), (numbers, target[rows]))
        else:
            x = result.args[1]
            columns = dict(self._results)[x] if x.op == "top" else self._given.tensors[x][0]
            self._plan.call(_gather, target[rows], matrix, columns[rows])


def multiply_stored(
    plan: Plan, out: Tensor, stored: Tensor, other: Tensor, like: Tensor, transposed: bool
) -> None:
    stored, other = plan.dense(stored), plan.dense(other)
    if transposed:
        multiply_with_cublas(
            plan, stored[:, : len(like)].mT, other, out, True, False, 1 / NOMINAL_UPSTREAM
        )
    else:
        _times_b(plan, stored[:, : len(other)], other, out)


def _times_b(plan: Plan, dz: Tensor, b: Tensor, out: Tensor) -> None:
    """Writes `dz @ b`. It sums in float32, since a separate GEMM adds dz's last few columns."""
    sums = out if out.dtype == torch.float32 else out.new_empty(out.shape, dtype=torch.float32)
    multiply_with_cublas(plan, dz, b, sums, False, add=False)
    if sums is not out:
        plan.call(Tensor.copy_, out, sums)


def _row_partition(plan: Plan, given: Operands, sweeps: int) -> Struct:
    """How a row is split among thread blocks, and how many 16-byte chunks each of them caches.

    A job with one sweep caches nothing. On an H100 that makes a logistic loss's kernel 6% faster.
    """
    scores, chunks = len(given.job.scores), ceil_div(given.shape[1] * given.a.itemsize, 16)
    if sweeps == 1:
        return dict(cluster=1, chunks_each=chunks, capacity=0)
    capacity = _CACHED_BYTES[plan.is_for_hopper] // (16 * scores)
    cluster = min(ceil_div(chunks, capacity), _LARGEST_CLUSTER) if plan.is_for_hopper else 1
    chunks_each = ceil_div(chunks, cluster)
    return dict(cluster=cluster, chunks_each=chunks_each, capacity=min(chunks_each, capacity))


def _store_scores(plan: Plan, a: Tensor, b: Tensor, out: Tensor, tf32: bool) -> None:
    """Writes `a @ b.T`.

    The last `N % 8` columns get a separate GEMM, so that cuBLAS uses its aligned kernels for the
    rest.
    """
    n, whole = len(b), len(b) // 8 * 8
    for columns in (slice(0, whole), slice(whole, n)):
        if columns.start < columns.stop:
            plan.call(_product, a, b[columns].mT, out[:, columns], tf32)


def _product(left: Tensor, right: Tensor, out: Tensor, tf32: bool) -> None:
    """A GEMM that uses TF32 if `tf32`, so backward matches forward even if the setting changed."""
    if left.itemsize == 2 or tf32 == matmul_allows_tf32():
        torch.mm(left, right, out=out)
        return
    with setting(torch.backends.cuda.matmul, "fp32_precision", "tf32" if tf32 else "ieee"):
        torch.mm(left, right, out=out)


def _gather(out: Tensor, matrix: Tensor, columns: Tensor) -> None:
    torch.gather(matrix, 1, columns, out=out)


def _add_column_sums(total: Tensor, matrix: Tensor, is_first: bool) -> None:
    if is_first:
        torch.sum(matrix, 0, out=total)
    else:
        total.add_(matrix.sum(0))
