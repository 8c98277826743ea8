"""Describes views as maps between axes.

This distinguishes `b.T` from `b.reshape(...)`, and an op on corresponding rows of two tensors from
a broadcast over all pairs of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import (
    Assumptions,
    Size,
    is_broadcast,
    is_one,
    known,
    same,
    same_shape,
    without_ones,
)
from fused_backend.graph.trace import Value

_MOST_COORDINATES = 16
RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")


class Along(NamedTuple):
    """A source dimension that is read at `start + step * i`, as `i` runs along the view's `dim`.

    `whole` means that the view covers all of the source dimension.
    """

    dim: int
    start: Size = 0
    step: int = 1
    whole: bool = True


class At(NamedTuple):
    """A source dimension that is read at one index."""

    position: Size


ViewMap = list[Along | At]


def view_map(value: Value) -> ViewMap | None:
    """How each dimension of `value.args[0]` is read, if `value` merely rearranges its elements.

    A reshape that merges or splits dimensions has no such map.
    """
    return _MAPS[value.name](value, value.args[0]) if is_rearrangement(value) else None


def is_rearrangement(value: Value) -> bool:
    """Whether `value` holds elements of its first argument, with nothing computed."""
    return value.name in _MAPS and value.dtype == value.args[0].dtype


def _identity(value: Value, source: Value) -> ViewMap:
    return [Along(dim) for dim in range(source.ndim)]


def _permute(value: Value, source: Value) -> ViewMap:
    order = list(range(source.ndim))
    if value.name == "permute":
        order = [dim % source.ndim for dim in value["dims"]]
    elif source.ndim > 1:
        first, second = (0, 1) if value.name == "t" else (value["dim0"], value["dim1"])
        order[first], order[second] = order[second], order[first]
    return [Along(order.index(dim)) for dim in range(source.ndim)]


def _reshape(value: Value, source: Value) -> ViewMap | None:
    if not same_shape(without_ones(value.shape), without_ones(source.shape)):
        return None
    dims = (dim for dim, size in enumerate(value.shape) if not is_one(size))
    return [At(0) if is_one(size) else Along(next(dims)) for size in source.shape]


def _expand(value: Value, source: Value) -> ViewMap | None:
    pairs = list(enumerate(source.shape, start=value.ndim - source.ndim))
    if value.name == "repeat" and not all(is_one(s) or same(s, value.shape[d]) for d, s in pairs):
        return None
    return [At(0) if is_broadcast(s, value.shape[d]) else Along(d) for d, s in pairs]


def _from_the_start(index: Size, size: Size) -> Size | None:
    if known(index >= 0):
        return index
    return torch.sym_max(size + index, 0) if known(index < 0) else None


def _select(value: Value, source: Value) -> ViewMap | None:
    at = value["dim"] % source.ndim
    index = value["index"] if value.name == "select" else value.output or 0
    if (position := _from_the_start(index, source.shape[at])) is None:
        return None
    return [At(position) if d == at else Along(d - (d > at)) for d in range(source.ndim)]


def _slice(value: Value, source: Value) -> ViewMap | None:
    at, step = value["dim"] % source.ndim, value.get("step") or 1
    start: Size | None
    if value.name == "slice":
        start = _from_the_start(0 if value["start"] is None else value["start"], source.shape[at])
    elif value.name == "split":
        start = value["split_size"] * value.output
    else:
        start = sum(value["split_sizes"][: value.output])
    if start is None or not isinstance(step, int):
        return None
    if not known(start <= source.shape[at]):
        start = torch.sym_min(start, source.shape[at])
    part = Along(at, start, step, same(value.shape[at], source.shape[at]))
    return [part if d == at else Along(d) for d in range(source.ndim)]


def _diagonal(value: Value, source: Value) -> ViewMap | None:
    offset, dims = value["offset"], [value[name] % source.ndim for name in ("dim1", "dim2")]
    if not (known(offset >= 0) or known(offset < 0)):
        return None
    starts = dict(zip(dims, (0, offset) if known(offset >= 0) else (-offset, 0), strict=True))
    others = iter(range(source.ndim))
    return [
        Along(value.ndim - 1, starts[d], 1, same(size, value.shape[-1]))
        if d in starts
        else Along(next(others))
        for d, size in enumerate(source.shape)
    ]


_MAPS: dict[str, Callable[[Value, Value], ViewMap | None]] = {
    **dict.fromkeys(("alias", "detach", "clone"), _identity),
    **dict.fromkeys(("t", "transpose", "permute"), _permute),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("expand", "repeat"), _expand),
    **dict.fromkeys(("select", "unbind"), _select),
    **dict.fromkeys(("slice", "split", "split_with_sizes"), _slice),
    **dict.fromkeys(("diagonal", "diagonal_copy"), _diagonal),
}


def holds_coordinates(value: Value, dim: int) -> bool:
    """Whether `dim` is a short last dimension, like the 4 coordinates of a box.

    Such a size is not expected to change between calls, even if it is symbolic.
    """
    return dim == value.ndim - 1 > 0 and size_hint(value.shape[dim]) <= _MOST_COORDINATES


class Axis(NamedTuple):
    """An index variable that runs along a dimension, like a letter in an einsum."""

    number: int


Index = tuple[Axis | int, ...]

INNER = Axis(-1)  # runs along a dimension that the result lacks, such as one that is summed over


@dataclass(frozen=True)
class Load:
    """The element of `value` at `index`. If `detached`, this read passes no gradient back."""

    value: Value
    index: Index
    detached: bool = False

    @staticmethod
    def whole(value: Value) -> "Load":
        """Each element of `value`, with `Axis(d)` running along dimension `d`."""
        return Load(value, tuple(0 if is_one(s) else Axis(d) for d, s in enumerate(value.shape)))

    @property
    def axes(self) -> list[Axis]:
        return [entry for entry in self.index if isinstance(entry, Axis)]

    def into(self, argument: Value, index: Sequence[Axis | int]) -> "Load":
        """Returns the element at `index` of `argument`, which is one of this value's arguments."""
        entries = (0 if is_one(s) else i for s, i in zip(argument.shape, index, strict=True))
        return Load(argument, tuple(entries), self.detached or self.value.cuts(argument))

    def broadcast(self, argument: Value) -> "Load":
        """The element of a pointwise op's argument that this element is computed from."""
        skipped = self.value.ndim - argument.ndim
        dims = zip(argument.shape, self.value.shape[skipped:], self.index[skipped:], strict=True)
        return self.into(argument, [0 if is_broadcast(size, to) else i for size, to, i in dims])

    def cdist_sides(self, coordinate: Axis | int) -> tuple["Load", "Load"]:
        """For an element of a `cdist`, returns the given coordinate of each of its two points."""
        *batch, row, column = self.index
        first, second = (
            self.into(x, (*batch[len(batch) + 2 - x.ndim :], own, coordinate))
            for x, own in zip(self.value.args[:2], (row, column), strict=True)
        )
        return first, second

    def through_view(self, assumptions: Assumptions | None = None) -> "Load | None":
        """Returns the same element in the view's source, or None if it cannot be expressed there.

        Each axis must run along a whole dimension of the source. A fixed position must be a plain
        int. With `assumptions` it may also be symbolic, in a dimension that `holds_coordinates`.
        """
        if (dims := view_map(self.value)) is None:
            return None
        index: list[Axis | Size] = []
        for dim in dims:
            if isinstance(dim, At):
                index.append(dim.position)
            elif not isinstance(entry := self.index[dim.dim], Axis):
                index.append(dim.start + entry * dim.step)
            elif dim.whole:
                index.append(entry)
            else:
                return None
        symbolic = (dim for dim, i in enumerate(index) if isinstance(i, torch.SymInt))
        if not all(assumptions and holds_coordinates(self.value.args[0], d) for d in symbolic):
            return None
        pin = (assumptions or Assumptions()).pin
        load = self.into(self.value.args[0], [i if isinstance(i, Axis) else pin(i) for i in index])
        return load if len(set(load.axes)) == len(load.axes) or assumptions else None

    def resolved(self) -> "Load":
        """The same element, as far back through views as it can be followed."""
        load = self
        while source := load.through_view():
            load = source
        return load

    def arranged(self, axes: Sequence[Axis | None]) -> Call:
        """Returns the elements as a tensor with one dimension for each of `axes`, in that order.

        A dimension has size 1 if the load does not use its axis.
        """
        tensor = Call.of(self.value)
        if self.detached:
            tensor = tensor.detach()
        for dim, entry in reversed(list(enumerate(self.index))):
            if not isinstance(entry, Axis):
                tensor = tensor.select(dim, entry)
        own = self.axes
        while repeated := next((axis for axis in own if own.count(axis) > 1), None):
            first, second, *_ = (dim for dim, axis in enumerate(own) if axis == repeated)
            tensor = tensor.diagonal(0, first, second)
            own = [axis for dim, axis in enumerate(own) if dim not in (first, second)] + [repeated]
        order = [own.index(axis) for axis in axes if axis in own]
        if order != sorted(order):
            tensor = tensor.permute(*order)
        for dim, axis in enumerate(axes):
            if axis not in own:
                tensor = tensor.unsqueeze(dim)
        return tensor
