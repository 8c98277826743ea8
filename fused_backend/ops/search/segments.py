"""The best entry in each segment of a row: launches csrc/search/segments.cu."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div, even_slices
from fused_backend.ops.contrastive.arguments import WIDEST_TILE
from fused_backend.ops.plan import Plan
from fused_backend.ops.search import pieces
from fused_backend.ops.search.query import Query

WINNER_BYTES = 16
# The most rows in a piece. With more, the workspace would hold few segments, and each piece would
# reread its rows of a for only those.
_MOST_ROWS = 2**13


def tiles_of(length: int, tile_width: int) -> int:
    """The most tiles that one segment of `length` columns can overlap."""
    return ceil_div(length - 1, tile_width) + (length % tile_width != 0)


def cuts(product: pieces.Pieces, query: Query) -> Iterator[tuple[slice, slice]]:
    """Yields the rows and the segments of each piece.

    With `counts_ties`, backward stores a piece's gradient, which also limits the piece's size.
    """
    length = len(product.b) // query.k
    each = WINNER_BYTES * tiles_of(length, product.variant.tile.width)
    room = pieces.WORKSPACE_BYTES // each
    if query.counts_ties:
        room = min(room, pieces.COPIED_BYTES // (length * product.a.itemsize))
    most_rows = min(_MOST_ROWS, room, product.most_rows(product.a))
    for rows in even_slices(len(product.a), most_rows, WIDEST_TILE):
        most = min(room // (rows.stop - rows.start), product.most_rows(product.b) // length)
        yield from ((rows, own) for own in even_slices(query.k, most))


def search(plan: Plan, out: Sequence[Tensor], product: pieces.Pieces, query: Query) -> None:
    length = len(product.b) // query.k
    parts = tiles_of(length, product.variant.tile.width)
    kernel = product.kernel("segments", SCORES=query.gives_scores, TIES=query.counts_ties)
    for rows, own in cuts(product, query):
        numbers, columns, *ties = (x[rows, own] for x in out)
        winners = numbers.new_empty((*numbers.shape, parts, WINNER_BYTES), dtype=torch.uint8)
        plan.launch(
            kernel,
            "search_segments",
            **product.product(rows, slice(own.start * length, own.stop * length)),
            segments=dict(winners=winners, count=numbers.shape[1], length=length, parts=parts),
            out=dict(numbers=numbers, columns=columns, ties=next(iter(ties), None), stride=query.k),
        )
