"""Finds a box formula in the graph: the overlap ratio, and the value at which the formula ends."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fused_backend.formula import Expr
from fused_backend.formula.aten import RULES
from fused_backend.formula.expr import MAX_OPERATIONS, TOO_LONG, walk
from fused_backend.graph.lift import Lifter, is_pointwise, lacking_function
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import is_cast
from fused_backend.graph.views import Load, is_rearrangement, view_map
from fused_backend.ops._checks import FLOATS
from fused_backend.patterns.boxes.lift import is_triangle

_BOUNDS, _ORDERS = ("minimum", "clamp", "clamp_max"), ("lt", "le", "gt", "ge")
_COMBINES = ("cat", "stack", "prod", "sum", "index", "index_put")


class _Side(NamedTuple):
    """What is known of a value that is computed from the elementwise minimum of two tensors.

    An intersection's side is `min(right edges) - max(left edges)`, and its area is the product of
    two sides. The fields say which of those steps lie on the way to the value.
    """

    is_subtracted: bool  # a maximum has been subtracted
    is_multiplied: bool  # two such values have been multiplied
    # The obstacle, if a function on the way is one that formulas do not support.
    lacking: str | None


def _sides(trace: Trace, is_formula: Callable[[Value], bool]) -> dict[Value, _Side]:
    sides: dict[Value, _Side] = {}
    for value in trace.values:
        known, lacking = [sides[x] for x in value.inputs if x in sides], lacking_function(value)
        passes_on = is_formula(value) or is_rearrangement(value) or value.name in _COMBINES
        if not _takes_lesser(value) and not (known and (passes_on or lacking)):
            continue
        multiplies = value.name == "prod" or (value.name == "mul" and len(known) == 2)
        sides[value] = _Side(
            _subtracts_greater(value) or any(side.is_subtracted for side in known),
            multiplies or any(side.is_multiplied for side in known),
            lacking or next((side.lacking for side in known if side.lacking), None),
        )
    return sides


def overlap_ratios(trace: Trace) -> Iterator[tuple[Value, str | None]]:
    """Each ratio whose numerator is an intersection's area, and its obstacle if it has one."""
    sides = _sides(trace, is_pointwise)
    for value in (x for x in sides if x.dtype in FLOATS):
        if (area := _numerator(value)) and (top := sides.get(area)) and top.is_multiplied:
            lifter = Lifter(lambda load: load.value in sides or load.value.dtype == torch.bool)
            numerator = lifter.term(Load.whole(value).broadcast(area))
            if lifter.is_exhausted:
                yield value, TOO_LONG
            elif _holds_area(numerator):
                yield value, lacking_function(value)
            elif top.lacking:
                yield value, top.lacking


def ratios_of_other_dtypes(trace: Trace) -> Iterator[tuple[Value, torch.dtype]]:
    """Each ratio of an area that is computed in integers or in float64, and that dtype."""
    sides = _sides(trace, lambda x: x.name in RULES or is_cast(x))
    dtypes: dict[Value, torch.dtype] = {}  # the first such dtype on the way to each value
    for value, side in sides.items():
        dtype = next((dtypes[x] for x in value.inputs if x in dtypes), value.dtype)
        if dtype not in (*FLOATS, torch.bool):
            dtypes[value] = dtype
        area = _numerator(value)
        if area and area in dtypes and sides[area].is_multiplied and side.is_subtracted:
            yield value, dtypes[area]


def unfinished(trace: Trace) -> Iterator[Value]:
    """The corners, sides or area of an intersection that leave the graph before its division."""
    sides, divided = _sides(trace, is_pointwise), {ratio for ratio, _ in overlap_ratios(trace)}
    greater = {x.numel_hint for x in trace.named("maximum") if x.is_returned}
    for value, side in sides.items():
        if not divided.isdisjoint(value.inputs):
            divided.add(value)
        elif value.is_returned and value not in divided:
            is_corner = value.name == "minimum" and value.numel_hint in greater
            if side.is_subtracted or is_corner:
                yield value


def _takes_lesser(value: Value) -> bool:
    if value.name == "where":  # where(a < b, a, b)
        return value["condition"].name in _ORDERS and len(value["condition"].inputs) == 2
    return value.name in _BOUNDS and len(value.inputs) > 1


def _subtracts_greater(value: Value) -> bool:
    subtracted = value.inputs[1:] if value.name == "sub" else []
    sources = (Load.whole(x).resolved().value for x in subtracted)
    return any(x.name in ("maximum", "clamp", "clamp_min", "where") for x in sources)


def _numerator(value: Value) -> Value | None:
    """The `x` of `x / y`, `x * (1 / y)` or `log(x)`. A difference of logs is a ratio too."""
    if value.name == "log" or (value.name == "div" and len(value.inputs) == 2):
        return value.inputs[0]
    if value.name == "mul" and len(value.inputs) == 2:
        for x, other in (value.inputs, value.inputs[::-1]):
            if "reciprocal" in (y.name for y in (other, *other.inputs[:1])):
                return x
    return None


def _holds_area(numerator: Expr) -> bool:
    """Whether the numerator multiplies two sides, of which each has a bound that the other lacks.

    A bound, or corner, is a `minimum`, `clamp` or `where` whose last argument is not a constant.
    """
    corners: dict[Expr, frozenset[Expr]] = {}
    for expr in walk(numerator):
        below = [corners[arg] for arg in expr.args[expr.op == "where" :]]
        if expr.op == "mul" and below[0] - below[1] and below[1] - below[0]:
            return True
        is_corner = expr.op in (*_BOUNDS, "where") and expr.args[-1].op != "const"
        corners[expr] = frozenset([expr] if is_corner else ()).union(*below)
    return False


def ends(ratio: Value) -> list[Value]:
    """Where a formula may end: values through which all uses of `ratio` pass, the latest first.

    At most three are returned, the last being `ratio`, because trying one traces the whole formula.
    """
    found, open_values, done = [ratio], {ratio}, {ratio}
    waiting = list(ratio.users)
    while waiting and len(done) < MAX_OPERATIONS and not any(x.escapes_at for x in open_values):
        value = min(waiting, key=lambda x: (x.step.position, x.step.makes.index(x)))
        if not continues(value, done):
            break
        done.add(value)
        waiting = [x for x in (*waiting, *value.users) if x not in done]
        open_values = {x for x in open_values if not done.issuperset(x.users)} | {value}
        if len(open_values) == 1 and value.dtype in FLOATS and not _is_relabelling(value):
            found.append(value)
    return list(dict.fromkeys([found[-1], found[len(found) // 2], ratio]))


def continues(value: Value, done: set[Value]) -> bool:
    """Whether `value` is still one number for each pair, or for each pair on a diagonal."""
    pairs = max(x.numel_hint for x in value.inputs if x in done)
    if value.name in ("diagonal", "diagonal_copy"):
        return value["offset"] == 0
    if value.in_place and not value.storage.local:
        return False
    if is_rearrangement(value):
        return view_map(value) is not None and value.numel_hint == pairs
    is_known = is_triangle(value) or (is_pointwise(value) and not lacking_function(value))
    return is_known and value.numel_hint == pairs


def _is_relabelling(value: Value) -> bool:
    return is_rearrangement(value) and "diagonal" not in value.name
