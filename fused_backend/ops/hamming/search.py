"""Reductions over all pairs: launches nearest.cu, topk.cu and within.cu of csrc/hamming.

Shapes that these do not suit go through the matrix, a bounded number of queries at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._grid import ceil_div
from fused_backend.ops._launch import entry
from fused_backend.ops.hamming import matrix, non_finite, packing, reference
from fused_backend.ops.hamming.operands import check_bounds, checked_queries, searched_dtype
from fused_backend.ops.hamming.pairing import Pairing

NEAREST = Kernel.of("hamming/nearest.cu")
WITHIN = Kernel.of("hamming/within.cu")
TOPK = {largest: Kernel.of("hamming/topk.cu", LARGEST=largest) for largest in (False, True)}

_MAX_K = 128  # as in csrc/hamming/ranking.cuh
_MAX_LENGTH = 2**16 - 32  # a distance between padded rows has 16 bits there
_MIN_COLUMNS = 64
_GROUP = 32  # entries in the smallest group of topk.cu
_MAX_DEPTH = 5

STORED_DISTANCES = 2**26  # at one time, on the way through the matrix
GROUP_COSTS = 2**25  # at one time, in topk.cu


def kernels(
    own: Kernel, a: Tensor, b: Tensor, by_difference: bool, k: int | None = None
) -> list[Kernel]:
    pairing, element = Pairing.of_search(a.shape, b.shape), torch.promote_types(a.dtype, b.dtype)
    stored, packed = _stored_dtype(a, b, by_difference), [packing.kernel(element), own]
    if by_difference:
        packed.append(non_finite.kernel(element, stored))
    may_go_either_way = pairing.is_symbolic or isinstance(k, torch.SymInt)
    if not may_go_either_way and _is_fused(pairing, k):
        return packed
    through_matrix = matrix.kernels(a.unsqueeze(-2), b.unsqueeze(-3), stored, by_difference)
    return through_matrix + (packed if may_go_either_way else [])


def nearest(
    a: Tensor, b: Tensor, largest: bool = False, by_difference: bool = False
) -> tuple[Tensor, ...]:
    shape, pairing = checked_queries(a, b, by_difference, 1), Pairing.of_search(a.shape, b.shape)
    dtype = searched_dtype(a, b, by_difference)
    if not _is_fused(pairing):
        reduce = functools.partial(reference.nearest, largest=largest)
        return _through_matrix(a, b, by_difference, reduce, shape, (dtype, torch.int64))
    distances, indices = (a.new_empty(shape, dtype=torch.int64) for _ in range(2))
    packer = packing.Packer(*pairing.arranged(a, b))
    search = entry(NEAREST, "search", packer.device)
    for piece in packer.pieces():
        results = (x.data_ptr() + 8 * piece.first_query for x in (distances, indices))
        search(*piece.pairs, *results, largest, piece.is_last)
    if by_difference:
        distances = _with_nans(packer, distances, indices, dtype, 1, largest, nan_wins=True)
    return distances, indices


def topk(
    a: Tensor,
    b: Tensor,
    k: int,
    largest: bool = False,
    sorted: bool = True,
    by_difference: bool = False,
) -> tuple[Tensor, ...]:
    shape = (*checked_queries(a, b, by_difference, k), k)
    pairing, dtype = Pairing.of_search(a.shape, b.shape), searched_dtype(a, b, by_difference)
    reduce = functools.partial(reference.topk, k=k, largest=largest, sorted=sorted)
    if not _is_fused(pairing, k):
        return _through_matrix(a, b, by_difference, reduce, shape, (dtype, torch.int64))
    distances, indices = (a.new_empty(shape, dtype=torch.int64) for _ in range(2))
    packer = packing.Packer(*pairing.arranged(a, b))
    depth = _group_depth(packer.columns_at_once, k)
    pitch = ceil_div(packer.columns_at_once, 8 * _GROUP << depth) * 8
    most_queries = min(max(GROUP_COSTS // pitch, 1), pairing.batches * pairing.rows)
    costs = a.new_empty(most_queries * pitch, dtype=torch.int16)
    search = entry(TOPK[largest], "search", packer.device)
    for piece in packer.pieces(most_queries):
        results = (x.data_ptr() + 8 * k * piece.first_query for x in (distances, indices))
        search(*piece.pairs, costs.data_ptr(), pitch, depth, *results, k)
    if by_difference:
        distances = _with_nans(packer, distances, indices, dtype, k, largest, nan_wins=largest)
    # These are the entries that torch.topk picks, by index. It now orders them as it would have.
    distances, order = reduce(distances)
    return distances, indices.gather(-1, order)


def within(a: Tensor, b: Tensor, low: Tensor, high: Tensor, by_difference: bool = False) -> Tensor:
    shape, pairing = checked_queries(a, b, by_difference), Pairing.of_search(a.shape, b.shape)
    check_bounds(a, low, high)
    if not _is_fused(pairing):
        (counts,) = _through_matrix(
            a, b, by_difference, lambda x: [reference.within(x, low, high)], shape, [torch.int64]
        )
        return counts
    counts, bounds = a.new_zeros(shape, dtype=torch.int64), (low.data_ptr(), high.data_ptr())
    packer = packing.Packer(*pairing.arranged(a, b))
    count = entry(WITHIN, "count", packer.device)
    for piece in packer.pieces():
        count(*piece.pairs, counts.data_ptr() + 8 * piece.first_query, *bounds)
    if by_difference:
        non_finite.redo("count", packer, searched_dtype(a, b, True), counts.data_ptr(), *bounds)
    return counts


def _is_fused(pairing: Pairing, k: int | None = None) -> bool:
    """The best k groups are measured twice, which pays if they are a small part of all."""
    if k is not None and not 0 < k <= min(_MAX_K, pairing.columns // (4 * _GROUP)):
        return False
    fits = pairing.columns >= _MIN_COLUMNS and pairing.length <= _MAX_LENGTH
    return fits and pairing.suits_packing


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
    results = (distances.data_ptr(), indices.data_ptr())
    non_finite.redo("search", packer, dtype, *results, k, largest, nan_wins)
    return distances.to(dtype).masked_fill_(distances < 0, torch.nan)


def _stored_dtype(a: Tensor, b: Tensor, by_difference: bool) -> torch.dtype:
    if by_difference or (isinstance(a.shape[-1], int) and a.shape[-1] >= 2**31 - 1):
        return searched_dtype(a, b, by_difference)
    return torch.int32


def _through_matrix(
    a: Tensor,
    b: Tensor,
    by_difference: bool,
    reduce: Callable[[Tensor], Sequence[Tensor]],
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
) -> tuple[Tensor, ...]:
    """What `reduce` makes of the distances [batches, rows, columns], in this shape."""
    pairing, stored = Pairing.of_search(a.shape, b.shape), _stored_dtype(a, b, by_difference)
    queries, entries = pairing.arranged(a, b)
    step = max(STORED_DISTANCES // max(pairing.batches * pairing.columns, 1), 1)
    parts = [
        reduce(matrix.count(some[:, :, None], entries[:, None], stored, by_difference))
        for some in queries.split(step, 1)
    ]
    results = (x[0] if len(x) == 1 else torch.cat(x, 1) for x in zip(*parts, strict=True))
    return tuple(x.to(dtype).view(shape) for x, dtype in zip(results, dtypes, strict=True))
