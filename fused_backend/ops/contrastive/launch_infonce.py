"""InfoNCE without gradients on a GPU, as one call into infonce.cu."""

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive import kernels, partition, reference
from fused_backend.ops.contrastive.arguments import check_rows, new_planes, strided
from fused_backend.ops.plan import Plan, matrix


def infonce(
    plan: Plan, out: Tensor, query: Tensor, positive: Tensor, negatives: Tensor, *numbers: float
) -> None:
    (m, d), n = query.shape, len(negatives)
    if m == 0 or n == 0:
        plan.compute(
            [out], lambda *x: [reference.infonce(*x)], query, positive, negatives, *numbers
        )
        return
    check_rows(m, n)
    tf32 = query.dtype == torch.float32 and plan.asks(matmul_allows_tf32)
    variant, kernel = kernels.infonce(query.dtype, d, plan.is_for_hopper, tf32)
    if variant.stream_width:
        rows, parts = m, partition.stream_parts(variant, m, n, plan.multiprocessors)
    else:
        rows, parts = partition.statistics_rows(variant, m, n), ceil_div(n, variant.tile.width)
    (temperature, eps, positive_eps), width = map(float, numbers), round_up(max(d, 1), 8)
    plan.launch(
        kernel,
        "infonce",
        in_=dict(query=strided(query), positive=strided(positive), negatives=strided(negatives)),
        d=d,
        temperature=temperature,
        eps=eps,
        positive_eps=positive_eps,
        a=matrix(new_planes(query, m, width)),
        b=matrix(new_planes(query, n, width)),
        block_rows=rows,
        parts=parts,
        sums=out.new_empty((parts, rows, 2)),
        losses=out.new_empty(m),
        finished=out.new_empty((), dtype=torch.int32),
        mean=out,
    )
