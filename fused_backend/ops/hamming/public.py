"""The schemas of the Hamming ops, and the results that they have."""

import torch
from torch import Tensor

from fused_backend.ops._library import define_raw
from fused_backend.ops.hamming import matrix, reference, search
from fused_backend.ops.hamming.operands import (
    check_bounds,
    checked_queries,
    checked_shape,
    searched_dtype,
)
from fused_backend.ops.plan import Pass


def _empty_counts(a: Tensor, b: Tensor, dtype: torch.dtype | None, by_difference: bool) -> Tensor:
    dtype = dtype or torch.int64
    return a.new_empty(checked_shape(a, b, dtype, by_difference), dtype=dtype)


def _cpu_distance(a: Tensor, b: Tensor, dtype: torch.dtype | None, by_difference: bool) -> Tensor:
    counts = _empty_counts(a, b, dtype, by_difference)
    return counts.copy_(reference.distance(a, b, counts.dtype, by_difference))


HAMMING_DISTANCE = define_raw(
    "hamming_distance(Tensor a, Tensor b, ScalarType? dtype=None, bool by_difference=False)"
    " -> Tensor",
    cpu=_cpu_distance,
    cuda=Pass(
        _empty_counts,
        lambda plan, out, a, b, _, by_difference: matrix.count(plan, out, a, b, by_difference),
    ),
    is_public=True,
)


def _empty_nearest(a: Tensor, b: Tensor, largest: bool, by_difference: bool) -> tuple[Tensor, ...]:
    shape = checked_queries(a, b, by_difference, 1)
    dtypes = searched_dtype(a, b, by_difference), torch.int64
    return tuple(a.new_empty(shape, dtype=dtype) for dtype in dtypes)


def _cpu_nearest(a: Tensor, b: Tensor, largest: bool, by_difference: bool) -> tuple[Tensor, ...]:
    checked_queries(a, b, by_difference, 1)
    return reference.nearest(reference.all_pairs(a, b, by_difference), largest)


HAMMING_NEAREST = define_raw(
    "hamming_nearest(Tensor a, Tensor b, bool largest=False, bool by_difference=False)"
    " -> (Tensor distances, Tensor indices)",
    cpu=_cpu_nearest,
    cuda=Pass(_empty_nearest, search.nearest),
    is_public=True,
)


def _empty_topk(
    a: Tensor, b: Tensor, k: int, largest: bool, sorted: bool, by_difference: bool
) -> tuple[Tensor, ...]:
    shape = checked_queries(a, b, by_difference, k)
    dtypes = searched_dtype(a, b, by_difference), torch.int64
    return tuple(a.new_empty((*shape, k), dtype=dtype) for dtype in dtypes)


def _cpu_topk(
    a: Tensor, b: Tensor, k: int, largest: bool, sorted: bool, by_difference: bool
) -> tuple[Tensor, ...]:
    checked_queries(a, b, by_difference, k)
    return reference.topk(reference.all_pairs(a, b, by_difference), k, largest, sorted)


HAMMING_TOPK = define_raw(
    "hamming_topk(Tensor a, Tensor b, SymInt k, bool largest=False, bool sorted=True,"
    " bool by_difference=False) -> (Tensor distances, Tensor indices)",
    cpu=_cpu_topk,
    cuda=Pass(_empty_topk, search.topk),
    is_public=True,
)


def _empty_within(a: Tensor, b: Tensor, low: Tensor, high: Tensor, by_difference: bool) -> Tensor:
    check_bounds(a, low, high)
    return a.new_empty(checked_queries(a, b, by_difference), dtype=torch.int64)


def _cpu_within(a: Tensor, b: Tensor, low: Tensor, high: Tensor, by_difference: bool) -> Tensor:
    counts = _empty_within(a, b, low, high, by_difference)
    return counts.copy_(reference.within(reference.all_pairs(a, b, by_difference), low, high))


HAMMING_WITHIN = define_raw(
    "hamming_within(Tensor a, Tensor b, Tensor low, Tensor high, bool by_difference=False)"
    " -> Tensor",
    cpu=_cpu_within,
    cuda=Pass(_empty_within, search.within),
    is_public=True,
)
