"""Scores: what a program computes from distances before a search, such as `1 - d / length`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Assumptions, Size, same
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_cast, plain_number
from fused_backend.patterns.hamming.comparison import Comparison

_ARITHMETIC = ("neg", "add", "sub", "rsub", "mul", "div")
_LONGEST_TRIED = 2**20
_LONGEST_SYMBOLIC = 2**16


def is_step(value: Value, length: Size) -> bool:
    """Whether `value` is a cast, or elementwise arithmetic on one tensor with known numbers."""
    if value.in_place or value.dtype.is_complex or value.dtype == torch.bool:
        return False
    if is_cast(value):
        return True
    if value.name not in _ARITHMETIC or len(value.inputs) != 1 or value.get("rounding_mode"):
        return False
    return value.args[0] is value.inputs[0] and all(
        plain_number(x) is not None or (isinstance(x, torch.SymInt) and same(x, length))
        for x in (*value.args[1:], value.get("alpha") or 1)
    )


@dataclass(frozen=True)
class Score:
    """The function from a Hamming distance to `count`, and on through `steps`."""

    count: Value
    comparison: Comparison
    steps: tuple[Value, ...] = ()

    def of(self, distances: Call) -> Call:
        return self._apply(distances, Call, self.comparison.length)

    def direction(self, assumptions: Assumptions) -> int:
        """1 if the score strictly rises with the distance, and -1 if it strictly falls.

        Otherwise 0, as when rounding gives two distances the same score.
        """
        length, is_plain = self.comparison.length, not self.steps and self.count.name != "mean"
        if self.comparison.table:
            return int(is_plain)  # Steps cannot be tried on every possible sum.
        if is_plain and self.count.dtype == torch.int64:
            return -1 if self.comparison.counts_matches else 1
        if self.comparison.by_difference and not all(x.dtype.is_floating_point for x in self.steps):
            return 0  # a NaN would become a number
        if not isinstance(length, int):
            if not assumptions.hold(length <= _LONGEST_SYMBOLIC):
                return 0
            length = _LONGEST_SYMBOLIC
        if length > _LONGEST_TRIED:
            return 0
        scores = self._apply(torch.arange(length + 1, device="cpu"), _evaluate, length)
        if not scores.isfinite().all():
            return 0
        return int((scores[1:] > scores[:-1]).all()) - int((scores[1:] < scores[:-1]).all())

    def _apply(self, x: Any, call: Callable[..., Any], length: Size) -> Any:
        """`x` is a `Call` or a tensor, and `call` applies an op to such a thing."""

        def number(given: Any) -> Any:
            if (plain := plain_number(given)) is None:
                return length
            return int(plain) if isinstance(given, torch.SymInt) else plain

        if self.comparison.counts_matches:
            x = -x + length
        if self.count.name == "mean":
            x = x.to(torch.promote_types(self.count.dtype, torch.float32)) / length
        x = x.to(self.count.dtype)
        for step in self.steps:
            if is_cast(step):
                x = x.to(step.dtype)
            else:
                kwargs = {name: v and number(v) for name, v in step.kwargs.items()}
                x = call(step.op, x, *map(number, step.args[1:]), **kwargs)
        return x


def _evaluate(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return op(*args, **kwargs)
