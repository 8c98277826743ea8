"""Reads a search of scores: the best k in each row, or the best in each segment of a row."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fused_backend.formula.expr import Expr, const, leaf, walk
from fused_backend.graph.call import Call
from fused_backend.graph.selections import Extreme, Selection, extreme
from fused_backend.graph.sizes import Size, product
from fused_backend.graph.trace import Value
from fused_backend.ops._library import FLOATS
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.patterns.contrastive.frames import Retry, Side
from fused_backend.patterns.contrastive.pieces import Piece
from fused_backend.patterns.contrastive.segments import Grid, SegmentEntries
from fused_backend.patterns.contrastive.terms import (
    Given,
    Outcome,
    Refused,
    column_index,
    concatenated,
    has_reduction,
    outer_parts,
    over_all_pairs,
    ranking,
    scores_among,
    values_read_by,
)

if TYPE_CHECKING:
    from fused_backend.patterns.contrastive.reducer import Reducer

_NOT_ALL_PAIRS = "a search takes a product of all pairs"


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
    """Where `cat` has joined the columns, the best of each piece are merged."""
    shape = [size for dim, size in enumerate(found.source.shape) if dim != found.dim]
    read = functools.partial(reducer.pieces, found.ranking, found.dim)
    bands = reducer.bands(product(shape), read)
    pieces = [piece for own, _ in bands for piece in own]
    if any(piece.side.skipped for piece in pieces):
        raise Refused("rows from which a column is cut out cannot be searched: mask it instead")
    _check_floats(found.source)
    if not any(_has_all_pairs(piece.term) for piece in pieces):
        raise Refused(_NOT_ALL_PAIRS)
    with_scores = (x.term for x in pieces if _has_all_pairs(x.term) or over_all_pairs(x.term))
    is_alone = all(_is_alone(reducer, term) for term in with_scores)

    def best(piece: Piece, rows: Size, k: Size, is_index: bool) -> Expr:
        search = Search(k, False, found.largest, is_index, False, found.ranking)
        return _searched(search, piece.columns, piece.term, rows, is_alone)

    parts = list[tuple[Expr, Size]]()
    for own, rows in bands:
        k = [torch.sym_min(found.k, x.side.length) for x in own] if own[1:] else [found.k]
        kinds = (False, True) if own[1:] and found.is_index else (found.is_index,)
        parts += [(best(x, rows, y, z), rows) for z in kinds for x, y in zip(own, k, strict=True)]

    def join(calls: list[Call]) -> Call:
        waiting = iter(calls)
        return concatenated([_merged(found, own, waiting) for own, _ in bands])

    def finish(best: Call) -> Call:
        return found.of(best.reshape([*shape, found.k]).movedim(-1, found.dim))

    return Outcome(tuple(parts), finish=finish, join=join)


def _merged(found: Selection, pieces: list[Piece], results: Iterator[Call]) -> Call:
    """Takes each piece's best entries, and then perhaps each one's columns."""
    if len(pieces) == 1:
        return next(results)
    entries = Call(torch.cat, [next(results) for _ in pieces], 1)
    order = ranking(entries, found.largest).narrow(1, 0, found.k)
    if not found.is_index:
        return entries.gather(1, order)
    return Call(torch.cat, [next(results) + (x.side.start or 0) for x in pieces], 1).gather(
        1, order
    )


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
    if not _has_all_pairs(term):
        raise Refused(_NOT_ALL_PAIRS)
    is_shared, is_alone = best.is_shared and value.trained, _is_alone(reducer, term)
    if is_shared and not (is_alone and _can_share(term)):
        raise Refused(
            "ties cannot share their gradient after a reduction, a second product or a trained"
            " matrix: use max(dim)"
        )
    count, rows = grid.size(grid.columns[:-1]), grid.size(grid.rows)
    search = Search(count, True, best.largest, best.is_index, is_shared, value)
    columns = column_index(grid.size(grid.columns), value.device)
    finish = functools.partial(_within_segments, grid) if best.is_index else grid.arranged
    return Outcome(((_searched(search, columns, term, rows, is_alone), rows),), finish=finish)


def as_one_segment(reducer: "Reducer", value: Value, whole: Outcome) -> Outcome | None:
    """A trained `amax` or `amin` of whole rows, as a search."""
    if not (best := extreme(value)) or not best.is_shared or best.dims[1:] or whole.parts[1:]:
        return None
    rows = whole.parts[0][1]
    (piece,) = reducer.pieces(value, best.dims[0], Side(rows))
    if piece.side.skipped or not (_is_alone(reducer, piece.term) and _can_share(piece.term)):
        return None
    search = Search(1, True, best.largest, False, True, value)
    chosen = _searched(search, piece.columns, piece.term, rows, is_alone=True)
    return Outcome(((chosen, rows),), finish=lambda bests: whole.finish(bests.squeeze(1)))


def _searched(search: Search, columns: Expr, term: Expr, rows: Size, is_alone: bool) -> Expr:
    """Unless the search `is_alone`, the general op selects from blocks of the entries."""
    if is_alone and _has_all_pairs(term):
        return Expr("chosen", (columns, term), search)
    nothing = Call(torch.zeros, (), dtype=torch.int64, device=search.ranking.device)
    like = leaf(Given("k", nothing.expand(rows, search.k), torch.int64))
    top = Expr("top", (term, const(search.largest), const(search.by_segments), columns, like))
    return top if search.is_index else Expr("gathered", (term, top))


def _within_segments(grid: Grid, columns: Call) -> Call:
    return grid.arranged(columns.remainder(grid.sizes[grid.columns[-1]]))


def _check_floats(searched: Value) -> None:
    if searched.dtype not in FLOATS:
        raise Refused("only floats of up to 32 bits can be searched")


def _has_all_pairs(term: Expr) -> bool:
    return any(not z.per_query for z in scores_among(outer_parts(term)))


def _is_alone(reducer: "Reducer", term: Expr) -> bool:
    """Whether `fused::_search_pairs` can take these entries."""
    statistics = reducer.entries.reach.statistics
    if has_reduction(term) or not statistics.isdisjoint(values_read_by(term)):
        return False
    return _has_all_pairs(term) and len(scores_among(walk(term))) == 1


def _can_share(term: Expr) -> bool:
    leaves = (x for x in walk(term, parts=differentiable_parts) if x.op == "leaf")
    return not any(x.payload.role == "t" and x.payload.trained for x in leaves)
