"""A reduced cross-entropy and its gradients in one call on a GPU.

Wide operands save a product: bfloat16 by early.cu, and the other dtypes by probabilities.cu. Narrow
ones and symmetric losses take forward and backward in a row: the host often bounds their step, and
a call costs it less here than in autograd's thread. That also lets a wide symmetric loss pass a
block between them (kept.cu).
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div
from fused_backend.ops._launch import entry
from fused_backend.ops.contrastive import kernels, launch_backward, launch_forward, reference
from fused_backend.ops.contrastive.arguments import Problem, matrix, run_pass, strided
from fused_backend.ops.contrastive.gradients import Gradients
from fused_backend.ops.contrastive.launch_forward import Rows
from fused_backend.ops.contrastive.logits import (
    Logits,
    Needs,
    Results,
    Upstream,
    Wanted,
    early_dtype,
)
from fused_backend.ops.contrastive.products import (
    LiveRows,
    Unscaled,
    add_dots,
    add_up,
    finish,
    multiply,
    rows_of,
)


def early(z: Logits, wanted: Wanted, needs: Needs) -> Results:
    """The loss, the argmax, each row's share, and the gradients of the losses' sum."""
    if z.m == 0 or z.n == 0:
        return reference.early(z, wanted, needs)
    if kernels.skips_ignored_rows(z, wanted):
        return _without_ignored_rows(z, wanted, needs)
    return run_pass(_plan, z, wanted, needs)


def _without_ignored_rows(z: Logits, wanted: Wanted, needs: Needs) -> Results:
    order, places, count = run_pass(_sort_rows, z, wanted, None)
    of_rows = {name: getattr(z, name) for name in ("a", "labels", "excluded", "offset")}
    in_order = {name: x.index_select(0, order) for name, x in of_rows.items() if _has_rows(x)}
    z = z._replace(**in_order)
    loss, argmax, share, da, *others = run_pass(_from_exponentials, z, wanted, needs, count)
    return loss, argmax, share, None if da is None else da.index_select(0, places), *others


def _has_rows(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.ndim > 0


def _sort_rows(problem: Problem, *_: object) -> Results:
    z = problem.z
    order, places = (z.new(z.m, dtype=torch.int64) for _ in range(2))
    count, findings = z.new(1, dtype=torch.int32), z.new(2, dtype=torch.int32)
    inputs = *problem.flat, *strided(z.a), *strided(z.b), z.new(z.m, dtype=torch.bool), findings
    problem.launch("ignored", "sort_rows", *inputs, order, places, count)
    return order, places, count


def rescale(gradient: Tensor, upstream: Tensor, share: Tensor, dtype: torch.dtype) -> Tensor:
    gradient = gradient.contiguous()
    return rescale_into(torch.empty_like(gradient, dtype=dtype), gradient, upstream, share)


def rescale_into(out: Tensor, gradient: Tensor, upstream: Tensor, share: Tensor) -> Tensor:
    """Both are contiguous, and `out` may be `gradient` itself."""
    name = "rescale_float32" if gradient.dtype == torch.float32 else "rescale"
    launch = entry(kernels.rescale(out.dtype), name, out.get_device())
    launch(gradient.data_ptr(), out.numel(), upstream.data_ptr(), share.data_ptr(), out.data_ptr())
    return out


def _plan(problem: Problem, wanted: Wanted, needs: Needs) -> Results:
    if problem.variant.takes_early:
        return _from_exponentials(problem, wanted, needs)
    expected = problem.variant.streams_forward and kernels.sides(needs)[0]
    if kernels.keeps_first_block(problem.variant, problem.z.d):
        out, kept = launch_forward.plan_keeping(problem, wanted)
    else:
        out, kept = launch_forward.plan(problem, wanted._replace(expected=expected)), None
    problem.variant = problem.variant._replace(argmax=False)
    saved, dtype = out.saved._replace(share=None), early_dtype(problem.z)
    gradients = launch_backward.gradients(problem, wanted, saved, Upstream(), needs, dtype, kept)
    return out.rows, out.argmax, out.share, *gradients


def _from_exponentials(
    problem: Problem, wanted: Wanted, needs: Needs, live_rows: Tensor | None = None
) -> Results:
    """The rows from number `live_rows` on, if it is given, are ignored and need no product."""
    problem.variant = problem.variant._replace(skips=live_rows is not None)
    z, device = problem.z, problem.script.device.index
    step = kernels.early_rows(problem.variant, z.m, z.n, z.d, needs.b, device)
    rows = Rows(problem, wanted, ceil_div(z.n, problem.variant.tile.width), step)
    way = _unnormalised if z.a.dtype == torch.bfloat16 else _normalised
    gradients = way(problem, needs, rows, problem.new_block(step), live_rows)
    return rows.out.rows, rows.out.argmax, rows.out.share, *gradients


def _normalised(
    problem: Problem, needs: Needs, rows: Rows, block: Tensor, live_rows: Tensor | None
) -> Results:
    """The gradients by probabilities.cu, which turns each block into dz."""
    z, kernel, step = problem.z, kernels.early(problem.variant), block.shape[1]
    gradients = Gradients(problem, needs, early_dtype(z))

    def blocks() -> Iterator[tuple[LiveRows, Tensor]]:
        for first in range(0, z.m, step):
            live, dz = LiveRows(live_rows, first), block[:, : z.m - first]
            stored = *live, *matrix(dz), *rows.parts
            problem.launch(kernel, "keep", *problem.operands, *stored)
            rows.merge(first, dz.shape[1])
            merged = rows.out.row_state, gradients.unit
            problem.launch(kernel, "normalise", *problem.flat, *stored, *merged)
            yield live, dz

    gradients.add_blocks(blocks(), step)
    return gradients.results()


def _unnormalised(
    problem: Problem, needs: Needs, rows: Rows, block: Tensor, live_rows: Tensor | None
) -> Results:
    """The gradients by early.cu, which leaves the division by each row's sum to the operands."""
    z, kernel, step = problem.z, kernels.early(problem.variant), block.shape[1]
    shift, weights = z.new(step), z.new(step)
    again = z.new(1, dtype=torch.int32)
    weighed_a = problem.new_planes(step, problem.width) if needs.b else None
    weighed_ones = problem.new_planes(step, 8) if needs.bias else None
    da = z.new(z.m, z.d, dtype=z.a.dtype) if needs.a else None
    dots = z.new(z.m) if needs.scale else None
    db, dbias = _SumOfBlocks(problem), None

    for first in range(0, z.m, step):
        own, count = slice(first, first + step), min(step, z.m - first)
        kept, live = block[:, :count], LiveRows(live_rows, first)
        times_kept = partial(multiply, problem, kept, live=live)
        shared = *problem.operands, *live, *matrix(kept), *rows.parts, shift, again
        problem.launch(kernel, "keep", *shared)
        rows.merge(first, count)
        weighed = weights, *matrix(weighed_a), weighed_ones
        problem.launch(kernel, "weigh", *shared, rows.out.row_state, *weighed)
        if needs.a or needs.scale:
            sums = times_kept(problem.b.planes, transposed=False)
            outputs = rows_of(da, own), rows_of(dots, own)
            finish(problem, Unscaled(sums, weights=weights, live=live), z.a[own], *outputs)
        if weighed_a is not None:
            db.add(partial(times_kept, weighed_a[:, :count], transposed=True))
        if weighed_ones is not None:
            dbias = times_kept(weighed_ones[:, :count], transposed=True, onto=dbias)

    return (
        da,
        db.rounded(),
        add_dots(problem, dots),
        None if dbias is None else add_up(problem, dbias[..., 0]),
    )


