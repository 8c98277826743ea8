"""The schemas of the Hamming ops."""

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._library import check_devices, define_raw, define_shortcut
from fused_backend.ops.hamming import matrix, reference, search
from fused_backend.ops.hamming.operands import (
    check_bounds,
    checked_queries,
    checked_shape,
    searched_dtype,
)


def _fake_distance(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Tensor:
    check_devices("hamming", a=a, b=b)
    dtype = dtype or torch.int64
    shape = checked_shape((a.shape, b.shape), (a.dtype, b.dtype), dtype, by_difference)
    return a.new_empty(shape, dtype=dtype)


def _cpu_distance(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Tensor:
    counts = _fake_distance(a, b, dtype, by_difference)
    return counts.copy_(reference.distance(a, b, counts.dtype, by_difference))


HAMMING_DISTANCE = define_raw(
    "hamming_distance(Tensor a, Tensor b, ScalarType? dtype=None, bool by_difference=False)"
    " -> Tensor",
    cpu=_cpu_distance,
    cuda=matrix.count,
    fake=_fake_distance,
    kernels=matrix.kernels,
)
define_shortcut(HAMMING_DISTANCE, matrix.prepare)


def _fake_nearest(
    a: Tensor, b: Tensor, largest: bool = False, by_difference: bool = False
) -> tuple[Tensor, ...]:
    shape = checked_queries(a, b, by_difference, 1)
    dtypes = searched_dtype(a, b, by_difference), torch.int64
    return tuple(a.new_empty(shape, dtype=dtype) for dtype in dtypes)


def _cpu_nearest(
    a: Tensor, b: Tensor, largest: bool = False, by_difference: bool = False
) -> tuple[Tensor, ...]:
    checked_queries(a, b, by_difference, 1)
    return reference.nearest(reference.all_pairs(a, b, by_difference), largest)


def _nearest_kernels(
    a: Tensor, b: Tensor, largest: bool = False, by_difference: bool = False
) -> list[Kernel]:
    return search.kernels(search.NEAREST, a, b, by_difference)


HAMMING_NEAREST = define_raw(
    "hamming_nearest(Tensor a, Tensor b, bool largest=False, bool by_difference=False)"
    " -> (Tensor distances, Tensor indices)",
    cpu=_cpu_nearest,
    cuda=search.nearest,
    fake=_fake_nearest,
    kernels=_nearest_kernels,
)


def _fake_topk(
    a: Tensor,
    b: Tensor,
    k: int,
    largest: bool = False,
    sorted: bool = True,
    by_difference: bool = False,
) -> tuple[Tensor, ...]:
    shape = checked_queries(a, b, by_difference, k)
    dtypes = searched_dtype(a, b, by_difference), torch.int64
    return tuple(a.new_empty((*shape, k), dtype=dtype) for dtype in dtypes)


def _cpu_topk(
    a: Tensor,
    b: Tensor,
    k: int,
    largest: bool = False,
    sorted: bool = True,
    by_difference: bool = False,
) -> tuple[Tensor, ...]:
    checked_queries(a, b, by_difference, k)
    return reference.topk(reference.all_pairs(a, b, by_difference), k, largest, sorted)


def _topk_kernels(
    a: Tensor,
    b: Tensor,
    k: int,
    largest: bool = False,
    sorted: bool = True,
    by_difference: bool = False,
) -> list[Kernel]:
    return search.kernels(search.TOPK[largest], a, b, by_difference, k)


HAMMING_TOPK = define_raw(
    "hamming_topk(Tensor a, Tensor b, SymInt k, bool largest=False, bool sorted=True,"
    " bool by_difference=False) -> (Tensor distances, Tensor indices)",
    cpu=_cpu_topk,
    cuda=search.topk,
    fake=_fake_topk,
    kernels=_topk_kernels,
)


def _fake_within(
    a: Tensor, b: Tensor, low: Tensor, high: Tensor, by_difference: bool = False
) -> Tensor:
    check_bounds(a, low, high)
    return a.new_empty(checked_queries(a, b, by_difference), dtype=torch.int64)


def _cpu_within(
    a: Tensor, b: Tensor, low: Tensor, high: Tensor, by_difference: bool = False
) -> Tensor:
    counts = _fake_within(a, b, low, high, by_difference)
    return counts.copy_(reference.within(reference.all_pairs(a, b, by_difference), low, high))


def _within_kernels(
    a: Tensor, b: Tensor, low: Tensor, high: Tensor, by_difference: bool = False
) -> list[Kernel]:
    return search.kernels(search.WITHIN, a, b, by_difference)


HAMMING_WITHIN = define_raw(
    "hamming_within(Tensor a, Tensor b, Tensor low, Tensor high, bool by_difference=False)"
    " -> Tensor",
    cpu=_cpu_within,
    cuda=search.within,
    fake=_fake_within,
    kernels=_within_kernels,
)
