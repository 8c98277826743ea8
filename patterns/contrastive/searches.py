"""Reads a search of scores: the best k in each row, or the best in each segment of a row."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fused_backend.formula.expr import Expr, walk
from fused_backend.graph.call import Call
from fused_backend.graph.selections import Selection
from fused_backend.graph.sizes import Size, product
from fused_backend.graph.trace import Value
from fused_backend.graph.values import reduced_dims
from fused_backend.ops._library import FLOATS
from fused_backend.patterns.contrastive.frames import Retry, Side
from fused_backend.patterns.contrastive.segments import Grid, SegmentEntries
from fused_backend.patterns.contrastive.terms import (
    Outcome,
    Refused,
    column_index,
    has_reduction,
    scores_among,
    values_read_by,
)

if TYPE_CHECKING:
    from fused_backend.patterns.contrastive.reducer import Reducer

# A search computes its scores by itself, and may round them differently from any other pass.
OTHER_BITS = "a search cannot meet another reduction of the same scores"


@dataclass(frozen=True, eq=False)
class Search:
    """The payload of `chosen(columns, entries)`, which has `k` results in each row."""

    k: Size
    by_segments: bool
    largest: bool
    is_index: bool
    ranking: Value  # the program's op


def top_outcome(reducer: "Reducer", found: Selection) -> Outcome:
    shape = [size for dim, size in enumerate(found.source.shape) if dim != found.dim]
    try:
        piece, *others = reducer.pieces(found.ranking, found.dim, Side(product(shape)))
    except Retry:
        raise Refused("rows that cat has joined cannot be searched") from None
    if others or piece.side.skipped:
        raise Refused("columns that are joined, or cut out, cannot be searched")

    def finish(best: Call) -> Call:
        return found.of(best.reshape([*shape, found.k]).movedim(-1, found.dim))

    search = Search(found.k, False, found.largest, found.is_index, found.ranking)
    chosen = _chosen(reducer, piece.columns, piece.term, search)
    return Outcome(((chosen, product(shape)),), finish=finish)


def segments_outcome(reducer: "Reducer", value: Value) -> Outcome | None:
    """For a maximum or a minimum. None unless it runs along segments."""
    source, dims = value.args[0], reduced_dims(value)
    if len(dims) != 1 or not (grid := Grid.of(reducer.entries.reach, source, dims[0])):
        return None
    is_index = value.dtype == torch.int64
    if value.output is None and value.trained:
        raise Refused("its gradient is shared among ties in a segment: use max(dim), or detach it")
    try:
        term = SegmentEntries(reducer.entries).argument(value, source, grid)  # type: ignore[arg-type]
    except Retry:
        raise Refused("segments that cat has joined cannot be searched") from None
    search = Search(grid.size(grid.columns[:-1]), True, "max" in value.name, is_index, value)
    chosen = _chosen(reducer, column_index(grid.size(grid.columns), value.device), term, search)
    finish = functools.partial(_within_segments, grid) if is_index else grid.arranged
    return Outcome(((chosen, grid.size(grid.rows)),), finish=finish)


def _within_segments(grid: Grid, columns: Call) -> Call:
    return grid.arranged(columns.remainder(grid.sizes[grid.columns[-1]]))


def _chosen(reducer: "Reducer", columns: Expr, term: Expr, search: Search) -> Expr:
    if search.ranking.args[0].dtype not in FLOATS:
        raise Refused("only floats of up to 32 bits can be searched")
    statistics = reducer.entries.reach.statistics
    if has_reduction(term) or not statistics.isdisjoint(values_read_by(term)):
        raise Refused(OTHER_BITS)
    scores = scores_among(walk(term))
    if len(scores) != 1 or scores[0].per_query:
        raise Refused("a search takes one product of all pairs")
    return Expr("chosen", (columns, term), search)
