"""Reads a search of scores: the best k in each row, or the best in each segment of a row."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fused_backend.formula.expr import Expr, const, leaf, walk
from fused_backend.graph.call import Call
from fused_backend.graph.selections import Extreme, Selection, extreme
from fused_backend.graph.sizes import Size, product, same
from fused_backend.graph.trace import Value
from fused_backend.ops._checks import FLOATS
from fused_backend.patterns.contrastive.frames import Side
from fused_backend.patterns.contrastive.pieces import Piece
from fused_backend.patterns.contrastive.segments import Grid, SegmentEntries
from fused_backend.patterns.contrastive.terms import (
    WITH_SEVERAL_RESULTS,
    Given,
    Outcome,
    Refused,
    concatenated,
    differentiated_leaves,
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
    """The payload of the formula `chosen(columns, entries)`, a search with `k` results per row."""

    k: Size
    by_segments: bool
    largest: bool
    is_index: bool
    splits_gradient: bool  # whether ties split the gradient between them, as in `amax`
    ranking: Value  # the program's op


def top_outcome(reducer: "Reducer", found: Selection) -> Outcome:
    """Reads a top-k. If `cat` has joined the columns, the pieces' own top-k are merged."""
    shape = [size for dim, size in enumerate(found.source.shape) if dim != found.dim]
    read = functools.partial(reducer.pieces, found.ranking, found.dim)
    bands = reducer.bands(product(shape), read)
    pieces = [piece for own, _ in bands for piece in own]
    _check_floats(found.source)
    if not any(_has_all_pairs(piece.term) for piece in pieces):
        raise Refused(_NOT_ALL_PAIRS)
    fits_search_op = _are_alone(reducer, pieces)
    parts = list[tuple[Expr, Size]]()
    for own, rows in bands:
        for piece in own:
            skipped, length = piece.side.skipped, piece.side.length
            k = found.k + bool(skipped)
            k = torch.sym_min(k, length) if own[1:] else k
            for is_index in _kinds(found, own, piece):
                search = Search(k, False, found.largest, is_index, False, found.ranking)
                parts.append(
                    (_searched(search, piece.columns, piece.term, rows, fits_search_op), rows)
                )
            parts += [(skipped, rows)] if skipped else []

    def join(calls: list[Call]) -> Call:
        waiting = iter(calls)
        return concatenated([_merged(found, own, waiting) for own, _ in bands])

    def finish(best: Call) -> Call:
        return found.of(best.reshape([*shape, found.k]).movedim(-1, found.dim))

    return Outcome(tuple(parts), finish=finish, join=join)


def _kinds(found: Selection, pieces: list[Piece], piece: Piece) -> list[bool]:
    """The results needed from one piece: False for its best values, and True for their indices."""
    needs_entries = not found.is_index or len(pieces) > 1
    return [False] * needs_entries + [True] * bool(found.is_index or piece.side.skipped)


def _merged(found: Selection, pieces: list[Piece], results: Iterator[Call]) -> Call:
    bests = list[dict[bool, Call]]()
    for piece in pieces:
        own = {is_index: next(results) for is_index in _kinds(found, pieces, piece)}
        bests.append(_without_column(own, next(results)) if piece.side.skipped else own)
    if len(pieces) == 1:
        return bests[0][found.is_index]
    entries = Call(torch.cat, [x[False] for x in bests], 1)
    order = ranking(entries, found.largest).narrow(1, 0, found.k)
    if not found.is_index:
        return entries.gather(1, order)
    columns = [x[True] + piece.side.offset for x, piece in zip(bests, pieces, strict=True)]
    return Call(torch.cat, columns, 1).gather(1, order)


def _without_column(bests: dict[bool, Call], skipped: Call) -> dict[bool, Call]:
    """Reduces the best k + 1 to k, by dropping the column that the program removed, or the last.

    Masking that column instead could make it tie with an infinite entry.
    """
    columns, skipped = bests[True], skipped.unsqueeze(1)
    k = Call("size", columns, 1) - 1
    has_passed = columns.narrow(1, 0, k).eq(skipped).cumsum(1).gt(0)
    renumbered = bests | {True: columns - columns.gt(skipped).long()}
    return {
        is_index: x.narrow(1, 1, k).where(has_passed, x.narrow(1, 0, k))
        for is_index, x in renumbered.items()
    }


