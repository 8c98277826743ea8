"""Overlap matrices that are only searched for their best entries, and so need not be stored.

A formula may read a search's result, as `iou == iou.amax(1, keepdim=True)` does. Every op computes
a given pair's value bit for bit alike, so such equality tests still hold.
"""

import itertools
from dataclasses import dataclass, replace

import torch

from fused_backend.formula import parse, unparse
from fused_backend.formula.expr import MAX_OPERATIONS, Expr, as_number, call, leaf, replace_leaves
from fused_backend.graph.call import Call
from fused_backend.graph.selections import Extreme, Selection, extreme, searches_in, selection
from fused_backend.graph.sizes import same_shape, size_hint, without_ones
from fused_backend.graph.trace import Value
from fused_backend.graph.values import reduced_dims
from fused_backend.graph.views import Axis, Load
from fused_backend.ops.boxes.public import MAXIMA, TOPK
from fused_backend.ops.boxes.reference import WANTED
from fused_backend.patterns.boxes.lift import is_triangle
from fused_backend.patterns.boxes.marks import only_marks
from fused_backend.patterns.boxes.operands import BoxFormula, box_formula, from_the_first_of
from fused_backend.patterns.boxes.region import continues

_MOST_MATRICES = 4
_FAR = 2**31  # beyond any diagonal
_TIES = -1  # the index of the tie marks among the results of MAXIMA


@dataclass
class Search:
    """One op that searches one matrix, and the program's values that it replaces."""

    matrix: Value
    formula: BoxFormula
    op: Call
    results: dict[Value, Call]
    top: Selection | None = None


def searches_around(ratio: Value) -> list[Search]:
    """The searches that follow `ratio`, or none if anything else needs all pairs.

    This may raise `FormulaError`. A search that needs a gradient is left to autograd, whose
    gradient also propagates the NaNs of the pairs that were not selected.
    """
    users = _searched_matrices(ratio)
    if len(users) > _MOST_MATRICES or any(x.trained for own in users.values() for x in own):
        return []
    found: list[Search] = []
    for matrix, own in users.items():
        sides = Load.whole(matrix).axes[-2:]
        along = [[axis.number] for axis in sides]
        if len(sides) < 2 or not all(searched_dims(x) in along for x in own):
            return []
        found += [_top(matrix, x, top) for x in own if (top := selection(x))]
        extremes = {x: best for x in own if (best := _as_extreme(x))}
        for largest in (True, False):
            if alike := {x: best for x, best in extremes.items() if best.largest == largest}:
                found.append(_best(matrix, alike, largest))
    are_all_pairs = all(x.formula.is_all_pairs for x in found)
    if not (are_all_pairs and (len(users) == 1 or _have_the_same_bits(ratio, found))):
        return []
    return (len(found) == 2 and _in_one_op(*found)) or found


def _searched_matrices(ratio: Value) -> dict[Value, list[Value]]:
    found: dict[Value, list[Value]] = {}
    matrices = [ratio]
    for matrix in matrices:
        if matrix.escapes_at or len(matrices) > MAX_OPERATIONS:
            return {}
        for user in matrix.users:
            if searches := [user] if _as_extreme(user) else searches_in(user):
                found.setdefault(matrix, []).extend(searches)
            elif not continues(user, {matrix}):
                return {}
            elif user not in matrices:
                matrices.append(user)
    return found


def _as_extreme(user: Value) -> Extreme | None:
    if user.name in ("any", "all") and user.args[0].dtype == torch.bool:
        return Extreme(reduced_dims(user), user.name == "any", False, False)
    if only_marks(user) and user["self"].dtype == torch.bool:
        return Extreme([int(user.output == 0)], True, False, False)
    return extreme(user)


def searched_dims(search: Value) -> list[int]:
    if best := _as_extreme(search):
        return best.dims
    return [top.dim] if (top := selection(search)) else []


def _have_the_same_bits(ratio: Value, searches: list[Search]) -> bool:
    """Whether several ops would compute bit-identical values for a pair.

    A 16-bit result is rounded, whereas the same value inside another formula is not. And if one
    formula computes a value that another takes from Inductor, the two may round differently.
    """
    are_wide = {ratio.dtype, *(x.matrix.dtype for x in searches)} <= {torch.float32, torch.bool}
    pairs = itertools.permutations([x.formula for x in searches], 2)
    return are_wide and all(one.covers.isdisjoint(other.sources) for one, other in pairs)


def _operands(formula: BoxFormula) -> list[Call]:
    is_tracked = any(x.requires_grad for x in (*formula.sources, *formula.covers))
    return [operand.detach() if is_tracked else operand for operand in formula.operands]


def _floats(matrix: Value) -> torch.dtype:
    return torch.float32 if matrix.dtype == torch.bool else matrix.dtype


