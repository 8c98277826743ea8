"""The best k entries of each row: launches groups.cu and select.cu of csrc/search."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops._grid import ceil_div, even_slices, round_up
from fused_backend.ops.contrastive.arguments import WIDEST_TILE, strided
from fused_backend.ops.plan import Plan, Struct, by_size
from fused_backend.ops.search import pieces
from fused_backend.ops.search.query import Query

SELECT = Kernel.of("search/select.cu")
MOST_K = constant("search/ranking.cuh", "kMostK")

DEPTHS = (5, 3, 1)  # a group has 2^depth columns
# Storing a group's best entry and selecting it takes as long as reading so many bytes of b.
# On an H200 that picks the fastest size, within 1%, for seven shapes with k from 10 to 5000.
_BYTES_OF_A_GROUP = 50
# By the operands' itemsize: up to so many rows are multiplied on the float32 units alone.
# On an H200, converting float32 for the tensor cores costs as much as 24 rows do there.
_FEW_ROWS = {2: 2, 4: 20}
_FEWEST_GROUPS = 2048  # in a piece's row, if there are so many. Each selection has a fixed cost.


def has_few_rows(m: int, dtype: torch.dtype) -> bool:
    return m <= _FEW_ROWS[dtype.itemsize]


def group_depth(n: int, row_bytes: int, k: int) -> int:
    """Large groups leave fewer to select from, and small ones fewer rows of b to read again."""
    return min(
        DEPTHS, key=lambda depth: (_BYTES_OF_A_GROUP * n >> depth) + (k * row_bytes << depth)
    )


def workspace_bytes(m: int, k: int) -> int:
    """Each piece reads and writes the lists again, so long lists call for few pieces."""
    return min(max(pieces.WORKSPACE_BYTES, 24 * m * k), 4 * pieces.WORKSPACE_BYTES)


def search(plan: Plan, out: Sequence[Tensor], product: pieces.Pieces, query: Query) -> None:
    (m, d), n = product.a.shape, len(product.b)
    is_direct = by_size("few rows", has_few_rows(m, product.a.dtype))
    depth = DEPTHS[0] if is_direct else group_depth(n, d * product.a.itemsize, query.k)
    groups, room = ceil_div(n, 2**depth), workspace_bytes(m, query.k) // 4
    each_row = max(min(groups, _FEWEST_GROUPS), min(query.k, groups) << depth)
    for rows in even_slices(m, min(room // each_row, product.most_rows(product.a)), WIDEST_TILE):
        band = _Band(plan, product, query, rows, depth)
        most = room // (rows.stop - rows.start) << depth
        most = most if is_direct else min(most, product.most_rows(product.b))
        for columns in even_slices(n, most, WIDEST_TILE):
            band.keep_best_groups(columns, is_direct)
        band.finish(*(x[rows] for x in out))


def select(
    plan: Plan, numbers: Tensor, count: int, out: Struct, first: int = 0, **numbering: object
) -> None:
    """Among the first `count` of each row. `out` and `numbering` are select.cu's structs."""
    given = dict(numbers=numbers, rows=len(numbers), count=count, stride=numbers.stride(0))
    plain = dict(groups=None, stride=0, depth=0, end=first + count)
    plan.launch(
        SELECT, "select_best", given=given | dict(first=first), numbering=plain | numbering, out=out
    )


class _Band:
    """Some rows, with the list of each one's best groups so far."""

    def __init__(
        self, plan: Plan, product: pieces.Pieces, query: Query, rows: slice, depth: int
    ) -> None:
        self._plan, self._product, self._query = plan, product, query
        self._rows, self._depth = rows, depth
        self._kept = min(query.k, ceil_div(len(product.b), 2**depth))
        self._lists = self._new(self._kept + 1, torch.int64)

    def keep_best_groups(self, columns: slice, is_direct: bool) -> None:
        product, depth, count = self._product, self._depth, columns.stop - columns.start
        bests = self._new(round_up(count, WIDEST_TILE) >> depth)
        if is_direct:
            self._measure(bests, None, 0, columns.start, count, are_bests=True)
        else:
            groups = dict(bests=bests, stride=bests.stride(0), depth=depth)
            operands = product.product(self._rows, columns)
            self._plan.launch(product.kernel("groups"), "scan", **operands, groups=groups)
        out = self._selection(self._kept, self._lists)
        select(self._plan, bests, ceil_div(count, 2**depth), out, columns.start >> depth)

    def finish(self, numbers: Tensor, columns: Tensor) -> None:
        lists, depth, count = self._lists, self._depth, self._kept << self._depth
        self._measure(entries := self._new(count), lists, depth, 0, count)
        out = self._selection(self._query.k, None) | dict(numbers=numbers, indices=columns)
        numbering = dict(groups=lists, stride=lists.stride(0), depth=depth)
        select(self._plan, entries, count, out, 0, **numbering, end=len(self._product.b))
        if self._query.gives_scores:
            self._measure(numbers, columns, 0, 0, self._query.k, are_scores=True)

    def _new(self, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._product.a.new_empty((self._rows.stop - self._rows.start, width), dtype=dtype)

    def _selection(self, k: int, lists: Tensor | None) -> Struct:
        return dict(k=k, largest=self._query.largest, lists=lists, numbers=None, indices=None)

    def _measure(
        self, out: Tensor, groups: Tensor | None, depth: int, first: int, count: int, **kind: bool
    ) -> None:
        a, b, stride = self._product.a, self._product.b, 0 if groups is None else groups.stride(0)
        rows = dict(first_row=self._rows.start, rows=len(out))
        self._plan.launch(
            self._product.kernel("groups"),
            "measure",
            given=dict(a=strided(a), b=strided(b), d=a.shape[1], **rows),
            x=self._product.sources,
            columns=dict(groups=groups, stride=stride, depth=depth, first=first, count=count),
            out=dict(numbers=out, stride=out.stride(0), are_scores=False, are_bests=False) | kind,
        )
