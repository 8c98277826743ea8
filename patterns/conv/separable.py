"""Separable depthwise filters: a row layer and a column layer, or one outer-product filter.

The op may apply the row and the column in the other order, and it moves the second layer's padding
before the first. That is only valid for finite taps: an infinite tap would multiply different zeros
and different partial sums than in eager.
"""

import torch

from fused_backend.graph.call import Call
from fused_backend.ops.conv import depthwise
from fused_backend.ops.conv.separable import SEPARABLE
from fused_backend.ops.conv.window import Window
from fused_backend.patterns.conv.layer import Layer
from fused_backend.patterns.conv.windows import Taps, taps_of

_FEWEST_TAPS = 6  # per side; up to 5x5, the unfactored filter is memory-bound anyway


def as_one(first: Layer, second: Layer) -> Call | None:
    """The single call that computes the result of `second` from the input of `first`, or None."""
    if (
        not second.is_only_reader()
        or first.value["bias"]
        or first.feeder
        or first.value.requires_grad
    ):
        return None
    if second.value.requires_grad or first.value.step.modes != second.value.step.modes:
        return None
    if not all(depthwise.accepts(x.geometry, backward=True) for x in (first, second)):
        return None
    if max(*first.window.dilation, *second.window.dilation) > 1:
        return None
    row, column = (first, second) if first.filters[2] == 1 == second.filters[3] else (second, first)
    window = joint_window(row, column, is_row_first=row is first)
    if window is None:
        return None
    weights = (layer.operand(layer.value["weight"]) for layer in (row, column))
    return _op(first, second, window, *weights)


def by_its_factors(layer: Layer) -> Call | None:
    """The separable call for a layer whose filter is an outer product, or None."""
    is_plain = not (layer.feeder or layer.value.requires_grad) and max(layer.window.dilation) == 1
    if not (is_plain and layer.has_tuned_backward) or min(layer.filters[2:]) < _FEWEST_TAPS:
        return None
    if not (taps := taps_of(layer.value, layer.assumed)):
        return None
    taps = _balanced(taps) if layer.value.dtype == torch.float16 else taps
    row, column = (x.to(layer.value.dtype).unsqueeze(1) for x in taps)
    return _op(layer, layer, layer.window, row.unsqueeze(2), column.unsqueeze(3))


def _balanced(taps: Taps) -> Taps:
    """Moves a power of two between the factors, so that the column's largest tap is from 1 to 2.

    The row then has the window's magnitude. Both fit into float16 if the window does.
    """
    scale = taps.column.abs().amax(1, keepdim=True).log2().floor().clamp(-126, 126).exp2()
    return Taps(taps.row * scale, taps.column / scale)


def _op(first: Layer, last: Layer, window: Window, *weights: Call | None) -> Call:
    return Call(
        SEPARABLE,
        first.operand(first.input),
        *weights,
        last.operand(last.value["bias"]),
        *(window.stride, window.padding, window.border),
        *(last.after.scale, last.after.shift, last.after.activation),
        *last.after.statistics,
    )


def joint_window(row: Layer, column: Layer, is_row_first: bool) -> Window | None:
    along, down = row.window, column.window
    if (row.filters[2], column.filters[3], along.stride[0], down.stride[1]) != (1, 1, 1, 1):
        return None
    # Padding in one direction commutes with a filter in the other, but not with more padding.
    late, early = (down, along) if is_row_first else (along, down)
    own, other = (slice(2, 4), slice(0, 2)) if is_row_first else (slice(0, 2), slice(2, 4))
    if any(late.padding[other]) or (any(late.padding[own]) and any(early.padding[own])):
        return None
    borders = {window.border for window in (along, down) if any(window.padding)} or {"zeros"}
    if len(borders) > 1:
        return None
    padding = tuple(a + b for a, b in zip(along.padding, down.padding, strict=True))
    return along._replace(
        stride=(down.stride[0], along.stride[1]), padding=padding, border=borders.pop()
    )