def segments_outcome(reducer: "Reducer", value: Value, best: Extreme) -> Outcome | None:
    """Reads a maximum or a minimum within each segment of a row, or returns None if it is not one.

    Each piece that `cat` has joined is searched separately.
    """
    source, dims = value.args[0], best.dims
    if len(dims) != 1 or not (grid := Grid.of(reducer.entries.reach, source, dims[0])):
        return None
    entries, length = SegmentEntries(reducer.entries), grid.sizes[dims[0]]

    def pieces_of(rows: Side) -> list[Piece]:
        def read(columns: Side) -> Expr:
            return entries.argument(value, source, grid.within(rows, columns))  # type: ignore[arg-type]

        return reducer.side_by_side(grid.size(grid.columns), read)

    bands = reducer.bands(grid.size(grid.rows), pieces_of)
    pieces = [piece for own, _ in bands for piece in own]
    _check_floats(source)
    if not all(_has_all_pairs(piece.term) for piece in pieces):
        raise Refused(_NOT_ALL_PAIRS)
    joined = (piece for own, _ in bands for piece in own[:-1])
    if any(x.side.skipped for x in pieces) or not all(
        same(x.side.length % length, 0) for x in joined
    ):
        raise Refused("a segment must lie in one piece, from which no column is cut out")
    splits_gradient, fits_search_op = (
        best.splits_gradient and value.trained,
        _are_alone(reducer, pieces),
    )
    fits_search_op &= not splits_gradient or all(
        _can_split_gradient(piece.term) for piece in pieces
    )
    parts = list[tuple[Expr, Size]]()
    for own, rows in bands:
        for piece in own:
            count = piece.side.length // length if own[1:] else grid.size(grid.columns[:-1])
            search = Search(count, True, best.largest, best.is_index, splits_gradient, value)
            parts.append((_searched(search, piece.columns, piece.term, rows, fits_search_op), rows))

    def join(calls: list[Call]) -> Call:
        waiting = iter(calls)
        return concatenated([concatenated([next(waiting) for _ in own], 1) for own, _ in bands])

    def finish(found: Call) -> Call:
        found = (
            found.select(2, 0) if splits_gradient and not fits_search_op else found
        )  # drop the tie counts
        return grid.arranged(found.remainder(length) if best.is_index else found)

    return Outcome(tuple(parts), finish=finish, join=join)


def as_one_segment(reducer: "Reducer", value: Value, whole: Outcome) -> Outcome | None:
    """Rewrites a trained `amax` or `amin` of whole rows as a search with one segment per row."""
    if not (best := extreme(value)) or not best.splits_gradient or best.dims[1:] or whole.parts[1:]:
        return None
    term, rows = whole.parts[0]
    if term.op in WITH_SEVERAL_RESULTS:
        return None
    (piece,) = reducer.pieces(value, best.dims[0], Side(rows))
    if piece.side.skipped or not (
        _fits_search_op(reducer, piece.term) and _can_split_gradient(piece.term)
    ):
        return None
    search = Search(1, True, best.largest, False, True, value)
    chosen = _searched(search, piece.columns, piece.term, rows, fits_search_op=True)
    return Outcome(((chosen, rows),), finish=lambda bests: whole.finish(bests.squeeze(1)))


def _searched(search: Search, columns: Expr, term: Expr, rows: Size, fits_search_op: bool) -> Expr:
    """The formula of a search. If it `fits_search_op`, it goes to `fused::_search_pairs`.

    Otherwise the general op selects from stored blocks of the entries.
    """
    if fits_search_op and _has_all_pairs(term):
        return Expr("chosen", (columns, term), search)
    nothing = Call(torch.zeros, (), dtype=torch.int64, device=search.ranking.device)
    like = leaf(Given("k", nothing.expand(rows, search.k), torch.int64))
    asked = term, const(search.largest), const(search.by_segments), columns, like
    if search.splits_gradient:
        return Expr("tied_best", asked)
    return Expr("top", asked) if search.is_index else Expr("gathered", (term, Expr("top", asked)))


def _check_floats(searched: Value) -> None:
    if searched.dtype not in FLOATS:
        raise Refused("only floats of up to 32 bits can be searched")


def _has_all_pairs(term: Expr) -> bool:
    return any(not z.per_query for z in scores_among(outer_parts(term)))


def _are_alone(reducer: "Reducer", pieces: list[Piece]) -> bool:
    with_scores = (x.term for x in pieces if _has_all_pairs(x.term) or over_all_pairs(x.term))
    return all(_fits_search_op(reducer, term) for term in with_scores)


def _fits_search_op(reducer: "Reducer", term: Expr) -> bool:
    """Whether `fused::_search_pairs` can search these entries: they must read exactly one all-pairs
    product, and no reduction of the scores.
    """
    statistics = reducer.entries.reach.statistics
    if has_reduction(term) or not statistics.isdisjoint(values_read_by(term)):
        return False
    return _has_all_pairs(term) and len(scores_among(walk(term))) == 1


def _can_split_gradient(term: Expr) -> bool:
    """Whether the search op can split the gradient among ties: no [M, N] input may be trained."""
    return not any(x.payload.role == "t" and x.payload.trained for x in differentiated_leaves(term))
