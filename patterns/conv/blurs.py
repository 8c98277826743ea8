"""Finds blurs: depthwise layers with a separable filter that does not require grad."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from fused_backend._torch import size_hint
from fused_backend.graph.sizes import Assumptions, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.views import Along, At, view_map
from fused_backend.ops.conv.blur_launch import MOST_PIXELS, MOST_TAPS
from fused_backend.ops.conv.window import Window
from fused_backend.patterns.conv.layer import Layer, with_its_sources
from fused_backend.patterns.conv.separable import joint_window
from fused_backend.patterns.conv.windows import Taps, taps_of


class Blurred(NamedTuple):
    """One blur. `signal` is its input, and `result`, the blurred image, is also called a "map"."""

    result: Value
    signal: Value
    taps: Taps
    window: Window
    layers: list[Layer]
    covers: set[Value]  # the values after the signal, up to and including the result
    assumed: Assumptions

    @property
    def kind(self) -> Hashable:
        """A key that is equal for maps that one op can compute together."""
        return self.taps, self.window, repr(self.signal.shape), self.result.step.modes

    def pieces(self) -> list["Blurred"]:
        """Splits a blur whose batch is concatenated before the layer and sliced apart after it.

        Returns one map for each slice, or an empty list if the blur is not of that form.
        """
        joined, found = self.signal, list[Blurred]()
        if joined.name != "cat" or joined["dim"] % joined.ndim or joined.use_outside(self.covers):
            return []
        signals = joined["tensors"]
        if not all(
            same_shape(x.shape, signals[0].shape) and x.dtype == joined.dtype for x in signals
        ):
            return []
        size = signals[0].shape[0]
        for part in self.result.users:
            cut, *others = view_map(part) or [At(0)]
            if not isinstance(cut, Along) or others != [*map(Along, (1, 2, 3))] or cut.step != 1:
                return []
            number = size_hint(cut.start) // size_hint(size)
            is_a_piece = same(cut.start, number * size) and same(part.shape[0], size)
            if not is_a_piece or part.cuts(self.result):
                return []
            found.append(
                self._replace(
                    result=part, signal=signals[number], covers={*self.covers, joined, part}
                )
            )
        # If a slice's map is unused, eager gives its signal a zero gradient, but our op would give
        # None.
        unused = {x for x in signals if x.trained} - {x.signal for x in found if x.result.trained}
        is_cut = self.result.step.modes.grad and any(map(joined.cuts, signals))
        return [] if unused or is_cut else found


def blurred_maps(layers: Mapping[Value, Layer]) -> Iterator[Blurred]:
    plain = {value: x for value in layers if (x := _bare(value, layers[value]))}
    taken = set[Value]()
    for value, last in plain.items():
        if min(last.layers[0].filters[2:]) > 1:
            yield last
        elif (
            (first := plain.get(last.signal))
            and first.result not in taken
            and (both := _in_a_row(first, last))
        ):
            taken.add(value)
            yield both


def _bare(value: Value, seen: Layer) -> Blurred | None:
    """Reads the layer and its padding as a blur, without its epilogue. None if it is not a blur."""
    (channels, depth, *sides), window = seen.filters, seen.window
    if (depth, window.groups, *window.stride, *window.dilation) != (1, channels, 1, 1, 1, 1):
        return None
    pixels = max(size_hint(x.shape[2] * x.shape[3]) for x in (value, value["input"]))
    if value["bias"] or not value.numel_hint or max(sides) > MOST_TAPS or pixels > MOST_PIXELS // 2:
        return None
    layer = Layer.of(value, Assumptions(), keeps_padded_input=False)
    between = with_its_sources(value["input"])
    between += with_its_sources(layer.input) if layer.input not in between else []
    *covers, signal = between
    is_cut = value.step.modes.grad and any(a.cuts(b) for a, b in pairwise([value, *between]))
    if is_cut or not (taps := taps_of(value, layer.assumed)):
        return None
    covered = {value, *covers}
    if any(x.use_outside(covered) for x in covers):
        return None
    return Blurred(value, signal, taps, layer.window, [layer], covered, layer.assumed)


def _in_a_row(first: Blurred, second: Blurred) -> Blurred | None:
    if (
        first.result.use_outside(second.covers)
        or first.result.step.modes != second.result.step.modes
    ):
        return None
    is_row_first = first.layers[0].filters[2] == 1 == second.layers[0].filters[3]
    row, column = (first, second) if is_row_first else (second, first)
    window = joint_window(row.layers[0], column.layers[0], is_row_first)
    if window is None or row.layers[0].filters[3] == 1:
        return None
    second.assumed.add(first.assumed)
    return second._replace(
        signal=first.signal,
        taps=Taps(row.taps.row, column.taps.column),
        window=window,
        layers=first.layers + second.layers,
        covers=first.covers | second.covers,
    )
