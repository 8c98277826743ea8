"""Blurred maps that feed one formula, as in SSIM: the arguments of a pass, and its reference.

A pass's formula has the form `results(...)`, in which `blurred(signal)` may appear as a term. A
"signal" is a pointwise formula of the "sources", the input images x0, x1 and so on, and a "map" is
a blurred signal. Outside `blurred(...)`, the names x0, x1 and so on mean the "centres": images that
are read unblurred, at the result's own pixel. The operand after the last centre holds the scalar
constants, which are indexed as lanes, such as `x0[1]`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.formula.expr import (
    Expr,
    Input,
    call,
    evaluate,
    function_named,
    leaf,
    substituted,
    walk,
)
from fused_backend.formula.text import parse_with
from fused_backend.ops._checks import arithmetic_dtype

SCHEMA = "Tensor row, Tensor column, int[4] padding, str formula, Tensor? constants, bool sums"
FILTERED = -2  # a pseudo-operand: its lane i stands for the i-th blurred signal


class Formulas(NamedTuple):
    signals: list[Expr]
    results: list[Expr]  # formulas of the lanes of `FILTERED`, the centres and the constants


def blurred(signal: Expr) -> Expr:
    return Expr("blurred", (signal,))


@functools.lru_cache(maxsize=1024)
def formulas_of(formula: str) -> Formulas:
    def make(name: str, *args: Expr) -> Expr:
        if name in ("blurred", "results"):
            return Expr(name, args)
        function_named(name)
        return call(name, *args)

    results = parse_with(make, formula).args
    maps = [x for x in walk(*results) if x.op == "blurred"]
    names = {x: leaf(Input(FILTERED, lane)) for lane, x in enumerate(maps)}
    return Formulas([x.args[0] for x in maps], substituted(results, names))


class Blur(NamedTuple):
    """The arguments of one pass. The signals are padded with zeros; negative padding crops them."""

    sources: Sequence[Tensor]  # of one shape, [images, channels, height, width]
    centres: Sequence[Tensor]  # of the results' shape
    dtypes: Sequence[torch.dtype]  # of the results
    row: Tensor  # [channels, taps], in float32
    column: Tensor
    padding: Sequence[int]  # left, right, top, bottom
    formula: str
    constants: Tensor | None
    sums: bool  # whether the first result is summed over each plane

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a result that is not summed."""
        (images, channels, height, width), (left, right, top, bottom) = (
            self.sources[0].shape,
            self.padding,
        )
        height += top + bottom - self.column.shape[1] + 1
        return images, channels, height, width + left + right - self.row.shape[1] + 1

    def empty_results(self) -> list[Tensor]:
        shapes = (self.shape[: 2 if self.sums and i == 0 else 4] for i in range(len(self.dtypes)))
        return [self.row.new_empty(x, dtype=y) for x, y in zip(shapes, self.dtypes, strict=True)]


def reference(given: Blur) -> list[Tensor]:
    (signals, results), wide = formulas_of(given.formula), arithmetic_dtype(given.row.dtype)
    inputs = {Input(number): x for number, x in enumerate(given.centres)}
    for lane, x in enumerate([] if given.constants is None else given.constants):
        inputs[Input(len(given.centres), lane)] = x
    sources = {Input(number): x for number, x in enumerate(given.sources)}
    for lane, signal in enumerate(evaluate(signals, sources, wide)):
        planes = F.pad(
            signal.to(wide).expand(given.sources[0].shape), [max(x, 0) for x in given.padding]
        )
        planes = F.pad(planes, [min(x, 0) for x in given.padding])
        for taps in (given.row[:, None, None], given.column[:, None, :, None]):
            planes = F.conv2d(planes, taps, groups=len(taps))
        inputs[Input(FILTERED, lane)] = planes
    found = [x.expand(given.shape) for x in evaluate(results, inputs, wide)]
    found[0] = found[0].sum((2, 3)) if given.sums else found[0]
    return [x.copy_(y) for x, y in zip(given.empty_results(), found, strict=True)]
