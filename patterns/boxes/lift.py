"""Adds to formulas the ops that only pairs of boxes need: L1 distances, `triu` and `tril`, and the
minimum or maximum over a pair's coordinates.
"""

import functools
from dataclasses import dataclass, field

import torch

from fused_backend._torch import size_hint
from fused_backend.formula.expr import Expr, as_bool, as_number, call, leaf
from fused_backend.graph.call import Call
from fused_backend.graph.lift import Lifter, is_pointwise
from fused_backend.graph.sizes import Size
from fused_backend.graph.trace import Value
from fused_backend.graph.values import reduced_dims
from fused_backend.graph.views import Axis, Load
from fused_backend.ops._checks import FLOATS
from fused_backend.ops.boxes.signature import MAX_LANES

_FOLDS = dict(amin="minimum", min="minimum", all="minimum")
_FOLDS |= dict(amax="maximum", max="maximum", any="maximum")
LARGEST_POSITION = 2**24  # float32 holds every integer up to this exactly


@dataclass(frozen=True)
class Position:
    """A leaf of a formula whose value is the index along an axis, like `arange(size)`."""

    axis: Axis
    size: Size = field(compare=False)

    def arranged(self, axes: list[Axis], device: torch.device) -> Call:
        positions = Call(torch.arange, self.size, dtype=torch.float32, device=device)
        return positions.view([-1 if axis == self.axis else 1 for axis in axes])


def is_triangle(value: Value) -> bool:
    is_plain = value.name in ("triu", "tril") and isinstance(value["diagonal"], int)
    return is_plain and value.dtype in FLOATS


def is_l1_distance(value: Value) -> bool:
    is_l1 = value.name == "_cdist_forward" and value["p"] == 1 and value.dtype in FLOATS
    return is_l1 and 0 < size_hint(value["x1"].shape[-1]) <= MAX_LANES


def _holds_coordinates(value: Value) -> bool:
    """Whether the last dimension holds coordinates joined by `cat` or `stack`, not a few boxes."""
    while is_pointwise(value) and (inputs := [x for x in value.inputs if x.ndim == value.ndim]):
        value = max(inputs, key=lambda x: x.numel_hint)
    return value.name in ("cat", "stack") and (value["dim"] + 1) % value.ndim == 0


class BoxLifter(Lifter):
    def _expand(self, load: Load) -> Expr | None:
        if is_triangle(load.value):
            return self._triangle(load)
        if load.value.name in _FOLDS:
            return self._folded(load)
        return self._l1(load) if is_l1_distance(load.value) else super()._expand(load)

    def _folded(self, load: Load) -> Expr | None:
        """Unrolls a reduction over a pair's coordinates into a chain of `minimum` or `maximum`.

        It must need no gradient: `amin` splits that evenly among three or more ties, and a chain
        would not.
        """
        value, source = load.value, load.value.args[0]
        takes_last = reduced_dims(value) == [source.ndim - 1] and len(value.inputs) == 1
        if not takes_last or value.trained or value.dtype not in (*FLOATS, torch.bool):
            return None
        if not 0 < size_hint(source.shape[-1]) <= MAX_LANES or not _holds_coordinates(source):
            return None
        lanes, pair = self.assumptions.pin(source.shape[-1]), load.index[: source.ndim - 1]
        terms = (as_number(self.term(load.into(source, (*pair, i)))) for i in range(lanes))
        if value.name in ("any", "all"):
            terms = (as_number(as_bool(x)) for x in terms)
        result = functools.reduce(functools.partial(call, _FOLDS[value.name]), terms)
        return as_bool(result) if value.dtype == torch.bool else call("detach", result)

    def _triangle(self, load: Load) -> Expr | None:
        value = load.value
        sides = list(zip(load.index[-2:], value.shape[-2:], strict=True))
        sizes = (*value.shape[-2:], abs(value["diagonal"]))
        if not all(self.assumptions.hold(size <= LARGEST_POSITION) for size in sizes):
            return None
        row, column = (leaf(Position(x, size)) if isinstance(x, Axis) else x for x, size in sides)
        test = "ge" if value.name == "triu" else "le"
        is_kept = call(test, call("sub", column, row), value["diagonal"])
        return call("where", is_kept, self.term(load.broadcast(value.args[0])), 0)

    def _l1(self, load: Load) -> Expr:
        lanes = range(self.assumptions.pin(load.value["x1"].shape[-1]))
        gaps = (call("abs", self.term(a) - self.term(b)) for a, b in map(load.cdist_sides, lanes))
        return functools.reduce(Expr.__add__, gaps)
