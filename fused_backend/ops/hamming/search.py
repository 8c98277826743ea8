"""Reductions over all pairs: launches nearest.cu, topk.cu and within.cu of csrc/hamming.

Shapes that these do not suit go through the matrix, a bounded number of queries at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops.hamming import matrix, packing, reference
from fused_backend.ops.hamming.operands import Rule, searched_dtype
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.plan import Plan, by_size
from fused_backend.ops.search import top

NEAREST = Kernel.of("hamming/nearest.cu")
WITHIN = Kernel.of("hamming/within.cu")
TOPK = {largest: Kernel.of("hamming/topk.cu", LARGEST=largest) for largest in (False, True)}

_MAX_K = constant("hamming/ranking.cuh", "kMaxK")
_MAX_LENGTH = constant("hamming/ranking.cuh", "kMaxDistance") // 32 * 32  # rows are padded to words
_GROUP = 2 ** constant("hamming/topk.cu", "kLeastGroupBits")  # entries in the smallest group
_COSTS_AT_ONCE = constant("hamming/topk.cu", "kCostsAtOnce")
_MIN_COLUMNS = 64
_MAX_DEPTH = 5

STORED_DISTANCES = 2**26  # at one time, on the way through the matrix
GROUP_COSTS = 2**25  # at one time, in topk.cu


def nearest(
    plan: Plan, out: Sequence[Tensor], a: Tensor, b: Tensor, largest: bool, rule: Rule
) -> None:
    if not (packer := _packer(plan, a, b, rule)):
        _through_matrix(plan, out, a, b, rule, partial(reference.nearest, largest=largest))
        return
    indices = out[1].view(-1)
    distances = indices.new_empty(len(indices))
    for piece in packer.pieces():
        found = dict(distances=distances[piece.first_query :], indices=indices[piece.first_query :])
        plan.launch(
            NEAREST, "search", pairs=piece.pairs, **found, largest=largest, is_last=piece.is_last
        )
    if rule.by_difference:
        distances = _with_nans(packer, distances, indices, out[0].dtype, 1, largest, nan_wins=True)
    plan.move(distances, into=out[0])


def topk(
    plan: Plan,
    out: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    k: int,
    largest: bool,
    sorted: bool,
    rule: Rule,
) -> None:
    if not (packer := _packer(plan, a, b, rule, k)):
        reduce = partial(reference.topk, k=k, largest=largest, sorted=sorted)
        _through_matrix(plan, out, a, b, rule, reduce)
        return
    _top_by_groups(
        packer, out, rule, largest, partial(torch.topk, k=k, largest=largest, sorted=sorted)
    )


def ranking(
    plan: Plan, out: Sequence[Tensor], a: Tensor, b: Tensor, k: int, largest: bool, rule: Rule
) -> None:
    if packer := _packer(plan, a, b, rule, k):
        _top_by_groups(
            packer, out, rule, largest, partial(torch.sort, stable=True, descending=largest)
        )
    elif by_size("selects", 0 < k <= top.MOST_K and _fits_float32(a, b, rule)):
        for distances, (best, indices) in _blocks(plan, out, a, b, rule, torch.float32):
            numbers, columns = (
                x.new_empty((x.numel() // k, k)) for x in (distances[..., :k], indices)
            )
            found = dict(k=k, largest=largest, lists=None, numbers=numbers, indices=columns)
            top.select(plan, distances.view(-1, distances.shape[-1]), distances.shape[-1], found)
            plan.call(Tensor.copy_, best, numbers.view(best.shape))
            plan.call(Tensor.copy_, indices, columns.view(best.shape))
    else:
        _through_matrix(plan, out, a, b, rule, partial(reference.ranking, k=k, largest=largest))


def _fits_float32(a: Tensor, b: Tensor, rule: Rule) -> bool:
    """For select.cu, which also needs some rows, and indices of 31 bits."""
    return rule.positions(a) <= 2**24 and 0 < b.shape[-2] < 2**30 and a.numel() * b.numel() > 0


def _top_by_groups(
    packer: packing.Packer,
    out: Sequence[Tensor],
    rule: Rule,
    largest: bool,
    sort: Callable[..., object],
) -> None:
    """The kernel gives the best entries in the order of their indices. `sort` then orders them."""
    plan, k = packer.plan, out[0].shape[-1]
    best, best_indices = (x.view(-1, k) for x in out)
    distances, indices, order = (best_indices.new_empty(best.shape) for _ in range(3))
    depth = _group_depth(packer.columns_at_once, k)
    pitch = round_up(ceil_div(packer.columns_at_once, _GROUP << depth), _COSTS_AT_ONCE)
    most_queries = min(max(GROUP_COSTS // pitch, 1), len(best))
    costs = best.new_empty(most_queries * pitch, dtype=torch.int16)
    groups = dict(costs=costs, pitch=pitch, depth=depth)
    for piece in packer.pieces(most_queries):
        found = dict(distances=distances[piece.first_query :], indices=indices[piece.first_query :])
        plan.launch(TOPK[largest], "search", pairs=piece.pairs, groups=groups, **found, k=k)
    if rule.by_difference:
        distances = _with_nans(packer, distances, indices, best.dtype, k, largest, nan_wins=largest)

    def arrange(*tensors: Tensor) -> None:
        distances, indices, order, best, best_indices = tensors
        sort(distances, out=(best, order))
        torch.gather(indices, -1, order, out=best_indices)

    plan.call(arrange, distances, indices, order, best, best_indices)


def within(
    plan: Plan, out: Tensor, a: Tensor, b: Tensor, low: Tensor, high: Tensor, rule: Rule
) -> None:
    if not (packer := _packer(plan, a, b, rule)):
        _through_matrix(plan, [out], a, b, rule, lambda *x: [reference.within(*x)], low, high)
        return
    plan.call(Tensor.zero_, counts := out.view(-1))
    for piece in packer.pieces():
        tally = dict(counts=counts[piece.first_query :], low=low, high=high)
        plan.launch(WITHIN, "count", pairs=piece.pairs, tally=tally)
    if rule.by_difference:
        dtype = searched_dtype(a, b, rule)
        packer.redo_non_finite("count", dtype, counts=counts, low=low, high=high)


def _packer(
    plan: Plan, a: Tensor, b: Tensor, rule: Rule, k: int | None = None
) -> packing.Packer | None:
    """None where the search has to go through the matrix."""
    pairing = Pairing.of_search(a.shape, b.shape)
    if not pairing.can_be_packed or rule.positions(a) > _MAX_LENGTH or k == 0:
        return None
    # The best k groups are measured twice, which pays if they are a small part of all.
    has_few = k is None or k <= min(_MAX_K, pairing.columns // (4 * _GROUP))
    pays = has_few and pairing.columns >= _MIN_COLUMNS and pairing.suits_packing
    return (
        packing.Packer(plan, *pairing.arranged(a, b), rule) if by_size("searching", pays) else None
    )


def _group_depth(columns: int, k: int) -> int:
    """Balances the number of groups with the number of entries in the best k."""
    size = math.sqrt(columns / k) / 2
    return min(max(round(math.log2(size / _GROUP)), 0), _MAX_DEPTH)


def _with_nans(
    packer: packing.Packer,
    distances: Tensor,
    indices: Tensor,
    dtype: torch.dtype,
    k: int,
    largest: bool,
    nan_wins: bool,
) -> Tensor:
    found = dict(distances=distances, indices=indices)
    packer.redo_non_finite("search", dtype, **found, k=k, largest=largest, nan_wins=nan_wins)
    packer.plan.call(_mark_nans, floats := distances.to(dtype), distances)
    return floats


def _mark_nans(floats: Tensor, distances: Tensor) -> None:
    floats.masked_fill_(distances < 0, torch.nan)


def _through_matrix(
    plan: Plan,
    out: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    rule: Rule,
    reduce: Callable[..., Sequence[Tensor]],
    *others: Tensor,
) -> None:
    """Fills `out` with `reduce(distances, *others)`, for distances [batches, rows, columns]."""
    is_wide = rule.by_difference or rule.positions(a) >= 2**31 - 1
    dtype = searched_dtype(a, b, rule) if is_wide else torch.int32
    for distances, own in _blocks(plan, out, a, b, rule, dtype):
        plan.compute(own, reduce, distances, *others)


def _blocks(
    plan: Plan, out: Sequence[Tensor], a: Tensor, b: Tensor, rule: Rule, dtype: torch.dtype
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """The distances of some queries, and their part of `out`."""
    pairing = Pairing.of_search(a.shape, b.shape)
    (queries, entries), (batches, rows) = pairing.arranged(a, b), (pairing.batches, pairing.rows)
    each = out[0].shape[max(a.ndim, b.ndim) - 1 :]  # the shape of one query's results
    out = [x.view(batches, rows, *each) for x in out]
    step = max(STORED_DISTANCES // max(batches * pairing.columns, 1), 1)
    for first in range(0, rows, step):
        some = queries[:, first : first + step]
        distances = a.new_empty((*some.shape[:2], pairing.columns), dtype=dtype)
        matrix.count(plan, distances, some[:, :, None], entries[:, None], rule)
        yield distances, [x[:, first : first + step] for x in out]
