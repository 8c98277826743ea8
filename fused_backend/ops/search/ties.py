"""The gradient of a segment's best entry, which all equal ones share: launches csrc/search/ties.cu.

Padding makes whole segments tie, so it is a product with a stored piece of the scores' gradient.
"""

import functools
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fused_backend.formula.expr import as_number, call
from fused_backend.ops._library import define_gathered, first_order_only
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive.products import multiply_with_cublas
from fused_backend.ops.pairs.derive import score_gradient
from fused_backend.ops.pairs.job import Job, Operands, padded_width
from fused_backend.ops.plan import Plan, matrix
from fused_backend.ops.search import reference, segments
from fused_backend.ops.search.pieces import Pieces
from fused_backend.ops.search.query import JOB_SCHEMA, Query


@functools.lru_cache(maxsize=1024)
def _slopes(job: Job) -> Job:
    """A score's gradient. Its segment's best entry and a tie's share come as two further scores."""
    extended = Job(job.roles + "zz", job.results)
    _, best, share = extended.scores
    upstream = as_number(call("eq", job.results[0], best)) * share
    return Job(extended.roles, (score_gradient(extended, upstream),))


def _in_pieces(
    plan: Plan, out: dict[int, Tensor], product: Pieces, shares: Tensor, query: Query
) -> None:
    """`out` has that of a at 0, and that of b at 1. Forward's pieces give forward's bits."""
    a, b, shares, length = product.a, product.b, plan.dense(shares), len(product.b) // query.k
    cuts = [*segments.cuts(product, query)]
    is_summed = cuts[0][1].stop < query.k, cuts[0][0].stop < len(a)
    sums = {
        side: x.new_empty(x.shape, dtype=torch.float32) if is_summed[side] and x.itemsize < 4 else x
        for side, x in out.items()
    }
    for rows, own in cuts:
        columns, count = slice(own.start * length, own.stop * length), own.stop - own.start
        stored = a.new_empty((rows.stop - rows.start, padded_width(count * length)))
        plan.launch(
            product.kernel("ties"),
            "store_gradient",
            **product.product(rows, columns),
            shares=dict(numbers=shares[rows, own], stride=query.k, count=count, length=length),
            out=matrix((dz := stored[:, : count * length])[None]),
        )
        if 0 in sums:
            multiply_with_cublas(plan, dz, b[columns], sums[0][rows], False, own.start > 0)
        if 1 in sums:
            multiply_with_cublas(plan, dz.mT, a[rows], sums[1][columns], True, rows.start > 0)
    for side in (side for side, x in out.items() if sums[side] is not x):
        plan.call(Tensor.copy_, out[side], sums[side])


def _steps(
    plan: Plan, out: list[Tensor], given: Operands, shares: Tensor, tf32: bool, sides: list[int]
) -> None:
    job, query = given.job, Query(shares.shape[1], by_segments=True, counts_ties=True)
    if given.a.numel() and query.has_kernels(given.shape[1]):
        product = Pieces(plan, given, True, tf32, instead=_slopes(job))
        _in_pieces(plan, dict(zip(sides, out, strict=True)), product, shares, query)
    else:
        tensors = chain(*given.tensors.values())
        plan.compute(out, lambda x, *y: _reference(job.bind(y), x, tf32, sides), shares, *tensors)


def _reference(given: Operands, shares: Tensor, _: bool, sides: list[int]) -> list[Tensor]:
    found = reference.tied_gradients(given, _slopes(given.job), shares)
    return [found[side] for side in sides]


def _empty(given: Operands, _: Tensor, __: bool, sides: list[int]) -> list[Tensor]:
    operands = given.tensors[given.job.scores[0]]
    return [operands[side].new_empty(operands[side].shape) for side in sides]


# `shares` is [M, k, 2]: each segment's best entry, and the gradient of each entry that equals it.
_tied_gradients = define_gathered(
    f"_tied_gradients({JOB_SCHEMA}, Tensor shares, bool tf32, int[] sides) -> Tensor[]",
    lambda tensors, roles, formula, *others: (Job.parse(roles, formula).bind(tensors), *others),
    cpu=_reference,
    results=_empty,
    steps=_steps,
)


class TiedEntries(torch.autograd.Function):
    """Takes the job, a function that runs the search, and the tensors."""

    @staticmethod
    def forward(ctx: Any, job: Job, search: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        bests, counts = search()
        ctx.mark_non_differentiable(counts)
        ctx.save_for_backward(bests, counts, *tensors)
        ctx.job, ctx.tf32 = job, matmul_allows_tf32()
        return bests, counts

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        job, (bests, counts, *tensors) = ctx.job, ctx.saved_tensors
        first = 2 + job.roles.index("z")  # Each input before the score has one tensor.
        sides = [side for side in range(2) if ctx.needs_input_grad[first + side]]
        shares = torch.stack([bests, grad / counts], 2)
        made = _tied_gradients(tensors, job.roles, job.formula, shares, ctx.tf32, sides)
        found = {first + side: x for side, x in zip(sides, made, strict=True)}
        return tuple(map(found.get, range(2 + len(tensors))))
