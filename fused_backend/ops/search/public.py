"""The ops of a search, and their autograd."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.ops._autograd import first_order_only, needs_grad
from fused_backend.ops._checks import check_floats
from fused_backend.ops._library import define_gathered, define_public, define_raw, public_op
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.pairs.checks import check_tensors
from fused_backend.ops.pairs.job import Job, Operands
from fused_backend.ops.plan import Pass, Plan
from fused_backend.ops.search import gradient, reference, segments, ties, top
from fused_backend.ops.search.pieces import Pieces
from fused_backend.ops.search.query import JOB_SCHEMA, QUERY_SCHEMA, Query


def _steps(plan: Plan, out: Sequence[Tensor], given: Operands, tf32: bool, query: Query) -> None:
    job, (m, n) = given.job, given.shape
    if m and query.has_kernels(n):
        query = query._replace(gives_scores=query.gives_scores and job.results[0] not in job.scores)
        search = segments.search if query.by_segments else top.search
        search(plan, out, Pieces(plan, given, query.largest, tf32), query)
    else:
        tensors = chain(*given.tensors.values())
        plan.compute(out, lambda *x: reference.search(job.bind(x), query), *tensors)


_search = define_gathered(
    f"_search({JOB_SCHEMA}, bool tf32, {QUERY_SCHEMA}) -> Tensor[]",
    lambda tensors, roles, formula, tf32, *query: (
        Job.parse(roles, formula).bind(tensors),
        tf32,
        Query(*query),
    ),
    cpu=lambda given, _, query: reference.search(given, query),
    results=lambda given, _, query: query.empty_results(given),
    steps=_steps,
)

_gradient = define_raw(
    "_chosen_gradient(Tensor weights, Tensor columns, Tensor a, Tensor b, bool of_b,"
    " bool by_segments) -> Tensor",
    cpu=lambda *args: reference.gradient(*args[:-1]),
    cuda=Pass(
        lambda _, __, a, b, of_b, ___: a.new_empty((b if of_b else a).shape),
        gradient.add_chosen_rows,
    ),
)


class _ChosenScores(torch.autograd.Function):
    """Runs `search()`, and propagates the gradient of the scores that it chose to a and b."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, search: Any, by_segments: bool
    ) -> tuple[Tensor, ...]:
        (scores, columns, *ties), ctx.by_segments = search(), by_segments
        ctx.mark_non_differentiable(columns, *ties)
        ctx.save_for_backward(columns, a, b)
        return scores, columns, *ties

    @staticmethod
    @first_order_only
    def backward(ctx: Any, weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        for_a, for_b = (
            _gradient(weights, *saved, of_b, ctx.by_segments)
            if ctx.needs_input_grad[of_b]
            else None
            for of_b in (False, True)
        )
        return for_a, for_b, None, None


def _search_pairs(tensors: list[Tensor], roles: str, formula: str, *asked: Any) -> list[Tensor]:
    job, query = Job.parse(roles, formula), Query(*asked)
    check_tensors("_search_pairs", job, tensors)
    a, b = (given := job.bind(tensors)).tensors[job.scores[0]]
    n, k = b.shape[0], query.k
    check_value(k >= 0, lambda: f"k must not be negative, but is {k}")
    check_value(k <= n, lambda: f"b has {n} rows, too few to pick {k}")
    if query.by_segments:
        check_value(n % torch.sym_max(k, 1) == 0, lambda: f"{n} rows are not {k} equal segments")
    if query.counts_ties and needs_grad(
        *(given.tensors[x][0] for x, role in job.inputs.items() if role == "t")
    ):
        raise ValueError("_search_pairs: ties cannot share their gradient with a matrix")

    def search() -> Sequence[Tensor]:
        return _search([x.detach() for x in tensors], roles, formula, matmul_allows_tf32(), *query)

    is_trained = query.gives_scores and needs_grad(a, b)
    found = [*(_ChosenScores.apply(a, b, search, query.by_segments) if is_trained else search())]
    if query.counts_ties and needs_grad(*tensors):
        scores, indices, tied = found
        return [scores, indices, ties.TiedEntries.apply(job, tied, *tensors)]
    return found


# The formula has the form `results(entry)`, and `Query.empty_results` describes the results. With
# `gives_scores`, the returned scores pass their gradient to a and b. With `counts_ties`, the best
# entries in the third result pass theirs to all inputs, split among ties as in `amax`. That takes
# full GEMMs, unless the gradient is zero.
SEARCH_PAIRS = define_public(
    f"_search_pairs({JOB_SCHEMA}, {QUERY_SCHEMA}=False) -> Tensor[]", _search_pairs
)


def _with_gradient(
    scores: Tensor, columns: Tensor, a: Tensor, b: Tensor, by_segments: bool
) -> Tensor:
    return _ChosenScores.apply(a, b, lambda: (scores.clone(), columns.clone()), by_segments)[0]


# Attaches the gradient to scores `(a @ b.T).gather(1, columns)` that another op has computed.
CHOSEN_SCORES = define_public(
    "_chosen_scores(Tensor scores, Tensor columns, Tensor a, Tensor b, bool by_segments) -> Tensor",
    _with_gradient,
)


@public_op
def similarity_topk(a: Tensor, b: Tensor, k: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """`(a @ b.T).topk(k, largest=largest)` for `a` [..., D] and `b` [N, D], without that product.

    Equal products come in the order of their indices. The values have a gradient, and the dtype of
    `a` even under autocast.
    """
    check_floats("similarity_topk", None, a=a, b=b)
    if a.dtype != b.dtype:
        raise TypeError(f"similarity_topk: a is {a.dtype}, but b is {b.dtype}")
    check_value(
        a.ndim > 0 and b.ndim == 2 and a.shape[-1] == b.shape[1],
        lambda: f"similarity_topk: a must be [..., D] and b [N, D], not {[*a.shape]}, {[*b.shape]}",
    )
    query = Query(k, largest=largest, gives_scores=needs_grad(a, b))
    values, indices = _search_pairs([a[None].flatten(0, -2), b], "z", "results(x2)", *query)
    return values.to(a.dtype).view(*a.shape[:-1], k), indices.view(*a.shape[:-1], k)
