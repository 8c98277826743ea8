"""Takes in what follows all-pairs distances, if nothing needs them but searches.

A search is a minimum or a maximum, a `topk`, or a count of the distances that pass a threshold.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Assumptions, Size, product
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_cast, reduced_dims
from fused_backend.graph.views import Axis, Load, view_map
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.hamming.public import HAMMING_NEAREST, HAMMING_TOPK, HAMMING_WITHIN
from fused_backend.patterns.hamming.comparison import COUNTING, comparison_at
from fused_backend.patterns.hamming.scores import Score, is_step

_EXTREMES = ("min", "max", "amin", "amax", "argmin", "argmax")
_TALLIES = (*COUNTING, "any")
_THRESHOLDS = ("lt", "le", "gt", "ge", "eq")  # each holds on one interval of distances


@dataclass
class Searches:
    covers: set[Value] = field(default_factory=set)
    replacements: dict[Value, Call] = field(default_factory=dict)
    pairings: list[Pairing] = field(default_factory=list)
    assumptions: Assumptions = field(default_factory=Assumptions)


def searches_of(count: Value, length: Size) -> Searches | None:
    found = Searches()
    for end, path in _ends(count, (count,), length):
        if end is None or not _take_in(end, path, found):
            return None
        found.covers.update(path, [end])
    return found if found.replacements else None


def _ends(
    value: Value, path: tuple[Value, ...], length: Size
) -> Iterator[tuple[Value | None, tuple[Value, ...]]]:
    """Each search, and the values that lead to it from the count. None for any other use."""
    if value.kept_by:
        yield None, path
    is_mask = any(x.name in _THRESHOLDS for x in path)
    for user in value.users:
        if user.name in (_TALLIES if is_mask else (*_EXTREMES, "topk")) and len(user.inputs) == 1:
            yield user, path
        elif (
            view_map(user) is not None
            or (is_cast(user) and is_mask and not user.dtype.is_complex)
            or (not is_mask and (is_step(user, length) or _is_threshold(user, value)))
        ):
            yield from _ends(user, (*path, user), length)
        else:
            yield None, path


def _is_threshold(user: Value, value: Value) -> bool:
    others = [x for x in user.inputs if x is not value]
    is_scalar = len(user.inputs) == len(others) + 1 and all(x.ndim == 0 for x in others)
    return user.name in _THRESHOLDS and not user.in_place and is_scalar


@dataclass(frozen=True)
class _Search:
    """The operands of a search along one dimension of a tensor of scores."""

    queries: Call
    entries: Call
    order: list[int]  # that tensor's other dimensions, as the results have them
    dim: int
    score: Score

    def in_place(self, result: Call) -> Call:
        """A result with a last dimension for `dim`, in the dimensions of the scores."""
        order = [*self.order, self.dim]
        return (
            result if order == sorted(order) else result.permute(*map(order.index, sorted(order)))
        )


def _take_in(end: Value, path: tuple[Value, ...], found: Searches) -> bool:
    dims = reduced_dims(end)
    if not dims or (len(dims) > 1 and end.name.startswith("arg")):
        return False
    search = _search(path, dims[-1], found)
    if search is None or not (direction := search.score.direction(found.assumptions)):
        return False
    if end.name in _TALLIES:
        result = _tally(end, search, path)
    elif end.name != "topk":
        result = _extreme(end, search, direction)
    elif direction < 0 and search.score.comparison.by_difference:
        return False  # topk takes NaN for the largest score, whichever way the distance goes
    else:
        result = _topk(end, search, direction, end["k"])
    found.replacements[end] = result
    return True


def _search(path: tuple[Value, ...], dim: int, found: Searches) -> _Search | None:
    load: Load | None = Load.whole(path[-1])
    steps: list[Value] = []
    for value, source in zip(path[:0:-1], path[-2::-1], strict=True):
        if load is None:
            return None
        if view_map(value) is not None:
            load = load.through_view()
        else:
            load = load.broadcast(source)
            steps = [] if value.name in _THRESHOLDS else [value, *steps]
    comparison = comparison_at(load) if load else None
    if not load or not comparison or set(load.axes) != set(Load.whole(path[-1]).axes):
        return None
    column, queries, entries = Axis(dim), comparison.a, comparison.b
    if column in queries.axes:
        queries, entries = entries, queries
    own = sorted(comparison.own_axes(queries))
    if column not in comparison.own_axes(entries) or not own:
        return None
    batch = [Axis(d) for d in range(path[-1].ndim) if d != dim and Axis(d) not in own]
    sides = (queries, [*batch, *own]), (entries, [*batch, *own[:-1], column])
    found.pairings.append(Pairing.of_search(*(comparison.shape(*side) for side in sides)))
    a, b = (comparison.arranged(*side) for side in sides)
    order = [axis.number for axis in (*batch, *own)]
    return _Search(a, b, order, dim, Score(path[0], comparison, tuple(steps)))


def _extreme(end: Value, search: _Search, direction: int) -> Call:
    largest = end.name.endswith("max") == (direction > 0)
    by_difference = search.score.comparison.by_difference
    best = Call(HAMMING_NEAREST, search.queries, search.entries, largest, by_difference)
    is_index = end.output == 1 or end.name.startswith("arg")
    result = best.item_at(1) if is_index else search.score.of(best.item_at(0))
    dims = reduced_dims(end)
    if len(dims) == 1 and not end.get("keepdim") and search.order == sorted(search.order):
        return result
    result = search.in_place(result.unsqueeze(-1))
    if len(dims) == 1:
        return result if end.get("keepdim") else result.squeeze(search.dim)
    return Call("a" + end.name.removeprefix("a"), result, dims, bool(end.get("keepdim")))


def _topk(end: Value, search: _Search, direction: int, k: Size) -> Call:
    largest, by_difference = (
        end["largest"] == (direction > 0),
        search.score.comparison.by_difference,
    )
    best = Call(
        HAMMING_TOPK, search.queries, search.entries, k, largest, end["sorted"], by_difference
    )
    return search.in_place(best.item_at(1) if end.output == 1 else search.score.of(best.item_at(0)))


def _tally(end: Value, search: _Search, path: tuple[Value, ...]) -> Call:
    """The program's own test, run on every possible distance, tells the interval that passes."""
    source, test = next(x for x in itertools.pairwise(path) if x[1].name in _THRESHOLDS)
    comparison = search.score.comparison
    scores = search.score.of(Call(torch.arange, comparison.length + 1, device=end.device))
    operands = (
        scores if x is source else Call.of(x) if isinstance(x, Value) else x for x in test.args
    )
    passes = Call(test.name, *operands).to(torch.int64)
    low = (passes.cumsum(0).eq(0)).sum()
    high = low + passes.sum() - 1
    counts = Call(
        HAMMING_WITHIN, search.queries, search.entries, low, high, comparison.by_difference
    )
    dims = reduced_dims(end)
    total = search.in_place(counts.unsqueeze(-1)).sum(dims, bool(end.get("keepdim")))
    if end.name == "mean":
        size = product(end.args[0].shape[dim] for dim in dims)
        return total.to(torch.promote_types(end.dtype, torch.float32)) / size
    return total.ne(0) if end.name == "any" else total
