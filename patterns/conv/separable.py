"""Two depthwise layers in a row, of which one filters the rows and the other the columns.

The op may take them in the other order, and moves the second one's padding before the first. That
needs finite taps: an infinite one would meet other zeros and other sums than in eager.
"""

from fused_backend.graph.call import Call
from fused_backend.ops.conv import depthwise
from fused_backend.ops.conv.separable import SEPARABLE
from fused_backend.ops.conv.window import Window
from fused_backend.patterns.conv.layer import Layer


def as_one(first: Layer, second: Layer) -> Call | None:
    """What `second` gives, from the input of `first`."""
    if not second.is_only_reader() or first.value["bias"] or first.feeder or first.value.tracked:
        return None
    if second.value.tracked or first.value.step.modes != second.value.step.modes:
        return None
    if not all(depthwise.accepts(x.problem, backward=True) for x in (first, second)):
        return None
    if max(*first.window.dilation, *second.window.dilation) > 1:
        return None
    row, column = (first, second) if first.filters[2] == 1 == second.filters[3] else (second, first)
    window = _joint_window(row, column, is_row_first=row is first)
    if window is None:
        return None
    return Call(
        SEPARABLE,
        first.operand(first.input),
        *(layer.operand(layer.value["weight"]) for layer in (row, column)),
        second.operand(second.value["bias"]),
        *(window.stride, window.padding, window.border),
        *(second.after.scale, second.after.shift, second.after.activation),
        *second.after.statistics,
    )


def _joint_window(row: Layer, column: Layer, is_row_first: bool) -> Window | None:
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
