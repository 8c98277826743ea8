"""Fuses all-pairs distances with the searches that follow, if nothing else needs the distances.

A search is a minimum or a maximum, a `topk`, the first entries of a sort, or a count of the
distances that pass a threshold.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.match import Match
from fused_backend.graph.selections import Extreme, Selection, extreme, searches_in, selection
from fused_backend.graph.sizes import Assumptions, Size, describe, product, size_hint
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_cast, reduced_dims
from fused_backend.graph.views import Axis, Load, view_map
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.hamming.public import (
    HAMMING_NEAREST,
    HAMMING_RANKING,
    HAMMING_TOPK,
    HAMMING_WITHIN,
)
from fused_backend.ops.hamming.table import TABLE_SEARCH
from fused_backend.patterns.hamming.comparison import COUNTING, Comparison, comparison_at, in_order
from fused_backend.patterns.hamming.cost import search_cost
from fused_backend.patterns.hamming.scores import Score, is_step

_TALLIES = (*COUNTING, "any")
_THRESHOLDS = ("lt", "le", "gt", "ge", "eq")  # each holds on one interval of distances
_LONGEST_UNSTABLE = 32

_Path = tuple[Value, ...]  # a count, and then values that each use the one before


def search_match(count: Value, found: Comparison) -> Match | None:
    """A match for the count with its searches. None if it has other uses, or is masked."""
    if found.masked:
        return None
    shapes = describe(found.a.value.shape, found.b.value.shape)
    match, pairings = Match(count, set(found.covers), shapes, saved_bytes=count.bytes_hint), []
    for end, path in _ends((count,), found.length):
        search = _search(end, path) if end else None
        if not (end and search and (result := _answer(end, search, path, match.assumptions))):
            return None
        match.replacements[end] = result
        match.covers.update(path, [end])
        pairings.append(search.pairing)
    match.cost = search_cost(count, found, pairings)
    return match if pairings else None


def _ends(path: _Path, length: Size) -> Iterator[tuple[Value | None, _Path]]:
    """Each search, and the values that lead to it from the count. None for any other use."""
    value = path[-1]
    if value.escapes_at:
        yield None, path
    is_mask = any(x.name in _THRESHOLDS for x in path)
    for user in value.users:
        is_inexact = user.name == "sort" and not _keeps_ties_in_order(user)
        if is_mask and user.name in _TALLIES and len(user.inputs) == 1:
            yield user, path
        elif not (is_mask or is_inexact) and (searches := searches_in(user)):
            yield from ((search, path) for search in searches)
        elif (
            view_map(user) is not None
            or (is_cast(user) and is_mask and not user.dtype.is_complex)
            or (not is_mask and (is_step(user, length) or _is_threshold(user, value)))
        ):
            yield from _ends((*path, user), length)
        else:
            yield None, path


def _keeps_ties_in_order(sort: Value) -> bool:
    """Whether the result equals that of a stable sort, which matters as distances often tie.

    On CUDA, torch sorts stably unless the rows have at most _LONGEST_UNSTABLE elements.
    """
    if not sort.ndim:
        return False
    is_long = size_hint(sort.shape[sort["dim"]]) > _LONGEST_UNSTABLE
    return sort.output == 0 or sort.get("stable") or (sort.device.type == "cuda" and is_long)


def _is_threshold(user: Value, value: Value) -> bool:
    others = [x for x in user.inputs if x is not value]
    is_scalar = len(user.inputs) == len(others) + 1 and all(x.ndim == 0 for x in others)
    return user.name in _THRESHOLDS and not user.in_place and is_scalar


@dataclass(frozen=True)
class _Search:
    """The operands of a search along one dimension of a tensor of scores."""

    queries: Call
    entries: Call
    pairing: Pairing
    axes: list[Axis]  # the scores' axes in the results' order, with the searched one last
    score: Score

    def through(self, op: Any, *args: Any) -> Call:
        return Call(op, self.queries, self.entries, *args, *self.score.comparison.rule)

    def nearest(self, largest: bool, is_index: bool) -> Call:
        if self.score.comparison.table:
            return self.best(1, largest, is_index, is_stable=True).squeeze(-1)
        return self._result(self.through(HAMMING_NEAREST, largest), is_index)

    def best(
        self, k: Size, largest: bool, is_index: bool, is_stable: bool, is_sorted: bool = True
    ) -> Call:
        if table := self.score.comparison.table:
            operands = self.queries, self.entries, table, self.score.count.dtype
            found = Call(TABLE_SEARCH, *operands, k, largest, is_stable)
        elif is_stable:
            found = self.through(HAMMING_RANKING, k, largest)
        else:
            found = self.through(HAMMING_TOPK, k, largest, is_sorted)
        return self._result(found, is_index)

    def _result(self, found: Call, is_index: bool) -> Call:
        distances, indices = found.unpacked(2)
        return indices if is_index else self.score.of(distances)


def _answer(end: Value, search: _Search, path: _Path, assumptions: Assumptions) -> Call | None:
    if not (direction := search.score.direction(assumptions)):
        return None
    if end.name in _TALLIES:
        return None if search.score.comparison.table else _tally(end, search, path)
    if one := extreme(end):
        return _extreme(end, one, search, direction)
    best = selection(end)
    assert best
    if direction < 0 and search.score.comparison.by_difference:
        return None  # topk ranks NaN as the largest score, even if scores fall as distances rise
    return _best(best, search, direction)


def _search(end: Value, path: _Path) -> _Search | None:
    dims = [best.dim] if (best := selection(end)) else reduced_dims(end)
    if not dims or (len(dims) > 1 and end.name.startswith("arg")):
        return None
    load = Load.whole(path[-1])
    steps: list[Value] = []
    for value, source in zip(path[:0:-1], path[-2::-1], strict=True):
        if view_map(value) is None:
            load = load.broadcast(source)
            steps = [] if value.name in _THRESHOLDS else [value, *steps]
        elif viewed := load.through_view():
            load = viewed
        else:
            return None
    comparison = comparison_at(load)
    if not comparison or set(load.axes) != set(Load.whole(path[-1]).axes):
        return None
    column, queries, entries = Axis(dims[-1]), comparison.a, comparison.b
    if column in queries.axes:
        queries, entries = entries, queries
    own = sorted(comparison.own_axes(queries))
    if column not in comparison.own_axes(entries) or not own:
        return None
    batch = [Axis(d) for d in range(path[-1].ndim) if Axis(d) not in (*own, column)]
    sides = (queries, [*batch, *own]), (entries, [*batch, *own[:-1], column])
    pairing = Pairing.of_search(*(comparison.shape(*side) for side in sides))
    a, b = (comparison.arranged(*side) for side in sides)
    return _Search(a, b, pairing, [*batch, *own, column], Score(path[0], comparison, tuple(steps)))


def _extreme(end: Value, best: Extreme, search: _Search, direction: int) -> Call:
    result = search.nearest(best.largest == (direction > 0), best.is_index)
    dims, others = best.dims, search.axes[:-1]
    if len(dims) == 1 and not end.get("keepdim") and others == sorted(others):
        return result
    result = in_order(result.unsqueeze(-1), search.axes)
    if len(dims) == 1:
        return result if end.get("keepdim") else result.squeeze(dims[0])
    return Call("a" + end.name.removeprefix("a"), result, dims, bool(end.get("keepdim")))


def _best(best: Selection, search: _Search, direction: int) -> Call:
    largest = best.largest == (direction > 0)
    is_stable, is_sorted = best.ranking.name == "sort", best.ranking.get("sorted")
    result = search.best(best.k, largest, best.is_index, is_stable, is_sorted)
    return best.of(in_order(result, search.axes))


def _tally(end: Value, search: _Search, path: _Path) -> Call:
    """Counts the distances that pass a threshold.

    The program's own test is run on every possible distance, to find the interval that passes.
    """
    source, test = next(x for x in itertools.pairwise(path) if x[1].name in _THRESHOLDS)
    comparison = search.score.comparison
    scores = search.score.of(Call(torch.arange, comparison.length + 1, device=end.device))
    operands = (
        scores if x is source else Call.of(x) if isinstance(x, Value) else x for x in test.args
    )
    passes = Call(test.name, *operands).to(torch.int64)
    low = (passes.cumsum(0).eq(0)).sum()
    high = low + passes.sum() - 1
    counts, dims = search.through(HAMMING_WITHIN, low, high), reduced_dims(end)
    total = in_order(counts.unsqueeze(-1), search.axes).sum(dims, bool(end.get("keepdim")))
    if end.name == "mean":
        size = product(end.args[0].shape[dim] for dim in dims)
        return total.to(torch.promote_types(end.dtype, torch.float32)) / size
    return total.ne(0) if end.name == "any" else total
