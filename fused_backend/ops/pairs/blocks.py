"""A job on any GPU: cuBLAS stores a block of the scores, and csrc/pairs/rows.cu sweeps its rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.formula import Expr
from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops._target import matmul_allows_tf32, setting
from fused_backend.ops.contrastive.arguments import check_rows
from fused_backend.ops.contrastive.kernels import BLOCKS_IN_16_BITS, block_rows
from fused_backend.ops.contrastive.products import multiply_with_cublas
from fused_backend.ops.pairs import arguments
from fused_backend.ops.pairs.emit import header, sweeps_of
from fused_backend.ops.pairs.job import Job, Operands, padded_width
from fused_backend.ops.plan import Plan, Struct

_THREADS, _BLOCKS = 256, 3  # of a block, and of a multiprocessor
_MOST_SHARED = constant("pairs/rows.cu", "kMostShared")
_SHARE_BYTES = 56 * 1024  # of a row, that a block of threads would like to keep
_LARGEST_CLUSTER = 8


def matrices_of(job: Job) -> tuple[list[Expr], list[Expr]]:
    """The formulas that are stored for each pair: in the scores' dtype, and in float32."""
    rounded, wide = job.named("times_b", "times_a"), job.named("column_sum", "matrix", "gathered")
    return [*dict.fromkeys(x.args[0] for x in rounded)], [*dict.fromkeys(x.args[0] for x in wide)]


