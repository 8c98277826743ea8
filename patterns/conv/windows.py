"""Factors a depthwise filter that the graph builds as the product of a row and a column."""

import functools
import operator
from typing import NamedTuple

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Assumptions, is_one
from fused_backend.graph.trace import Value
from fused_backend.graph.values import fill_of, plain_number
from fused_backend.graph.views import Axis, Load

_CHANNEL, _DOWN, _ACROSS = Axis(0), Axis(2), Axis(3)
# Limits the depth of the search through the ops that build a filter.
_MOST_STEPS = 16


class Taps(NamedTuple):
    """Both are [channels, taps], in float32."""

    row: Call
    column: Call


class _Factor(NamedTuple):
    source: Load | float
    divides: bool = False


def taps_of(layer: Value, assumed: Assumptions) -> Taps | None:
    """Returns the row and the column whose outer product is the layer's filter.

    Returns None unless the graph builds the filter from such factors and it does not require grad.
    Eager's rounding of the product is not reproduced. The taps must be finite: two 1-D filters
    would multiply an infinite tap with partial sums, where eager multiplies it with single pixels.
    """
    weight = layer["weight"]
    if weight.requires_grad or (found := _factors(Load.whole(weight), layer, _MOST_STEPS)) is None:
        return None
    channels, _, rows, columns = map(assumed.pin, weight.shape)

    def side(axis: Axis, count: int) -> Call:
        def multiplied(total: Call, factor: _Factor) -> Call:
            source = factor.source
            vector = (
                source.arranged([_CHANNEL, axis]).to(layer.device, torch.float32)
                if isinstance(source, Load)
                else source
            )
            return (operator.truediv if factor.divides else operator.mul)(total, vector)

        ones = Call(torch.ones, channels, count, dtype=torch.float32, device=layer.device)
        own = (x for x in found if _is_of_the_column(x, columns) == (axis == _DOWN))
        return functools.reduce(multiplied, own, ones)

    return Taps(side(_ACROSS, columns), side(_DOWN, rows))


def _is_of_the_column(factor: _Factor, columns: int) -> bool:
    return columns == 1 or (isinstance(factor.source, Load) and _DOWN in factor.source.axes)


def _factors(load: Load, layer: Value, steps: int) -> list[_Factor] | None:
    load = load.resolved()
    value = load.value
    if not value.dtype.is_floating_point or not steps:
        return None
    # Look through casts, except for an explicit one to 16 bits, whose rounding is intended.
    if value.name == "_to_copy" and (
        value.dtype.itemsize >= 4 or value.step is layer.step or value.dtype == value.args[0].dtype
    ):
        return _factors(load.broadcast(value.args[0]), layer, steps - 1) or _vector(load)
    if not {_DOWN, _ACROSS} <= {*load.axes}:
        return _vector(load)
    if (fill := fill_of(value)) is not None:
        return [_Factor(fill)]
    if value.name == "mm" and is_one(value["self"].shape[1]):
        down, across = load.index
        return [
            _Factor(load.into(value["self"], (down, 0))),
            _Factor(load.into(value["mat2"], (0, across))),
        ]
    if value.name not in ("mul", "div") or value.get("rounding_mode"):
        return None
    found = list[_Factor]()
    for position, x in enumerate(value.args):
        if isinstance(x, Value):
            own = _factors(load.broadcast(x), layer, steps // 2)
        else:
            own = None if (number := plain_number(x)) is None else [_Factor(number)]
        if own is None:
            return None
        found += [
            y._replace(divides=y.divides ^ (value.name == "div" and position == 1)) for y in own
        ]
    return found


def _vector(load: Load) -> list[_Factor] | None:
    return None if {_DOWN, _ACROSS} <= {*load.axes} else [_Factor(load)]
