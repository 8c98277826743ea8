"""Masks and labels whose contents follow from how they are made, such as `1 - torch.eye(n)`."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from fused_backend._torch import tree_map_only
from fused_backend.formula.aten import RULES
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, is_one, known, same, same_shape, without_ones
from fused_backend.graph.trace import Value
from fused_backend.graph.values import fill_of, plain_number
from fused_backend.graph.views import RESHAPES, Axis, Load
from fused_backend.patterns.contrastive.blocks import NO_LABEL, diagonal

_MAX_STEPS = 12
_COPIES = (*RESHAPES, "_to_copy", "lift_fresh", "clone", "alias", "detach")
_WHOLE_NUMBERS = (torch.int64, torch.int32)


@dataclass(frozen=True)
class Marks:
    """A matrix that holds `on` in column `(i + offset) % width` of row `i`, and `off` elsewhere."""

    on: float
    off: float
    offset: Size = 0

    def columns(self, rows: Size, width: Size, device: torch.device) -> Call:
        first = diagonal(rows, device)
        return first if same(self.offset, 0) else (first + self.offset).remainder(width)


def marks(value: Value, steps: int = _MAX_STEPS) -> Marks | None:
    if not steps or value.ndim != 2 or value.tracked or not known(value.shape[0] <= value.shape[1]):
        return None
    if value.name == "eye":
        return Marks(1, 0)
    if value.name == "diag_embed" and value["offset"] == 0:
        return Marks(fill, 0) if (fill := constant(value.args[0])) is not None else None
    if value.name == "fill_diagonal" or _scatters_on_diagonal(value):
        on, off = plain_number(value.get("value")), constant(value["self"])
        return None if on is None or off is None else _mapped(Marks(on, off), value.dtype)
    if value.name in ("eq", "ne") and _compares_positions(value):
        return Marks(1, 0) if value.name == "eq" else Marks(0, 1)
    varying = [x for x in value.inputs if constant(x) is None]
    if len(varying) != 1 or not (found := marks(varying[0], steps - 1)):
        return None
    if value.name in ("alias", "detach", "clone", "_to_copy"):
        return _mapped(found, value.dtype)
    square = same(*value.shape)
    if value.name in ("t", "transpose", "permute") and square and same(found.offset, 0):
        return found
    if value.name == "roll" and square and len(value["dims"]) == 1:
        (shift,), (dim,) = value["shifts"], value["dims"]
        return replace(found, offset=found.offset + (shift if dim % 2 else -shift))
    return _pointwise(value, varying[0], found) if value.name in RULES else None


def _scatters_on_diagonal(value: Value) -> bool:
    """`x.scatter(1, arange(m)[:, None], ...)`"""
    if value.name != "scatter" or value["dim"] % 2 != 1 or value.get("reduce"):
        return False
    return counts_up(value["index"]) and same_shape(value["index"].shape, (value.shape[0], 1))


def _mapped(found: Marks, dtype: torch.dtype) -> Marks:
    both = torch.tensor([found.on, found.off], dtype=torch.float64, device="cpu")
    on, off = both.to(dtype).tolist()
    return replace(found, on=on, off=off)


def _pointwise(value: Value, source: Value, found: Marks) -> Marks | None:
    """Runs the op on the two numbers."""

    def stand_in(x: Value) -> torch.Tensor:
        numbers: Any = [found.on, found.off] if x is source else [constant(x)] * 2
        return torch.tensor(numbers if x.ndim else numbers[0], dtype=x.dtype, device="cpu")

    args, kwargs = tree_map_only(Value, stand_in, (value.args, value.kwargs))
    changes = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in (*args, *kwargs.values()))
    if value.op is None or changes:
        return None
    on, off = value.op(*args, **kwargs).tolist()
    return _mapped(replace(found, on=on, off=off), value.dtype)


def _compares_positions(value: Value) -> bool:
    """`arange(m)[:, None] == arange(n)`"""
    sides = [Load.whole(value).broadcast(x).resolved() for x in value.inputs]
    axes = sorted(side.axes for side in sides)
    return axes == [[Axis(0)], [Axis(1)]] and all(map(_is_position, sides))


def _is_position(load: Load) -> bool:
    return len(without_ones(load.value.shape)) == 1 and counts_up(load.value)


def one_hot_labels(value: Value, dim: int) -> Call | None:
    """The position of the 1 along `dim` in each row of `F.one_hot(labels)`, flattened."""
    while value.name == "_to_copy":
        value = value.args[0]
    if value.name != "eq" or len(value.inputs) != 2:
        return None
    sides = [Load.whole(value).broadcast(x).resolved() for x in value.inputs]
    others = [axis for axis in Load.whole(value).axes if axis != Axis(dim)]
    for labels, classes in (sides, sides[::-1]):
        if classes.axes == [Axis(dim)] and _is_position(classes) and sorted(labels.axes) == others:
            flat = labels.arranged(others).reshape(-1).long()
            inside = flat.ge(0).logical_and(flat.lt(value.shape[dim]))
            return flat.where(inside, NO_LABEL) if labels.value.dtype in _WHOLE_NUMBERS else None
    return None


def _before_copies(value: Value) -> Value:
    """The value whose elements these are, in the same order."""
    while value.name in _COPIES or (
        value.name == "slice" and same_shape(value.shape, value.args[0].shape)
    ):
        keeps_values = value.name == "_to_copy" and value.dtype in _WHOLE_NUMBERS
        if value.dtype != value.args[0].dtype and not keeps_values:
            break
        value = value.args[0]
    return value


def constant(value: Value) -> float | None:
    """The number in every element."""
    fill = fill_of(_before_copies(value))
    return int(fill) if fill is not None and value.dtype in _WHOLE_NUMBERS else fill


def counts_up(value: Value) -> bool:
    """Whether the elements are 0, 1, 2 and so on."""
    source = _before_copies(value)
    if source.name == "add" and plain_number(source["other"]) == 0:  # the offset of rank 0
        return counts_up(source["self"])
    if source.name == "literal" and source.dtype in _WHOLE_NUMBERS:
        return bool(source.args[0] == [*range(source.numel_hint)])
    if source.name != "arange" or source.dtype not in _WHOLE_NUMBERS:
        return False
    start, step = (source.get(name) for name in ("start", "step"))
    return (start is None or same(start, 0)) and (step is None or is_one(step))