def _top(matrix: Value, search: Value, best: Selection) -> Search:
    axes = sorted(Load.whole(matrix).axes, key=lambda axis: axis == Axis(best.dim))
    formula = box_formula(matrix, axes, for_search=True)
    query = best.k, best.largest, _floats(matrix)
    op = Call(TOPK, _operands(formula), formula.text, formula.tables, *query)
    shape = [size for dim, size in enumerate(matrix.shape) if dim != best.dim]
    values, indices = op.unpacked(2)
    found = (indices if best.is_index else values).reshape([*shape, best.k]).movedim(-1, best.dim)
    return Search(matrix, formula, op, {search: best.of(found)}, best)


def _best(matrix: Value, searches: dict[Value, Extreme], largest: bool, ties: int = 0) -> Search:
    """One MAXIMA op for all these `searches`. A minimum is the maximum of the negated formula."""
    axes, band = Load.whole(matrix).axes, _band(matrix)
    formula = box_formula(matrix.args[0] if band else matrix, for_search=True)
    sides = {x: int(Axis(best.dims[0]) == axes[-2]) for x, best in searches.items()}
    levels = [
        max((1 + searches[x].is_index for x in sides if sides[x] == side), default=0)
        for side in range(2)
    ]
    text = formula.text if largest else unparse(call("neg", as_number(parse(formula.text))))
    # Over no pairs, `any` is False and `all` is True, whereas `max` and `min` raise.
    if_empty = None if all(map(extreme, searches)) else 0.0 if largest else -1.0
    query = *(WANTED[x] for x in levels), _floats(matrix), band, ties, if_empty
    op = Call(MAXIMA, _operands(formula), text, formula.tables, *query)
    found = {x: op.item_at(side * levels[0] + searches[x].is_index) for x, side in sides.items()}
    # The kernel gives a zero of either sign as +0, which `0 - y` keeps, unlike `-y`.
    results = {
        x: y if largest or searches[x].is_index else Call(torch.rsub, y, 0)
        for x, y in found.items()
    }
    return Search(matrix, formula, op, results)


def _in_one_op(first: Search, second: Search) -> list[Search] | None:
    """Merges two searches into one op, or returns None.

    The second must ask which boxes of the larger set tie with a maximum that the first has found.
    An image has so few pairs that a second launch would cost more than the pass over them.
    """
    if first.top or second.top or not same_shape(first.matrix.shape, second.matrix.shape):
        return None
    (marks, *others), axes = second.results, Load.whole(first.matrix).axes
    dim = -1 if Axis(*searched_dims(marks)) == axes[-2] else -2  # along which the maximum runs
    along, across = (axes[x].number for x in (dim, -3 - dim))
    is_larger = size_hint(first.matrix.shape[along]) >= size_hint(first.matrix.shape[across])
    is_plain = not (others or _band(first.matrix) or first.formula.tables)
    if marks.name not in ("any", "nonzero_indices") or not (is_larger and is_plain):
        return None
    maxima = (x for x in first.results if (extreme(x) or ())[:3] == ([along], True, False))
    sides = ([_term(first), leaf((_beside(first.matrix, x, along), None))] for x in maxima)
    ties = (as_number(call("eq", *x)) for own in sides for x in itertools.permutations(own))
    if _term(second) not in ties:
        return None
    side = {x for x in first.results if searched_dims(x) == [along]}
    unread = set() if any(x.use_outside(second.formula.covers) for x in side) else side
    extremes = {x: best for x in first.results if x not in unread and (best := _as_extreme(x))}
    merged = _best(first.matrix, extremes, True, dim)
    merged.formula.covers |= unread
    return [merged, replace(second, op=merged.op, results={marks: merged.op.item_at(_TIES)})]


def _term(search: Search) -> Expr:
    """The search's formula, with the operands themselves in place of their indices."""
    operands, text, *_ = search.op.args
    return replace_leaves(parse(text), lambda x: leaf((operands[x.operand], x.lane)))


def _beside(matrix: Value, maximum: Value, dim: int) -> Call:
    """`maximum`, taken along `dim`, as a formula that broadcasts it over `matrix` would take it."""
    whole = Load.whole(matrix)
    kept = (0,) * (maximum.ndim == matrix.ndim)
    load = Load(maximum, (*whole.index[:dim], *kept, *whole.index[dim + 1 :]))
    return load.arranged(from_the_first_of(load, whole.axes))


def _band(matrix: Value) -> list[int]:
    """The first and the last diagonal that a `triu` or `tril` keeps. Empty for other values."""
    if not is_triangle(matrix) or len(without_ones(matrix.shape[-2:])) < 2:
        return []
    edge = min(max(matrix["diagonal"], -_FAR), _FAR)
    return [edge, _FAR] if matrix.name == "triu" else [-_FAR, edge]
