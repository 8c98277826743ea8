"""The schemas of the Hamming ops, and the results that they have."""

import torch
from torch import Tensor

from fused_backend._torch import OpOverload
from fused_backend.ops._library import Implementation, define_gathered
from fused_backend.ops.hamming import matrix, reference, search
from fused_backend.ops.hamming.operands import (
    Rule,
    check_bounds,
    checked_queries,
    checked_shape,
    searched_dtype,
)


def _define(
    schema: str, *, cpu: Implementation, results: Implementation, steps: Implementation
) -> OpOverload:
    """Defines an op. The three functions receive the schema's last two flags as one `Rule`."""
    return define_gathered(
        schema,
        lambda *args: (*args[:-2], Rule(*args[-2:])),
        cpu=cpu,
        results=results,
        steps=steps,
        is_public=True,
    )


def _empty_counts(a: Tensor, b: Tensor, dtype: torch.dtype | None, rule: Rule) -> Tensor:
    dtype = dtype or torch.int64
    return a.new_empty(checked_shape(a, b, dtype, rule), dtype=dtype)


def _cpu_distance(a: Tensor, b: Tensor, dtype: torch.dtype | None, rule: Rule) -> Tensor:
    counts = _empty_counts(a, b, dtype, rule)
    return counts.copy_(reference.distance(a, b, counts.dtype, rule))


HAMMING_DISTANCE = _define(
    "hamming_distance(Tensor a, Tensor b, ScalarType? dtype=None, bool by_difference=False,"
    " bool packed=False) -> Tensor",
    cpu=_cpu_distance,
    results=_empty_counts,
    steps=lambda plan, out, a, b, _, rule: matrix.count(plan, out, a, b, rule),
)


def _empty_nearest(a: Tensor, b: Tensor, largest: bool, rule: Rule) -> tuple[Tensor, ...]:
    shape = checked_queries(a, b, rule, 1)
    dtypes = searched_dtype(a, b, rule), torch.int64
    return tuple(a.new_empty(shape, dtype=dtype) for dtype in dtypes)


def _cpu_nearest(a: Tensor, b: Tensor, largest: bool, rule: Rule) -> tuple[Tensor, ...]:
    checked_queries(a, b, rule, 1)
    return reference.nearest(reference.all_pairs(a, b, rule), largest)


HAMMING_NEAREST = _define(
    "hamming_nearest(Tensor a, Tensor b, bool largest=False, bool by_difference=False,"
    " bool packed=False) -> (Tensor distances, Tensor indices)",
    cpu=_cpu_nearest,
    results=_empty_nearest,
    steps=search.nearest,
)


def _empty_topk(
    a: Tensor, b: Tensor, k: int, largest: bool, sorted: bool, rule: Rule
) -> tuple[Tensor, ...]:
    shape = checked_queries(a, b, rule, k)
    dtypes = searched_dtype(a, b, rule), torch.int64
    return tuple(a.new_empty((*shape, k), dtype=dtype) for dtype in dtypes)


def _cpu_topk(
    a: Tensor, b: Tensor, k: int, largest: bool, sorted: bool, rule: Rule
) -> tuple[Tensor, ...]:
    checked_queries(a, b, rule, k)
    return reference.topk(reference.all_pairs(a, b, rule), k, largest, sorted)


HAMMING_TOPK = _define(
    "hamming_topk(Tensor a, Tensor b, SymInt k, bool largest=False, bool sorted=True,"
    " bool by_difference=False, bool packed=False) -> (Tensor distances, Tensor indices)",
    cpu=_cpu_topk,
    results=_empty_topk,
    steps=search.topk,
)


def _cpu_ranking(a: Tensor, b: Tensor, k: int, largest: bool, rule: Rule) -> tuple[Tensor, ...]:
    checked_queries(a, b, rule, k)
    return reference.ranking(reference.all_pairs(a, b, rule), k, largest)


# The first k of a stable sort.
HAMMING_RANKING = _define(
    "_hamming_ranking(Tensor a, Tensor b, SymInt k, bool largest, bool by_difference, bool packed)"
    " -> (Tensor distances, Tensor indices)",
    cpu=_cpu_ranking,
    results=lambda a, b, k, largest, rule: _empty_topk(a, b, k, largest, True, rule),
    steps=search.ranking,
)


def _empty_within(a: Tensor, b: Tensor, low: Tensor, high: Tensor, rule: Rule) -> Tensor:
    check_bounds(a, low, high)
    return a.new_empty(checked_queries(a, b, rule), dtype=torch.int64)


def _cpu_within(a: Tensor, b: Tensor, low: Tensor, high: Tensor, rule: Rule) -> Tensor:
    counts = _empty_within(a, b, low, high, rule)
    return counts.copy_(reference.within(reference.all_pairs(a, b, rule), low, high))


HAMMING_WITHIN = _define(
    "hamming_within(Tensor a, Tensor b, Tensor low, Tensor high, bool by_difference=False,"
    " bool packed=False) -> Tensor",
    cpu=_cpu_within,
    results=_empty_within,
    steps=search.within,
)
