"""The best entry in each segment of a row: launches csrc/search/segments.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.build import constant
from fused_backend.ops._grid import ceil_div, even_slices
from fused_backend.ops.contrastive.arguments import WIDEST_TILE
from fused_backend.ops.plan import Plan
from fused_backend.ops.search import pieces
from fused_backend.ops.search.query import Query

SHORTEST = constant("search/segments.cu", "kShortestSegment")
WINNER_BYTES = 16
_MOST_ROWS = 2**13  # of a piece. With more, each piece would read a for the sake of few segments.


def tiles_of(length: int, tile_width: int) -> int:
    """The most that one segment touches."""
    return ceil_div(length - 1, tile_width) + (length % tile_width != 0)


def search(plan: Plan, out: Sequence[Tensor], product: pieces.Pieces, query: Query) -> None:
    length = len(product.b) // query.k
    parts = tiles_of(length, product.variant.tile.width)
    kernel = product.kernel("segments", SCORES=query.gives_scores)
    most_rows = min(_MOST_ROWS, pieces.WORKSPACE_BYTES // (WINNER_BYTES * parts))
    for rows in even_slices(len(out[0]), min(most_rows, product.most_rows(product.a)), WIDEST_TILE):
        height = rows.stop - rows.start
        most = pieces.WORKSPACE_BYTES // (WINNER_BYTES * parts * height)
        for own in even_slices(query.k, min(most, product.most_rows(product.b) // length)):
            count, (numbers, columns) = own.stop - own.start, (x[rows, own] for x in out)
            winners = numbers.new_empty((height, count, parts, WINNER_BYTES), dtype=torch.uint8)
            plan.launch(
                kernel,
                "search_segments",
                **product.product(rows, slice(own.start * length, own.stop * length)),
                segments=dict(winners=winners, count=count, length=length, parts=parts),
                out=dict(numbers=numbers, columns=columns, stride=query.k),
            )
