"""The backward of `amax` and `amin` over segments: launches csrc/search/ties.cu.

All entries that tie for the best of a segment split its gradient equally. Padding can make whole
segments tie, so the entries' gradient is stored densely, a piece at a time, and multiplied in
GEMMs. A flag on the device skips each piece in which that gradient is zero.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.formula.expr import Expr
from fused_backend.ops._autograd import first_order_only
from fused_backend.ops._library import define_gathered
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive.arguments import as_operand, new_planes
from fused_backend.ops.contrastive.partition import product_cut
from fused_backend.ops.contrastive.products import launch_product
from fused_backend.ops.pairs.derive import entry_gradient, shared_among_ties
from fused_backend.ops.pairs.job import Job, Operands, padded_width
from fused_backend.ops.plan import Plan, matrix
from fused_backend.ops.search import reference, segments
from fused_backend.ops.search.pieces import Pieces
from fused_backend.ops.search.query import JOB_SCHEMA, Query


class _Request(NamedTuple):
    """Asks for the products of dz [M, N], the per-entry gradient, with each of `factors`."""

    given: Operands
    slopes: Job  # the formula of dz
    tie_gradients: (
        Tensor  # [M, k, 2]: each segment's best entry, and the gradient of each that equals it
    )
    factors: Sequence[Tensor]
    sides: Sequence[int]  # 0 for `dz @ factor`, and 1 for `dz.T @ factor`


@functools.lru_cache(maxsize=1024)
def slopes_of(job: Job, x: Expr) -> Job | None:
    """The formula of each entry's contribution to the gradient of `x`, or None if it has none.

    It has two further inputs, which are passed as if they were scores: the best entry of the
    segment, and the gradient of each entry that ties for it.
    """
    extended = Job(job.roles + "zz", job.results)
    _, best, gradient_of_a_tie = extended.scores
    gradient = entry_gradient(
        extended, x, shared_among_ties(job.results[0], best, gradient_of_a_tie)
    )
    return Job(extended.roles, (gradient,)) if gradient else None


def _in_pieces(plan: Plan, out: list[Tensor], asked: _Request, product: Pieces) -> None:
    """Uses the same pieces as forward, so that the recomputed entries have the same bits."""
    tie_gradients, variant, shape = (
        plan.dense(asked.tie_gradients),
        product.variant,
        asked.given.shape,
    )
    length = shape[1] // (k := tie_gradients.shape[1])
    cuts = [*segments.cuts(product, Query(k, by_segments=True, counts_ties=True))]
    plan.call(Tensor.zero_, flags := tie_gradients.new_empty((len(cuts), 2), dtype=torch.int32))
    wide = tie_gradients.new_empty((), dtype=torch.int32) if variant.split else None
    if wide is not None:
        plan.call(Tensor.fill_, wide, 1)
    planes = [as_operand(plan, variant, x, None, wide).planes for x in asked.factors]
    first, sums = (cuts[0][0].stop, cuts[0][1].stop * length), list[Tensor]()
    for total, side in zip(out, asked.sides, strict=True):
        sizes = shape[side], total.shape[1], first[1 - side]
        parts = product_cut(variant, *sizes, plan.multiprocessors).parts
        sums.append(total.new_empty((parts if first[side] == shape[side] else 1, *total.shape)))
        plan.call(Tensor.zero_, sums[-1])
    for number, (rows, own) in enumerate(cuts):
        spans, count = (rows, slice(own.start * length, own.stop * length)), own.stop - own.start
        stored = new_planes(product.a, rows.stop - rows.start, padded_width(count * length))
        plan.launch(
            product.kernel("ties"),
            "store_gradient",
            **product.product(*spans),
            tie_gradients=dict(
                numbers=tie_gradients[rows, own], stride=k, count=count, length=length
            ),
            out=matrix(dz := stored[..., : count * length]),
            flags=flags[number],
        )
        for total, factor, side in zip(sums, planes, asked.sides, strict=True):
            operands = dz, bool(side), factor[:, spans[1 - side]], total[:, spans[side]]
            launch_product(plan, variant, *operands, True, wide, only_if=flags[number, 1:])
    for parts_of_total, total in zip(sums, out, strict=True):
        plan.add_up(parts_of_total, into=total)


def _steps(plan: Plan, out: list[Tensor], asked: _Request, tf32: bool) -> None:
    given, slopes, tie_gradients, factors, sides = asked
    if given.a.numel() and Query(tie_gradients.shape[1], by_segments=True).has_kernels(
        given.shape[1]
    ):
        _in_pieces(plan, out, asked, Pieces(plan, given, True, tf32, instead=slopes))
        return

    def plainly(tie_gradients: Tensor, *rest: Tensor) -> list[Tensor]:
        own = given.job.bind(rest[len(sides) :])
        return reference.tied_products(own, slopes, tie_gradients, rest[: len(sides)], sides)

    plan.compute(out, plainly, tie_gradients, *factors, *chain(*given.tensors.values()))


def _gathered(tensors: list[Tensor], roles: str, formula: str, slopes: str, *rest: Any) -> Any:
    given = Job.parse(roles, formula).bind(tensors)
    return _Request(given, Job.parse(roles + "zz", slopes), *rest[:-1]), rest[-1]


# Computes the products that `_Request` describes, in float32, with their widths rounded up to a
# multiple of eight.
_tied_products = define_gathered(
    f"_tied_products({JOB_SCHEMA}, str slopes, Tensor tie_gradients, Tensor[] factors, int[] sides,"
    " bool tf32) -> Tensor[]",
    _gathered,
    cpu=lambda asked, _: reference.tied_products(*asked),
    results=lambda asked, _: reference.empty_products(asked.given, asked.factors, asked.sides),
    steps=_steps,
)


class _Wanted(NamedTuple):
    """One tensor's gradient, as the product of dz (transposed if `side` is 1) and `factor`.

    For a vector or a scalar, the factor is a column of ones.
    """

    position: int  # the index among the op's tensors
    side: int
    factor: Tensor


def _wanted(given: Operands, trained: Sequence[bool]) -> Iterator[tuple[Expr, _Wanted]]:
    slots = ((x, side) for x, own in given.tensors.items() for side in range(len(own)))
    for position, (x, side) in enumerate(slots):
        if trained[position] and x in given.job.scores:
            yield x, _Wanted(position, side, given.tensors[x][1 - side])
        elif trained[position]:
            side = int(given.job.inputs[x] == "c")
            yield x, _Wanted(position, side, given.a.new_ones(given.shape[1 - side], 1))


class TiedEntries(torch.autograd.Function):
    """Attaches the gradient of `amax` or `amin` to `ties`, the best entries and their counts."""

    @staticmethod
    def forward(ctx: Any, job: Job, ties: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(ties, *tensors)
        ctx.job, ctx.tf32 = job, matmul_allows_tf32()
        return ties.clone()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        job, (ties, *tensors) = ctx.job, ctx.saved_tensors
        tie_gradients = torch.stack([ties[..., 0], grad[..., 0] / ties[..., 1]], 2)
        # Inputs with the same dz, such as a score and its bias, share one call.
        by_slopes: dict[str, list[_Wanted]] = {}
        for x, wanted in _wanted(job.bind(tensors), ctx.needs_input_grad[2:]):
            if slopes := slopes_of(job, x):
                by_slopes.setdefault(slopes.formula, []).append(wanted)
        found: dict[int, Tensor] = {}
        for formula, group in by_slopes.items():
            asked = formula, tie_gradients, [x.factor for x in group], [x.side for x in group]
            made = _tied_products(tensors, job.roles, job.formula, *asked, ctx.tf32)
            for (position, _, factor), sums in zip(group, made, strict=True):
                like, own = tensors[position], sums[:, : factor.shape[1]]
                found[position] = (own.reshape(like.shape) if like.ndim else own.sum()).to(like)
        return None, None, *map(found.get, range(len(tensors)))