class _SumOfBlocks:
    """The gradient of b. A few blocks at a time add to the result itself, which saves memory."""

    def __init__(self, problem: Problem) -> None:
        self._z, self._call = problem.z, problem.script.call
        self._is_padded = problem.width != problem.z.d  # the products then cannot write the result
        self._blocks = 0
        self._recent: Tensor | None = None
        self._earlier: Tensor | None = None

    def add(self, product: Callable[..., Tensor]) -> None:
        is_full = self._blocks % kernels.BLOCKS_IN_16_BITS == 0 and not self._is_padded
        if self._recent is not None and is_full:
            if self._earlier is None:
                self._earlier = self._z.new(*self._recent.shape)
                self._call(Tensor.copy_, self._earlier, self._recent)
            else:
                self._call(Tensor.add_, self._earlier, self._recent)
            self._call(Tensor.zero_, self._recent)
        dtype = torch.float32 if self._is_padded else self._z.b.dtype
        self._recent = product(onto=self._recent, dtype=dtype)
        self._blocks += 1

    def rounded(self) -> Tensor | None:
        z, sums = self._z, self._recent
        if sums is None:
            return None
        if self._is_padded:
            self._call(Tensor.copy_, result := z.new(z.n, z.d, dtype=z.b.dtype), sums[0, :, : z.d])
            return result
        if self._earlier is not None:
            self._call(Tensor.add_, sums, self._earlier)
        return sums[0]
