"""Reductions over all pairs: launches nearest.cu, topk.cu and within.cu of csrc/hamming.

For shapes that these do not suit, the distance matrix is stored and then reduced, for a bounded
number of queries at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fused_backend.build import constant
from fused_backend.ops._grid import ceil_div
from fused_backend.ops._ranking import INDEX_LIMIT, MOST_K, Best, select
from fused_backend.ops.hamming import matrix, packing, reference
from fused_backend.ops.hamming.operands import Rule, searched_dtype
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.plan import Plan, by_size

_MAX_LENGTH = constant("hamming/format.cuh", "kMaxDistance") // 32 * 32  # rows are padded to words
_LEAST_DEPTH = constant("hamming/topk.cu", "kLeastGroupBits")  # a group has 2^depth entries
_MIN_COLUMNS = 64
_MAX_DEPTH = 10

STORED_DISTANCES = 2**26  # the limit on distances in memory at once, if the matrix is stored
GROUP_DISTANCES = 2**24  # the same limit for a top-k's group bests and recomputed distances


def nearest(
    plan: Plan, out: Sequence[Tensor], a: Tensor, b: Tensor, largest: bool, rule: Rule
) -> None:
    if not (packer := _packer(plan, a, b, rule)):
        _through_matrix(plan, out, a, b, rule, partial(reference.nearest, largest=largest))
        return
    values, shaped_indices = out
    indices = shaped_indices.view(-1)
    distances = indices.new_empty(len(indices))
    for piece in packer.pieces():
        found = dict(distances=distances[piece.first_query :], indices=indices[piece.first_query :])
        flags = dict(largest=largest, is_last=piece.is_last)
        plan.launch(packer.sweeping("nearest"), "search", pairs=piece.pairs, **found, **flags)
    plan.move(distances, into=values)
    if rule.by_difference:
        _redo_with_nans(packer, *out, k=1, largest=largest, nan_wins=True, by_index=False)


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
    # Given the best k entries in index order, `torch.topk` sorts them, ties included, as it would
    # have among all entries.
    best, indices = _top_by_groups(packer, out, rule, largest, by_index=True)

    def arrange(*tensors: Tensor) -> None:
        best, indices, distances, columns = tensors
        ordered = best.topk(k, largest=largest, sorted=sorted)
        distances.copy_(ordered.values)
        torch.gather(indices, -1, ordered.indices, out=columns)

    plan.call(arrange, best, indices, *(x.view(-1, k) for x in out))


def ranking(
    plan: Plan, out: Sequence[Tensor], a: Tensor, b: Tensor, k: int, largest: bool, rule: Rule
) -> None:
    values, _ = out
    if packer := _packer(plan, a, b, rule, k):
        found = _top_by_groups(packer, out, rule, largest, by_index=False)
        for made, target in zip(found, out, strict=True):
            plan.move(made, into=target)
    elif rule.positions(a) <= 2**24 and k and values.numel():  # so that float32 holds the distances
        for distances, own in _blocks(plan, out, a, b, rule, torch.float32):
            found = _in_float32(*own)
            select(plan, distances.view(-1, distances.shape[-1]), largest, found)
            for made, target in zip(found, own, strict=True):
                plan.call(Tensor.copy_, target, made.view(target.shape))
    else:
        _through_matrix(plan, out, a, b, rule, partial(reference.ranking, k=k, largest=largest))


def _in_float32(values: Tensor, indices: Tensor) -> list[Tensor]:
    """Uninitialised float32 distances and indices like these, with one row for each query."""
    shape = values.numel() // values.shape[-1], values.shape[-1]
    return [values.new_empty(shape, dtype=torch.float32), indices.new_empty(shape)]


def _top_by_groups(
    packer: packing.Packer, out: Sequence[Tensor], rule: Rule, largest: bool, by_index: bool
) -> list[Tensor]:
    values, _ = found = _in_float32(*out)
    plan, k = packer.plan, values.shape[1]
    kernel, depth = (
        packer.sweeping("topk", LARGEST=largest),
        _group_depth(packer.columns_at_once, k),
    )
    each_query = ceil_div(packer.columns_at_once, 2**depth) + (k << depth)
    lists: dict[int, Best] = {}
    for piece in packer.pieces(max(GROUP_DISTANCES // each_query, 1)):
        pairs, first = piece.pairs, piece.first_column
        best = lists.setdefault(piece.first_query, Best(plan, k, largest))
        queries, count = pairs["batches"] * pairs["rows"], ceil_div(pairs["columns"], 2**depth)
        bests = values.new_empty((queries, count))
        scanned = dict(bests=bests, stride=count, depth=depth - _LEAST_DEPTH)
        plan.launch(kernel, "scan", pairs=pairs, groups=scanned)
        groups, distances = best.best_groups(bests, depth)
        measured = dict(groups=groups.struct, distances=distances, count=distances.shape[1])
        plan.launch(kernel, "measure", pairs=pairs, **measured)
        into = [x[piece.first_query :] if piece.is_last else None for x in found]
        best.add(distances, pairs["columns"], first, groups, into, by_index)
    if rule.by_difference:
        _redo_with_nans(packer, *found, k=k, largest=largest, nan_wins=False, by_index=by_index)
    return found


def within(
    plan: Plan, out: Tensor, a: Tensor, b: Tensor, low: Tensor, high: Tensor, rule: Rule
) -> None:
    if not (packer := _packer(plan, a, b, rule)):
        _through_matrix(plan, [out], a, b, rule, lambda *x: [reference.within(*x)], low, high)
        return
    plan.call(Tensor.zero_, counts := out.view(-1))
    for piece in packer.pieces():
        tally = dict(counts=counts[piece.first_query :], low=low, high=high)
        plan.launch(packer.sweeping("within"), "count", pairs=piece.pairs, tally=tally)
    if rule.by_difference:
        dtype = searched_dtype(a, b, rule)
        packer.redo_non_finite("count", dtype, counts=counts, low=low, high=high)


def _packer(
    plan: Plan, a: Tensor, b: Tensor, rule: Rule, k: int | None = None
) -> packing.Packer | None:
    """A packer for the operands, or None if the search must store the distance matrix."""
    pairing = Pairing.of_search(a.shape, b.shape)
    fits = rule.positions(a) <= _MAX_LENGTH and pairing.columns < INDEX_LIMIT
    if not (pairing.can_be_packed and fits) or k == 0:
        return None
    # A top-k computes the distances in the best k groups twice, which pays only if those groups are
    # a small fraction of all entries.
    has_few = k is None or k <= min(MOST_K, pairing.columns >> _LEAST_DEPTH + 2)
    pays = has_few and pairing.columns >= _MIN_COLUMNS and pairing.suits_packing
    return (
        packing.Packer(plan, *pairing.arranged(a, b), rule) if by_size("searching", pays) else None
    )


def _group_depth(columns: int, k: int) -> int:
    """The log2 of a top-k's group size. It balances the number of groups to select from against the
    number of entries in the best k groups, which are computed again.
    """
    size = math.sqrt(columns / k) / 2
    return min(max(round(math.log2(size)), _LEAST_DEPTH), _MAX_DEPTH)


def _redo_with_nans(
    packer: packing.Packer, distances: Tensor, indices: Tensor, **query: int
) -> None:
    search = dict(distances=distances, indices=indices, **query)
    packer.redo_non_finite("search", distances.dtype, search=search)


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
    """Yields the distance matrix for one block of queries at a time, and their part of `out`."""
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
