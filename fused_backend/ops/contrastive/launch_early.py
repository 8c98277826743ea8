"""A reduced cross-entropy and its gradients in one call on a GPU.

Wide bfloat16 operands take early.cu, which saves a product. Narrow ones, float32 and symmetric
losses take forward and backward in a row: the host often bounds their step, and a call costs it
less here than in autograd's thread. That also lets a wide symmetric loss pass a block between
them (kept.cu).
"""

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div
from fused_backend.ops._launch import entry
from fused_backend.ops.contrastive import kernels, launch_backward, launch_forward, reference
from fused_backend.ops.contrastive.arguments import Problem, matrix, run_pass
from fused_backend.ops.contrastive.logits import (
    Logits,
    Needs,
    Results,
    Upstream,
    Wanted,
    early_dtype,
)
from fused_backend.ops.contrastive.products import (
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
    return run_pass(_plan, z, wanted, needs)


def rescale(gradient: Tensor, upstream: Tensor, share: Tensor, dtype: torch.dtype) -> Tensor:
    gradient = gradient.contiguous()
    out = torch.empty_like(gradient, dtype=dtype)
    launch = entry(kernels.plain("rescale", dtype), "rescale", out.get_device())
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
    saved, dtype = out.saved._replace(share=None), early_dtype(problem.z, wanted)
    gradients = launch_backward.gradients(problem, wanted, saved, Upstream(), needs, dtype, kept)
    return out.rows, out.argmax, out.share, *gradients


def _from_exponentials(problem: Problem, wanted: Wanted, needs: Needs) -> Results:
    z, kernel = problem.z, kernels.tiled("early", problem.variant)
    step = kernels.gradient_rows(problem.variant, z.m, z.n, z.d)
    rows = launch_forward.Rows(problem, wanted, ceil_div(z.n, problem.variant.tile.width), step)
    block, shift, weights = problem.new_block(step), z.new(step), z.new(step)
    again = z.new(1, dtype=torch.int32)
    weighed_a = problem.new_planes(step, problem.width) if needs.b else None
    weighed_ones = problem.new_planes(step, 8) if needs.bias else None
    da = z.new(z.m, z.d) if needs.a else None
    dots = z.new(z.m) if needs.scale else None
    db = dbias = None

    for first in range(0, z.m, step):
        own, count = slice(first, first + step), min(step, z.m - first)
        kept = block[:, :count]
        shared = *problem.operands, first, *matrix(kept), *rows.parts, shift, again
        problem.launch(kernel, "keep", *shared)
        rows.merge(first, count)
        weighed = weights, *matrix(weighed_a), weighed_ones
        problem.launch(kernel, "weigh", *shared, rows.out.row_state, *weighed)
        if needs.a or needs.scale:
            sums = multiply(problem, kept, problem.b.planes, transposed=False)
            outputs = rows_of(da, own), rows_of(dots, own)
            finish(problem, Unscaled(sums, weights=weights), z.a[own], *outputs)
        if weighed_a is not None:
            db = multiply(problem, kept, weighed_a[:, :count], transposed=True, onto=db)
        if weighed_ones is not None:
            dbias = multiply(problem, kept, weighed_ones[:, :count], transposed=True, onto=dbias)

    gradients = (
        da,
        None if db is None else db[0] if z.d == problem.width else add_up(problem, db[..., : z.d]),
        add_dots(problem, dots),
        None if dbias is None else add_up(problem, dbias[..., 0]),
    )
    return rows.out.rows, rows.out.argmax, rows.out.share, *gradients
