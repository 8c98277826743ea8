"""The best k entries of each row: launches csrc/search/groups.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div, even_slices, round_up
from fused_backend.ops._ranking import Best, Groups
from fused_backend.ops.contrastive.arguments import WIDEST_TILE, strided
from fused_backend.ops.plan import Plan, by_size
from fused_backend.ops.search import pieces
from fused_backend.ops.search.query import Query

DEPTHS = (5, 3, 1)  # a group has 2^depth columns
# The cost of storing one group's best entry and selecting from it, as the bytes of b that could be
# read in that time. On an H200 this value picks the fastest group size, to within 1%, for seven
# shapes with k from 10 to 5000.
_BYTES_OF_A_GROUP = 50
# Up to this many rows of a, keyed by itemsize, the scores are computed on the CUDA cores alone. On
# an H200, converting float32 for the tensor cores costs as much as 24 rows on the CUDA cores.
_FEW_ROWS = {2: 2, 4: 20}
# The fewest groups per row of a piece, unless the whole row has fewer. Each selection has a fixed
# cost.
_FEWEST_GROUPS = 2048


def has_few_rows(m: int, dtype: torch.dtype) -> bool:
    return m <= _FEW_ROWS[dtype.itemsize]


def group_depth(n: int, row_bytes: int, k: int) -> int:
    """The log2 of the cheapest group size.

    Large groups leave fewer candidates to select from, and small ones fewer rows of b to reread.
    """
    return min(
        DEPTHS, key=lambda depth: (_BYTES_OF_A_GROUP * n >> depth) + (k * row_bytes << depth)
    )


def workspace_bytes(m: int, k: int) -> int:
    """The size of the workspace for one piece.

    It grows with m * k, because each piece reads and rewrites every row's list of best groups.
    """
    return min(max(pieces.WORKSPACE_BYTES, 48 * m * k), 8 * pieces.WORKSPACE_BYTES)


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


class _Band:
    """Plans the search for a range of rows, and holds each row's best groups so far."""

    def __init__(
        self, plan: Plan, product: pieces.Pieces, query: Query, rows: slice, depth: int
    ) -> None:
        self._plan, self._product, self._query = plan, product, query
        self._rows, self._depth = rows, depth
        kept = min(query.k, ceil_div(len(product.b), 2**depth))
        self._groups = Best(plan, kept, query.largest)

    def keep_best_groups(self, columns: slice, is_direct: bool) -> None:
        product, depth, count = self._product, self._depth, columns.stop - columns.start
        bests = self._new(round_up(count, WIDEST_TILE) >> depth)
        if is_direct:
            self._measure(bests, Groups(), columns.start, count, are_bests=True)
        else:
            groups = dict(bests=bests, stride=bests.stride(0), depth=depth)
            operands = product.product(self._rows, columns)
            self._plan.launch(product.kernel("groups"), "scan", **operands, groups=groups)
        self._groups.add(bests, ceil_div(count, 2**depth), columns.start >> depth)

    def finish(self, numbers: Tensor, columns: Tensor) -> None:
        (k, _, largest, gives_scores, _), n = self._query, len(self._product.b)
        groups, count = Groups(self._groups.lists, self._depth), self._groups.k << self._depth
        self._measure(entries := self._new(count), groups, 0, count)
        Best(self._plan, k, largest).add(entries, n, groups=groups, into=(numbers, columns))
        if gives_scores:
            self._measure(numbers, Groups(columns), 0, k, are_scores=True)

    def _new(self, width: int) -> Tensor:
        height = self._rows.stop - self._rows.start
        return self._product.a.new_empty((height, width), dtype=torch.float32)

    def _measure(self, out: Tensor, groups: Groups, first: int, count: int, **kind: bool) -> None:
        a, b = self._product.a, self._product.b
        rows = dict(first_row=self._rows.start, rows=len(out))
        self._plan.launch(
            self._product.kernel("groups"),
            "measure",
            given=dict(a=strided(a), b=strided(b), d=a.shape[1], **rows),
            x=self._product.sources,
            columns=dict(groups=groups.struct, first=first, count=count),
            out=dict(numbers=out, stride=out.stride(0), are_scores=False, are_bests=False) | kind,
        )
