"""A summed cross-entropy and its gradients in one pass on a GPU: see early.cu."""

import torch
from torch import Tensor

from fused_backend.ops._launch import pointer
from fused_backend.ops.contrastive import kernels, reference
from fused_backend.ops.contrastive.arguments import Problem, matrix
from fused_backend.ops.contrastive.kernels import Variant, ceil_div
from fused_backend.ops.contrastive.launch_forward import RowParts
from fused_backend.ops.contrastive.logits import Logits, Needs, Wanted, empty_forward
from fused_backend.ops.contrastive.products import Unscaled, finish, multiply, rows_of


def early(z: Logits, wanted: Wanted, needs: Needs) -> list[Tensor]:
    """The rows' losses, the argmax, and the float32 gradients of the losses' sum."""
    if z.m == 0 or z.n == 0:
        return reference.early(z, wanted, needs)
    problem, out = Problem(z, Variant.forward(z, wanted)), empty_forward(z, wanted)
    kernel = kernels.tiled("early", problem.variant)
    step = kernels.gradient_rows(problem.variant, z.m, z.n, z.d)
    parts = RowParts(problem, ceil_div(z.n, problem.variant.tile.width), step)
    block, shift, weights = problem.new_block(step), z.new(step), z.new(step)
    again = z.new(1, dtype=torch.int32)
    weighed_a = problem.new_planes(step, problem.width) if needs.b else None
    weighed_ones = problem.new_planes(step, 8) if needs.bias else None
    da = z.new(z.m, z.d) if needs.a else None
    dots = z.new(z.m) if needs.scale else None
    db = dbias = None

    for first in range(0, z.m, step):
        rows, count = slice(first, first + step), min(step, z.m - first)
        kept = block[:, :count]
        shared = *problem.operands, first, *matrix(kept), *parts.flat, *map(pointer, (shift, again))
        problem.entry(kernel, "keep")(*shared)
        parts.merge(first, count, wanted, out)
        problem.entry(kernel, "weigh")(
            *(*shared, pointer(out.row_state)),
            *(pointer(weights), *matrix(weighed_a), pointer(weighed_ones)),
        )
        if needs.a or needs.scale:
            own = multiply(problem, kept, problem.b.planes, transposed=False)
            outputs = rows_of(da, rows), rows_of(dots, rows)
            finish(problem, Unscaled(own, weights=weights), z.a[rows], *outputs)
            del own
        if weighed_a is not None:
            db = multiply(problem, kept, weighed_a[:, :count], transposed=True, onto=db)
        if weighed_ones is not None:
            dbias = multiply(problem, kept, weighed_ones[:, :count], transposed=True, onto=dbias)

    gradients = (
        da,
        None if db is None else (db[0] if len(db) == 1 else db.sum(0))[:, : z.d].contiguous(),
        None if dots is None else dots.sum(),
        None if dbias is None else dbias[..., 0].sum(0),
    )
    return [out.rows, out.argmax, *(z.new(0) if g is None else g for g in gradients)]
