"""Reads a search of scores: the best k in each row, or the best in each segment of a row."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fused_backend.formula.expr import Expr, const, leaf, walk
from fused_backend.graph.call import Call
from fused_backend.graph.selections import Extreme, Selection
from fused_backend.graph.sizes import Size, product
from fused_backend.graph.trace import Value
from fused_backend.ops._library import FLOATS
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.patterns.contrastive.frames import Retry, Side
from fused_backend.patterns.contrastive.segments import Grid, SegmentEntries
from fused_backend.patterns.contrastive.terms import (
    Given,
    Outcome,
    Refused,
    column_index,
    has_reduction,
    is_trained,
    outer_parts,
    scores_among,
    values_read_by,
)

if TYPE_CHECKING:
    from fused_backend.patterns.contrastive.reducer import Reducer

# A search's scores are its own, and any other pass may round them differently.
OTHER_BITS = "a search cannot meet another reduction of the same scores"


@dataclass(frozen=True, eq=False)
class Search:
    """The payload of `chosen(columns, entries)`, which has `k` results in each row."""

    k: Size
    by_segments: bool
    largest: bool
    is_index: bool
    is_shared: bool  # its gradient, among ties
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

    _check_floats(found.source)
    if _why_not_alone(reducer, piece.term) is None:
        search = Search(found.k, False, found.largest, found.is_index, False, found.ranking)
        term = Expr("chosen", (piece.columns, piece.term), search)
    else:  # The general op selects from blocks of the entries.
        nothing = Call(torch.zeros, (), dtype=torch.int64, device=found.source.device)
        like = leaf(Given("k", nothing.expand(product(shape), found.k), torch.int64))
        term = Expr("top", (piece.term, const(found.largest), like))
        term = term if found.is_index else Expr("gathered", (piece.term, term))
    return Outcome(((term, product(shape)),), finish=finish)


def segments_outcome(reducer: "Reducer", value: Value, best: Extreme) -> Outcome | None:
    """None unless it runs along segments."""
    source, dims = value.args[0], best.dims
    if len(dims) != 1 or not (grid := Grid.of(reducer.entries.reach, source, dims[0])):
        return None
    try:
        term = SegmentEntries(reducer.entries).argument(value, source, grid)  # type: ignore[arg-type]
    except Retry:
        raise Refused("segments that cat has joined cannot be searched") from None
    _check_floats(source)
    if reason := _why_not_alone(reducer, term):
        raise Refused(reason)
    is_shared = best.is_shared and value.trained
    trained = filter(is_trained, walk(term, parts=differentiable_parts))
    if is_shared and any(isinstance(x.payload, Given) for x in trained):
        raise Refused("ties in a segment share their gradient only for the operands: use max(dim)")
    search = Search(
        grid.size(grid.columns[:-1]), True, best.largest, best.is_index, is_shared, value
    )
    chosen = Expr("chosen", (column_index(grid.size(grid.columns), value.device), term), search)
    finish = functools.partial(_within_segments, grid) if best.is_index else grid.arranged
    return Outcome(((chosen, grid.size(grid.rows)),), finish=finish)


def _within_segments(grid: Grid, columns: Call) -> Call:
    return grid.arranged(columns.remainder(grid.sizes[grid.columns[-1]]))


def _check_floats(searched: Value) -> None:
    if searched.dtype not in FLOATS:
        raise Refused("only floats of up to 32 bits can be searched")


def _why_not_alone(reducer: "Reducer", term: Expr) -> str | None:
    """Why `fused::_search_pairs` cannot take these entries."""
    scores, statistics = scores_among(walk(term)), reducer.entries.reach.statistics
    if all(z.per_query for z in scores_among(outer_parts(term))):
        raise Refused("a search takes a product of all pairs")
    if has_reduction(term) or not statistics.isdisjoint(values_read_by(term)):
        return OTHER_BITS
    return None if len(scores) == 1 else "a search of segments takes one product"
