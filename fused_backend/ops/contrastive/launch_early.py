"""A reduced cross-entropy and its gradients in one call on a GPU.

Wide operands save a product: bfloat16 by early.cu, and the other dtypes by probabilities.cu. Narrow
ones and symmetric losses take forward and backward in a row: the host often bounds their step, and
a call costs it less here than in autograd's thread. That also lets a wide symmetric loss pass a
block between them (kept.cu).
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div
from fused_backend.ops.contrastive import kernels, launch_forward
from fused_backend.ops.contrastive.arguments import Problem, strided
from fused_backend.ops.contrastive.gradients import Gradients
from fused_backend.ops.contrastive.launch_backward import Backward
from fused_backend.ops.contrastive.launch_forward import Rows
from fused_backend.ops.contrastive.logits import Needs, Results, Upstream, Wanted, early_dtype
from fused_backend.ops.contrastive.products import (
    LiveRows,
    Unscaled,
    add_dots,
    add_up,
    finish,
    multiply,
    rows_of,
)
from fused_backend.ops.plan import Plan, matrix


def early(problem: Problem, wanted: Wanted, needs: Needs) -> Results:
    """The loss, the argmax, each row's share, and the gradients of the losses' sum."""
    if kernels.skips_ignored_rows(problem.z, problem.variant):
        return _without_ignored_rows(problem, wanted, needs)
    if problem.variant.takes_early:
        return _from_exponentials(problem, wanted, needs)
    if kernels.keeps_first_block(problem.variant, problem.z.d):
        out, kept = launch_forward.forward_keeping(problem, wanted)
    else:
        expected = problem.variant.streams_forward and kernels.sides(needs)[0]
        out, kept = launch_forward.forward(problem, wanted._replace(expected=expected)), None
    problem.variant = problem.variant._replace(argmax=False)
    saved, dtype = out.saved._replace(share=None), early_dtype(problem.z)
    gradients = Backward(problem, wanted, saved, Upstream(), needs, dtype).run(kept)
    return out.rows, out.argmax, out.share, *gradients


def rescale(plan: Plan, out: Tensor, gradient: Tensor, upstream: Tensor, share: Tensor) -> None:
    """`out` is contiguous, and may be `gradient` itself."""
    plan.launch(
        kernels.rescale(out.dtype),
        "rescale_float32" if gradient.dtype == torch.float32 else "rescale",
        values=gradient.contiguous(),
        count=out.numel(),
        upstream=upstream,
        share=share,
        out=out,
    )


def _without_ignored_rows(problem: Problem, wanted: Wanted, needs: Needs) -> Results:
    z, plan = problem.z, problem.plan
    order, places = (z.new(z.m, dtype=torch.int64) for _ in range(2))
    problem.launch(
        "ignored",
        "sort_rows",
        problem=problem.struct,
        a=strided(z.a),
        b=strided(z.b),
        is_idle=z.new(z.m, dtype=torch.bool),
        findings=z.new(2, dtype=torch.int32),
        out=dict(order=order, places=places, count=(count := z.new(1, dtype=torch.int32))),
    )
    da = z.new(z.m, z.d, dtype=early_dtype(z)) if needs.a else None
    in_order: dict[str, Any] = {}
    for name in ("a", "labels", "excluded", "offset"):
        if (rows := getattr(z, name)) is not None and rows.ndim:
            # The sorted a is last read before its gradient is put back in order.
            shares = name == "a" and da is not None
            in_order[name] = plan.borrow(da, rows) if shares else rows.new_empty(rows.shape)
            plan.call(_select_rows, in_order[name], rows, order)
    problem = Problem(plan, z._replace(**in_order), wanted)
    loss, argmax, share, sorted_da, *others = _from_exponentials(problem, wanted, needs, count)
    if da is not None:
        plan.call(_select_rows, da, sorted_da, places)
    return loss, argmax, share, da, *others


def _select_rows(out: Tensor, rows: Tensor, index: Tensor) -> None:
    torch.index_select(rows, 0, index, out=out)


def _from_exponentials(
    problem: Problem, wanted: Wanted, needs: Needs, live_rows: Tensor | None = None
) -> Results:
    """The rows from number `live_rows` on, if it is given, are ignored and need no product."""
    problem.variant = problem.variant._replace(skips=live_rows is not None)
    z, slots = problem.z, problem.plan.multiprocessors
    step = kernels.early_rows(problem.variant, z.m, z.n, z.d, needs.b, slots)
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
            live, dz = LiveRows(count=live_rows, first=first), block[:, : z.m - first]
            stored = dict(live=live, block=matrix(dz), rows=rows.parts)
            operands = dict(a=problem.a.struct(), b=problem.b.struct())
            problem.launch(kernel, "keep", whole=problem.struct, **operands, **stored)
            rows.merge(first, dz.shape[1])
            merged = dict(states=rows.out.row_state, unit=gradients.unit)
            problem.launch(kernel, "normalise", whole=problem.struct, **stored, **merged)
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
    operands = dict(whole=problem.struct, whole_a=problem.a.struct(), b=problem.b.struct())

    for first in range(0, z.m, step):
        own, count = slice(first, first + step), min(step, z.m - first)
        kept, live = block[:, :count], LiveRows(count=live_rows, first=first)
        times_kept = partial(multiply, problem, kept, live=live)
        stored = dict(live=live, kept=matrix(kept), rows=rows.parts, shift=shift, again=again)
        problem.launch(kernel, "keep", **operands, block=stored)
        rows.merge(first, count)
        weighed = dict(weights=weights, a=matrix(weighed_a), bias=weighed_ones)
        states = rows.out.row_state
        problem.launch(kernel, "weigh", **operands, block=stored, states=states, out=weighed)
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
        self._z, self._call = problem.z, problem.plan.call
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
