"""One convolution of a trace, with the padding before it and the epilogue (`Stage`) after it.

A `conv1d` is treated as a 2-D layer over images of one row, and no neighbour is fused into it.
"""

from dataclasses import dataclass

import torch.nn.functional as F

from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Assumptions, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import plain_number
from fused_backend.graph.views import RESHAPES, is_rearrangement
from fused_backend.ops.conv import depthwise
from fused_backend.ops.conv.geometry import ConvGeometry
from fused_backend.ops.conv.public import CONV2D
from fused_backend.ops.conv.window import Window
from fused_backend.patterns.conv.stages import Stage, stage_after, uncast

_BORDERS = {
    "constant_pad_nd": "zeros",
    "reflection_pad2d": "reflect",
    "replication_pad2d": "replicate",
}


@dataclass(eq=False)
class Layer:
    value: Value  # the convolution itself
    input: Value  # the input before any padding op that has been fused into `window`
    filters: tuple[int, ...]
    window: Window
    after: Stage
    assumed: Assumptions
    feeder: "Layer | None" = None  # the cuDNN layer before, whose epilogue this layer applies

    @staticmethod
    def of(value: Value, assumed: Assumptions, keeps_padded_input: bool = True) -> "Layer":
        """Reads a convolution and its neighbours.

        `keeps_padded_input` says that the op would save the padded input for backward. A padding op
        is then fused only if no gradient is needed.
        """
        (filters, window), input = _geometry(value, assumed), value["input"]
        if value.ndim == 3:
            return Layer(value, input, filters, window, Stage(value), assumed)
        if not (keeps_padded_input and value.requires_grad):
            input, window = _unpadded(value, window, assumed)
        return Layer(
            value, input, filters, window, stage_after(value, filters[0], assumed), assumed
        )

    @property
    def geometry(self) -> ConvGeometry:
        """The layer's geometry, with the sizes of the call being compiled and eager's layout."""
        images = _with_a_height([*map(size_hint, self.input.shape)])
        channels_last = size_hint(self.value.strides[1]) == 1 != size_hint(self.value.strides[-1])
        shapes = images, self.filters, self.window, channels_last
        return ConvGeometry(self.value.dtype, *shapes, after=self.after.activation)

    @property
    def has_tuned_backward(self) -> bool:
        return depthwise.accepts(self.geometry, backward=True)

    def is_only_reader(self) -> bool:
        """Whether nothing else needs the input, padded or not."""
        return all(x.only_user for x in (self.input, *with_its_sources(self.value["input"])))

    def replacement(self) -> Call:
        weight, (bias, shift) = self.operand(self.value["weight"]), self._bias_and_shift()
        input, before = self._staged_input()
        if input and weight and self.value.ndim == 3:
            input, weight = input.unsqueeze(2), weight.unsqueeze(2)
        return Call(
            CONV2D,
            *(input, weight, bias, *self.window),
            *(self.after.scale, shift, self.after.activation),
            *(before.scale, before.shift, before.activation),
            not self.has_tuned_backward,
            *(*self.after.statistics, *before.statistics),
        )

    def operand(self, value: Value | None) -> Call | None:
        return Call.read_by(self.value, value) if value else None

    def _bias_and_shift(self) -> tuple[Call | None, Call | None]:
        """The op's bias and shift.

        Under autocast, a float32 bias is passed as the shift where possible. The shift is float32,
        so this saves the launch of autocast's cast.
        """
        bias = self.value["bias"]
        wide = bias and uncast(bias, self.value)
        if wide is not bias and self.after.is_identity_line and not self.value.requires_grad:
            return None, self.operand(wide)
        return self.operand(bias), self.after.shift

    def _staged_input(self) -> tuple[Call | None, Stage]:
        if self.feeder is None:
            return self.operand(self.input), Stage(self.input)
        source = self.feeder.value
        filters, window = _geometry(source, self.assumed)
        stage = stage_after(source, filters[0], self.assumed, source["bias"])
        if source["bias"] is None:
            return Call.of(source), stage
        # Inductor would add the bias in a separate pass, so call the convolution without it. The
        # stage already includes the bias.
        operands = (Call.of(source[name]) for name in ("input", "weight"))
        return Call(F.conv2d, *operands, None, *window.plain()), stage


def _geometry(value: Value, assumed: Assumptions) -> tuple[tuple[int, ...], Window]:
    def pair(name: str, of_one_row: int) -> list[int]:
        numbers = [*map(assumed.pin, value[name])]
        return [of_one_row, numbers[0]] if value.ndim == 3 else (numbers * 2)[:2]

    window = pair("stride", 1), pair("padding", 0), pair("dilation", 1)
    filters = _with_a_height([*map(assumed.pin, value["weight"].shape)])
    return filters, Window.of(*window, assumed.pin(value["groups"]))


def _with_a_height(shape: list[int]) -> tuple[int, ...]:
    return (*shape[:2], 1, shape[2]) if len(shape) == 3 else (*shape,)


def is_idle_view(value: Value) -> bool:
    """Whether the value is a view that changes nothing."""
    is_view = value.name in (*RESHAPES, "alias") and is_rearrangement(value)
    return is_view and same_shape(value.shape, value.args[0].shape)


def with_its_sources(value: Value) -> list[Value]:
    """The value, followed by the chain of values of which it is a no-op view."""
    return [value, *(with_its_sources(value.args[0]) if is_idle_view(value) else ())]


def _unpadded(value: Value, window: Window, assumed: Assumptions) -> tuple[Value, Window]:
    """Fuses a preceding padding op into the window if possible. Returns the input and the window.

    A padding that changes between calls, for instance with the image's size, is not fused: each
    amount would need its own graph.
    """
    given, *_, pad = value["input"], *with_its_sources(value["input"])
    border = _BORDERS.get(pad.name)
    if border is None or (border != "zeros" and any(window.padding)):
        return given, window
    if border == "zeros" and plain_number(pad["value"]) != 0:
        return given, window
    sides = [*pad["pad" if border == "zeros" else "padding"]]
    sides += [0] * (4 - len(sides))
    if (
        len(sides) > 4
        or not all(map(assumed.fixes, sides))
        or min(map(size_hint, sides)) < 0
        or not all(assumed.hold(size > 0) for size in pad["self"].shape[2:])
    ):
        return given, window
    padding = tuple(
        assumed.pin(side) + own for side, own in zip(sides, window.padding, strict=True)
    )
    return pad["self"], window._replace(padding=padding, border=border)