def rows_at_once(m: int, n: int, widths: Sequence[int], dtype: torch.dtype) -> int:
    """The same in forward and backward, so that cuBLAS gives the scores the same bits in both."""
    row_bytes = padded_width(max(n, 1)) * dtype.itemsize * len(widths)
    return block_rows(m, row_bytes, 8 * max(widths), 2048 // len(widths))


def sweep(plan: Plan, out: list[Tensor], given: Operands, tf32: bool) -> None:
    job, (m, n), new = given.job, given.shape, given.a.new_empty
    check_rows(m, n)
    rounded, wide = matrices_of(job)
    sweeps = sweeps_of(job, [*rounded, *wide])
    kernel = Kernel.of(
        "pairs/rows.cu",
        generated=header(job, sweeps, arguments.source_dtypes(given)).text,
        hopper=plan.is_for_hopper,
        T=given.a.dtype,
        CLUSTERS=plan.is_for_hopper,
        THREADS=_THREADS,
        BLOCKS=_BLOCKS,
        ROUNDED=len(rounded),
    )
    factors = {x: [plan.dense(y) for y in given.tensors[x]] for x in job.scores}
    results = list(zip(job.results, out, strict=True))
    kept = {x: tensors[2] for x, tensors in factors.items() if len(tensors) > 2}
    keeping = {x.args[0]: y for x, y in results if x.op == "kept"}
    step = rows_at_once(m, n, [a.shape[1] for a, *_ in factors.values()], given.a.dtype)
    step = m if keeping and not wide else step
    # A few blocks at a time may add to a 16-bit gradient itself, which saves memory.
    sums = {
        number: y
        if y.itemsize == 4 or m <= step * BLOCKS_IN_16_BITS
        else new(y.shape, dtype=torch.float32)
        for number, (x, y) in enumerate(results)
        if x.op in ("times_a", "column_sum")
    }
    for first in range(0, m, step):
        rows, shape = slice(first, first + step), (min(step, m - first), padded_width(n))
        scores = {x: (kept | keeping)[x][rows] if kept or keeping else new(shape) for x in factors}
        if keeping or (sweeps and not kept):
            for x, (a, b) in factors.items():
                _store_scores(plan, a[rows], b, scores[x], tf32)
        stored = [new(shape) for _ in rounded] if kept else [*scores.values()][: len(rounded)]
        stored += [new(shape, dtype=torch.float32) for _ in wide]
        scattered = {x: new(shape, dtype=torch.float32) for x, y in job.inputs.items() if y == "g"}
        for x, block in scattered.items():
            plan.call(_scatter, block, *(y[rows] for y in given.tensors[x]))
        block = dict(first_row=first, rows=shape[0], stride=shape[1], scores=[*scores.values()])
        plan.launch(
            kernel,
            "sweep_rows",
            x=arguments.sources(given, scattered, first),
            block=block | dict(matrices=stored or [None]) | _shares(plan, given),
            out=arguments.targets(given, out),
        )
        for number, (result, target) in enumerate(results):
            if result.op in ("times_b", "times_a"):
                dz, (a, b, *_) = (
                    stored[rounded.index(result.args[0])][:, :n],
                    factors[result.args[1]],
                )
                if result.op == "times_a":
                    multiply_with_cublas(plan, dz.mT, a[rows], sums[number], True, add=first > 0)
                elif target.dtype == torch.float32:
                    multiply_with_cublas(plan, dz, b, target[rows], False, add=False)
                else:
                    own = new(a[rows].shape, dtype=torch.float32)
                    multiply_with_cublas(plan, dz, b, own, False, add=False)
                    plan.call(Tensor.copy_, target[rows], own)
            elif result.op in ("column_sum", "matrix", "gathered"):
                matrix = stored[len(rounded) + wide.index(result.args[0])][:, :n]
                if result.op == "column_sum":
                    plan.call(_add_column_sums, sums[number], matrix, first == 0)
                elif result.op == "matrix":
                    plan.call(Tensor.copy_, target[rows], matrix)
                else:
                    plan.call(_gather, target[rows], matrix, given.tensors[result.args[1]][0][rows])
    for number, total in sums.items():
        if total is not out[number]:
            plan.call(Tensor.copy_, out[number], total)


def _shares(plan: Plan, given: Operands) -> Struct:
    """How many blocks of threads share a row, and how many chunks of 16 bytes each can keep."""
    scores, chunks = len(given.job.scores), ceil_div(given.shape[1] * given.a.itemsize, 16)
    wanted = 1 << (ceil_div(16 * scores * chunks, _SHARE_BYTES) - 1).bit_length()
    cluster = min(wanted, _LARGEST_CLUSTER) if plan.is_for_hopper else 1
    share = ceil_div(chunks, cluster)
    is_kept_whole = 16 * scores * share <= (_MOST_SHARED if plan.is_for_hopper else _SHARE_BYTES)
    # Small pieces of a row that is read again anyway leave room for more blocks of threads.
    return dict(
        cluster=cluster, capacity=share if is_kept_whole else round_up(1024 // scores, _THREADS)
    )


def _store_scores(plan: Plan, a: Tensor, b: Tensor, out: Tensor, tf32: bool) -> None:
    """The last few columns go on their own, so that cuBLAS takes its aligned kernels."""
    n, whole = len(b), len(b) // 8 * 8
    for columns in (slice(0, whole), slice(whole, n)):
        if columns.start < columns.stop:
            plan.call(_multiply, a, b[columns].mT, out[:, columns], tf32)


def _multiply(left: Tensor, right: Tensor, out: Tensor, tf32: bool) -> None:
    """Backward rounds to TF32 if forward did, whatever is allowed by then."""
    if left.itemsize == 2 or tf32 == matmul_allows_tf32():
        torch.mm(left, right, out=out)
        return
    with setting(torch.backends.cuda.matmul, "fp32_precision", "tf32" if tf32 else "ieee"):
        torch.mm(left, right, out=out)


def _scatter(block: Tensor, columns: Tensor, values: Tensor) -> None:
    block.zero_().scatter_add_(1, columns, values)


def _gather(out: Tensor, matrix: Tensor, columns: Tensor) -> None:
    torch.gather(matrix, 1, columns, out=out)


def _add_column_sums(total: Tensor, matrix: Tensor, is_first: bool) -> None:
    if is_first:
        torch.sum(matrix, 0, out=total)
    else:
        total.add_(matrix.sum(0))
