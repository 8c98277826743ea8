"""Reads the ops that only a formula over pairs of boxes has: L1 distances, triangles, and the
least or the greatest of a pair's coordinates.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fused_backend._torch import size_hint
from fused_backend.formula.expr import Expr, as_bool, as_number, call, leaf
from fused_backend.graph.call import Call, checked_index
from fused_backend.graph.lift import Lifter, is_pointwise
from fused_backend.graph.sizes import Size, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import reduced_dims
from fused_backend.graph.views import INNER, Axis, Load
from fused_backend.ops._library import FLOATS
from fused_backend.ops.boxes.signature import MAX_LANES

_FOLDS = dict(amin="minimum", min="minimum", all="minimum")
_FOLDS |= dict(amax="maximum", max="maximum", any="maximum")
LARGEST_POSITION = 2**24  # that float32 holds with all before it


@dataclass(frozen=True)
class Position:
    """A leaf that counts along an axis."""

    axis: Axis
    size: Size = field(compare=False)

    def arranged(self, axes: list[Axis], device: torch.device) -> Call:
        positions = Call(torch.arange, self.size, dtype=torch.float32, device=device)
        return positions.view([-1 if axis == self.axis else 1 for axis in axes])


class Lookup(NamedTuple):
    """An element that an index picks along INNER, such as the score for a box's class."""

    table: Load
    index: Load
    size: Size
    wraps: bool  # a negative index counts from the end

    @staticmethod
    def of(load: Load) -> "Lookup | None":
        """None unless the index has fewer axes than the element."""
        value, at = load.value, load.index
        if value.name not in ("gather", "index", "index_select") or value.dtype not in FLOATS:
            return None
        source, indices = value.args[0], value.get("indices") or [value["index"]]
        dim = len(indices) - 1 if value.name == "index" else value["dim"] % max(source.ndim, 1)
        index, others = indices[-1], [*source.shape[:dim], *source.shape[dim + 1 :]]
        if any(indices[:-1]) or index.dtype not in (torch.int32, torch.int64) or not source.ndim:
            return None
        end = dim + (1 if value.name != "index" else index.ndim)
        if not same_shape(others, [*value.shape[:dim], *value.shape[end:]]) or not index.ndim:
            return None
        found = Lookup(
            load.into(source, (*at[:dim], INNER, *at[end:])),
            load.into(index, at if value.name == "gather" else at[dim:end]).resolved(),
            source.shape[dim],
            value.name == "index",
        )
        is_plain = INNER in found.table.index and index.device == value.device
        return found if is_plain and {*found.index.axes} < {*load.axes} else None

    def lanes(self, axes: list[Axis]) -> Call:
        """As floats."""
        index = self.index.arranged(axes).long()
        index = index.where(index.ge(0), index + self.size) if self.wraps else index
        return checked_index(index, self.size).float()


def is_triangle(value: Value) -> bool:
    is_plain = value.name in ("triu", "tril") and isinstance(value["diagonal"], int)
    return is_plain and value.dtype in FLOATS


def is_l1_distance(value: Value) -> bool:
    is_l1 = value.name == "_cdist_forward" and value["p"] == 1 and value.dtype in FLOATS
    return is_l1 and 0 < size_hint(value["x1"].shape[-1]) <= MAX_LANES


def _holds_coordinates(value: Value) -> bool:
    """Whether its last dimension is that of some pieces of boxes, and not one of a few boxes."""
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
        """With no gradient, which `amin` shares evenly among more than two ties."""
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
