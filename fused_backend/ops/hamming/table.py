"""`table[a ^ b].sum(-1)` of bytes, for a table that most likely holds their popcounts.

The kernels for packed codes run first. Then csrc/hamming/table.cu checks the table, and recomputes
the results if it holds anything else. Only the backend calls these ops, with an int64 table of 256
values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._checks import check_devices, check_shape
from fused_backend.ops._library import define_raw
from fused_backend.ops.hamming import matrix, packing, reference, search
from fused_backend.ops.hamming.operands import Rule, checked_queries, checked_shape
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.plan import Pass, Plan

ENTRIES = 256
SUMS = (torch.int32, torch.int64)
_RULE = Rule(packed=True)
_OPERANDS = "Tensor a, Tensor b, Tensor table, ScalarType dtype"


def _check(a: Tensor, table: Tensor, dtype: torch.dtype) -> None:
    check_devices("hamming", a=a, table=table)
    check_shape("hamming: table", table, (ENTRIES,))
    if (a.dtype, table.dtype) != (torch.uint8, torch.int64) or dtype not in SUMS:
        raise TypeError("hamming: a table must be int64, its codes uint8, and its sums integers")


def _sums(a: Tensor, b: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    return table[(a ^ b).long()].sum(-1).to(dtype).contiguous()


def _redo(
    plan: Plan, entry: str, pairing: Pairing, operands: Sequence[Any], **arguments: Any
) -> None:
    a, b, table, dtype = operands
    queries, entries = map(packing.codes, pairing.arranged(a, b))
    given = dict(table=table.contiguous(), queries=queries, entries=entries)
    plan.launch(Kernel.of("hamming/table.cu", OUT=dtype), entry, operands=given, **arguments)


def _empty_matrix(a: Tensor, b: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    _check(a, table, dtype)
    return a.new_empty(checked_shape(a, b, dtype, _RULE), dtype=dtype)


def _matrix(plan: Plan, out: Tensor, a: Tensor, b: Tensor, *others: Any) -> None:
    matrix.count(plan, out, a, b, _RULE)
    if out.numel():
        _redo(
            plan, "redo_matrix", Pairing.of_broadcast(a.shape, b.shape), (a, b, *others), matrix=out
        )


TABLE_SUMS = define_raw(
    f"_table_sums({_OPERANDS}) -> Tensor",
    cpu=lambda *operands: _empty_matrix(*operands).copy_(_sums(*operands)),
    cuda=Pass(_empty_matrix, _matrix),
    is_public=True,
)


def _empty_best(
    a: Tensor, b: Tensor, table: Tensor, dtype: torch.dtype, k: int, *_: bool
) -> tuple[Tensor, ...]:
    _check(a, table, dtype)
    shape = (*checked_queries(a, b, _RULE, k), k)
    return tuple(a.new_empty(shape, dtype=torch.int64) for _ in range(2))


def _cpu_best(
    a: Tensor, b: Tensor, table: Tensor, dtype: torch.dtype, k: int, largest: bool, stable: bool
) -> tuple[Tensor, ...]:
    _empty_best(a, b, table, dtype, k)
    sums = _sums(a.unsqueeze(-2), b.unsqueeze(-3), table, dtype).long()
    return reference.ranking(sums, k, largest) if stable else reference.topk(sums, k, largest, True)


def _best(plan: Plan, out: Sequence[Tensor], a: Tensor, b: Tensor, *others: Any) -> None:
    table, dtype, k, largest, stable = others
    if stable:
        search.ranking(plan, out, a, b, k, largest, _RULE)
    else:
        search.topk(plan, out, a, b, k, largest, True, _RULE)
    sums, indices = out
    if sums.numel():
        found = dict(sums=sums, indices=indices, k=k, largest=largest)
        _redo(
            plan, "redo_search", Pairing.of_search(a.shape, b.shape), (a, b, table, dtype), **found
        )


TABLE_SEARCH = define_raw(
    f"_table_search({_OPERANDS}, SymInt k, bool largest, bool stable) -> (Tensor, Tensor)",
    cpu=_cpu_best,
    cuda=Pass(_empty_best, _best),
    is_public=True,
)
