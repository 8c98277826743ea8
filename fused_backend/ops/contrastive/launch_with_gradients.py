"""A cross-entropy, reduced to a mean or sum, and its gradients in one call on a GPU.

With a large D, storing the exponentials saves a GEMM: exponentials.cu does so for bfloat16, and
probabilities.cu for the other dtypes. With a small D, and for symmetric losses, the forward and
backward kernels are launched back to back. Such steps are often CPU-bound, and a launch costs less
here than in autograd's thread. A symmetric loss with a large D can then also pass one block of
exponentials from forward to backward (first_block.cu).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div
from fused_backend.ops.contrastive import kernels, launch_forward, partition
from fused_backend.ops.contrastive.arguments import LogitsPass, strided
from fused_backend.ops.contrastive.gradients import Block, Gradients
from fused_backend.ops.contrastive.launch_backward import Backward
from fused_backend.ops.contrastive.launch_forward import Rows
from fused_backend.ops.contrastive.logits import (
    Needs,
    Results,
    Upstream,
    Wanted,
    stored_gradient_dtype,
)
from fused_backend.ops.contrastive.products import LiveRows
from fused_backend.ops.plan import Plan, matrix


def loss_and_gradients(
    problem: LogitsPass, wanted: Wanted, needs: Needs, b_scale: Tensor | None
) -> Results:
    """The GPU version of `reference.loss_and_gradients`, with the same results."""
    if kernels.skips_ignored_rows(problem.z, problem.variant):
        return _without_ignored_rows(problem, wanted, needs, b_scale)
    if problem.variant.stores_exponentials:
        return _from_exponentials(problem, wanted, needs, b_scale)
    if kernels.stores_first_block(problem.variant, problem.z.d):
        out, first_block = launch_forward.forward_storing_first_block(problem, wanted)
    else:
        expected = problem.variant.streams_forward and kernels.sides(needs)[0]
        out, first_block = launch_forward.forward(problem, wanted._replace(expected=expected)), None
    problem.variant = problem.variant._replace(argmax=False)
    saved, dtype = out.saved._replace(mean_factor=None), stored_gradient_dtype(problem.z)
    gradients = Backward(problem, wanted, saved, Upstream(), needs, dtype, b_scale).run(first_block)
    return out.rows, out.argmax, out.mean_factor, *gradients


def rescale(
    plan: Plan, out: Tensor, gradient: Tensor, upstream: Tensor, mean_factor: Tensor
) -> None:
    """`out` is contiguous, and may be `gradient` itself."""
    plan.launch(
        kernels.rescale(out.dtype),
        "rescale_float32" if gradient.dtype == torch.float32 else "rescale",
        values=gradient.contiguous(),
        count=out.numel(),
        upstream=upstream,
        mean_factor=mean_factor,
        out=out,
    )


def _without_ignored_rows(
    problem: LogitsPass, wanted: Wanted, needs: Needs, b_scale: Tensor | None
) -> Results:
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
    da = z.new(z.m, z.d, dtype=stored_gradient_dtype(z)) if needs.a else None
    in_order: dict[str, Any] = {}
    for name in ("a", "labels", "excluded"):
        if (rows := getattr(z, name)) is not None:
            # The sorted copy of `a` can borrow the memory of `da`, because it is last read before
            # `da` is written.
            borrows = name == "a" and da is not None
            in_order[name] = plan.borrow(da, rows) if borrows else rows.new_empty(rows.shape)
            plan.call(_select_rows, in_order[name], rows, order)
    problem = LogitsPass(plan, z._replace(**in_order), wanted)
    results = _from_exponentials(problem, wanted, needs, b_scale, count)
    loss, argmax, mean_factor, sorted_da, *others = results
    if da is not None:
        plan.call(_select_rows, da, sorted_da, places)
    return loss, argmax, mean_factor, da, *others


def _select_rows(out: Tensor, rows: Tensor, index: Tensor) -> None:
    torch.index_select(rows, 0, index, out=out)


def _from_exponentials(
    problem: LogitsPass,
    wanted: Wanted,
    needs: Needs,
    b_scale: Tensor | None,
    live_rows: Tensor | None = None,
) -> Results:
    """Forms the loss and its gradients from stored exponentials, one block of rows at a time.

    `live_rows`, if given, is a count on the device. The rows from that index on are ignored, and
    the GEMMs skip them.
    """
    problem.variant = problem.variant._replace(skips=live_rows is not None)
    z, slots = problem.z, problem.plan.multiprocessors
    kernel = kernels.exponentials(problem.variant)
    step = partition.exponential_rows(problem.variant, z.m, z.n, z.d, needs.b, slots)
    rows = Rows(problem, wanted, ceil_div(z.n, problem.variant.tile.width), step)
    gradients = Gradients(problem, needs, stored_gradient_dtype(z), b_scale)
    stored = problem.new_block(step)
    are_weighed, states = z.a.dtype == torch.bfloat16, rows.out.row_state

    def blocks() -> Iterator[Block]:
        """Yields the blocks of dz. In bfloat16, rows are not yet divided by their sums."""
        for first in range(0, z.m, step):
            live, dz = LiveRows(count=live_rows, first=first), stored[:, : z.m - first]
            block = rows.block(live, count := dz.shape[1], dz)
            if are_weighed:
                block |= dict(shift=z.new(count), only_if=z.new(1, dtype=torch.int32))
            problem.launch(kernel, "statistics", **problem.operands, block=block)
            rows.merge(first, count)
            merged = dict(block=block, states=states)
            if are_weighed:
                a = problem.new_planes(count, problem.width) if needs.b else None
                weights, twos = z.new(count), problem.new_planes(count, 8) if needs.bias else None
                out = dict(weights=weights, a=matrix(a), twos=twos, scaled=gradients.may_finish_b)
                problem.launch(kernel, "weigh", **problem.operands, **merged, out=out)
                yield Block(live, dz, weights, a, twos)
            else:
                dequant_scale = gradients.dequant_scale
                problem.launch(
                    kernel,
                    "normalise",
                    problem=problem.struct,
                    **merged,
                    dequant_scale=dequant_scale,
                )
                yield Block(live, dz)

    gradients.add_blocks(blocks(), are_weighed)
    return rows.out.rows, rows.out.argmax, rows.out.mean_factor, *gradients.results()
