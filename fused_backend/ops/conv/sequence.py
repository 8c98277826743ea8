"""A depthwise filter over time with its pointwise neighbours: its arguments, and its reference."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.formula import UPSTREAM, Input, evaluate, gradients, parse
from fused_backend.formula.expr import const
from fused_backend.ops._checks import arithmetic_dtype

OPERANDS = (Input(0), Input(1))  # x0 and x1, in both `before` and `after`
SCHEMA = (
    "Tensor[] inputs, Tensor taps, Tensor? bias, Tensor? gate, str before, str after, int left,"
    " SymInt length, bool channels_last, int[] parts"
)


class Filter(NamedTuple):
    """`after(bias + sum(taps[k] * signal[t - left + k]), gate[t])`, for t in `range(length)`.

    The signal is `before(*inputs)`, and zero beyond the inputs' ends. The inputs, the gate and the
    result are [batch, channels, time].
    """

    inputs: Sequence[Tensor]
    taps: Tensor  # [channels, taps]
    bias: Tensor | None
    gate: Tensor | None
    before: str
    after: str
    left: int
    length: int
    channels_last: bool  # the layout of the result, and of the gradients
    # If `parts` is not empty, there is one input, which is split into equal chunks along its
    # channels and gets its gradient as one tensor. `parts` lists which chunks are the two operands
    # of `before` and, if there is a third, the gate.
    parts: Sequence[int]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the result."""
        return self.inputs[0].shape[0], self.taps.shape[0], self.length

    @property
    def streams(self) -> list[Tensor]:
        """The tensors that vary over time: the inputs, followed by the gate if there is one."""
        return [*self.inputs, *([] if self.gate is None else [self.gate])]

    def operands(self, streams: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor | None]:
        """Splits the `streams`, or their gradients, into the operands of `before` and the gate."""
        size, gate = self.taps.shape[0], None if self.gate is None else streams[-1]
        if not self.parts:
            return streams[: len(self.inputs)], gate
        first, second, *third = (streams[0].narrow(1, i * size, size) for i in self.parts)
        return (first, second), next(iter(third), gate)

    def empty(self, shape: Sequence[int]) -> Tensor:
        batch, channels, length = shape
        if self.channels_last:
            return self.taps.new_empty_strided(shape, (length * channels, 1, channels))
        return self.taps.new_empty((batch, channels, length))

    def empty_result(self) -> Tensor:
        return self.empty(self.shape)

    def empty_gradients(self) -> list[Tensor]:
        """Allocates a gradient for each of the `streams`, and then one for the taps and the bias.

        That last tensor has a row for each tap, and a final row for the bias.
        """
        (channels, count), wide = self.taps.shape, arithmetic_dtype(self.taps.dtype)
        sums = self.taps.new_empty((count + 1, channels), dtype=wide)
        return [*(self.empty(x.shape) for x in self.streams), sums]


def _named(tensors: Sequence[Tensor | None]) -> dict[Input, Tensor]:
    return {name: x for name, x in zip(OPERANDS, tensors, strict=False) if x is not None}


def _padding(given: Filter) -> tuple[int, int]:
    """The (left, right) padding that gives exactly `length` results. Either may be negative."""
    needed = given.length + given.taps.shape[1] - 1
    return given.left, needed - given.left - given.inputs[0].shape[2]


def _padded(signal: Tensor, sides: tuple[int, int]) -> Tensor:
    """Pads first and crops second. `F.pad` crops first, and fails if that leaves nothing."""
    grown = F.pad(signal, [max(x, 0) for x in sides])
    return grown.narrow(2, max(-sides[0], 0), signal.shape[2] + sum(sides))


def _windows_and_sums(given: Filter) -> tuple[Tensor, Tensor]:
    wide = arithmetic_dtype(given.taps.dtype)
    (signal,) = evaluate([parse(given.before)], _named(given.operands(given.streams)[0]), wide)
    padded, taps = _padded(signal, _padding(given)), given.taps.to(wide)[:, None]
    bias = None if given.bias is None else given.bias.to(wide)
    return padded.unfold(2, given.length, 1), F.conv1d(padded, taps, bias, groups=len(taps))


def reference(given: Filter) -> Tensor:
    (_, sums), (_, gate) = _windows_and_sums(given), given.operands(given.streams)
    (result,) = evaluate([parse(given.after)], _named([sums, gate]), sums.dtype)
    return given.empty_result().copy_(result)


def reference_gradients(given: Filter, grad: Tensor) -> list[Tensor]:
    (windows, sums), out = _windows_and_sums(given), given.empty_gradients()
    *to_streams, to_filter = out
    (inputs, gate), (to_inputs, to_gate) = map(given.operands, (given.streams, to_streams))

    def through(formula: str, operands: Sequence[Tensor | None], upstream: Tensor) -> list[Tensor]:
        derived = gradients(parse(formula), (0, 1))
        formulas = (derived.get(name, const(0)) for name in OPERANDS)
        return evaluate(formulas, _named(operands) | {UPSTREAM: upstream}, sums.dtype)

    of_sums, of_gate = (x.expand_as(sums) for x in through(given.after, [sums, gate], grad))
    taps, (left, right) = given.taps.to(sums.dtype)[:, None], _padding(given)
    of_signal = _padded(F.conv_transpose1d(of_sums, taps, groups=len(taps)), (-left, -right))
    for target, value in zip(to_inputs, through(given.before, inputs, of_signal), strict=False):
        target.copy_(value)
    if to_gate is not None:
        to_gate.copy_(of_gate)
    of_taps = (windows * of_sums[:, :, None]).sum((0, 3)).T
    torch.cat([of_taps, of_sums.sum((0, 2))[None]], out=to_filter)
    return out
