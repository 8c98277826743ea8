"""Integers as linear functions (forms) of the bits of one word, which is enough to prove that a bit
trick is a popcount.

Sums, and products with constants, are linear modulo 2^width. A mask or a shift is linear if no
carry can cross its edges, which the bounds of the form show. Otherwise it raises `NotLinear`.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch


class NotLinear(Exception):
    pass


@dataclass(frozen=True)
class Form:
    """`constant + sum(weight * bit)`, in exact integers. No weight is zero."""

    constant: int = 0
    weights: Mapping[Hashable, int] = field(default_factory=dict)

    def __add__(self, other: "Form") -> "Form":
        sums = {**self.weights, **{x: self.weights.get(x, 0) + y for x, y in other.weights.items()}}
        return Form(self.constant + other.constant, {x: y for x, y in sums.items() if y})

    def __sub__(self, other: "Form") -> "Form":
        return self + other.times(-1)

    @property
    def bounds(self) -> tuple[int, int]:
        weights = self.weights.values()
        return (
            self.constant + sum(x for x in weights if x < 0),
            self.constant + sum(x for x in weights if x > 0),
        )

    @property
    def number(self) -> int:
        if self.weights:
            raise NotLinear
        return self.constant

    def times(self, factor: int) -> "Form":
        weights = {x: y * factor for x, y in self.weights.items() if factor}
        return Form(self.constant * factor, weights)

    def low_bits(self, count: int) -> "Form":
        """This form modulo 2^count.

        The reduced weights must be all positive or all negative, and the result must never wrap.
        """
        modulus = 1 << count
        rests = {x: y % modulus for x, y in self.weights.items() if y % modulus}
        for weights in (rests, {x: y - modulus for x, y in rests.items()}):
            form = Form(self.constant % modulus, weights)
            if form.bounds[0] >= 0 and form.bounds[1] < modulus:
                return form
        raise NotLinear

    def bit_field(self, start: int, end: int) -> "Form":
        """The bits from `start` up to `end`, as an unsigned number."""
        both = self.low_bits(end) - self.low_bits(start)
        return Form(both.constant >> start, {x: y >> start for x, y in both.weights.items()})

    def masked(self, mask: int, width: int) -> "Form":
        runs = re.finditer("1+", f"{mask % (1 << width):b}"[::-1])
        return sum((self.bit_field(*x.span()).times(1 << x.start()) for x in runs), Form())

    def shifted_right(self, count: int, dtype: torch.dtype) -> "Form":
        width = width_of(dtype)
        if not 0 <= count < width:
            raise NotLinear
        return self.bit_field(count, width) - self._sign(dtype).times(1 << (width - count))

    def exact(self, dtype: torch.dtype) -> "Form":
        """The value after wrapping around to the range of the integer `dtype`."""
        width = width_of(dtype)
        return self.low_bits(width) - self._sign(dtype).times(1 << width)

    def through_table(self, table: Sequence[int]) -> "Form":
        """`table[self]`. The table's values must be linear in the index's unknown bits."""
        (least, greatest), bits = self.bounds, [*self.weights]
        if least < -len(table) or greatest >= len(table) or 1 << len(bits) > len(table):
            raise NotLinear
        start = table[self.constant]
        found = {x: table[self.constant + self.weights[x]] - start for x in bits}
        for choice in range(1 << len(bits)):
            ones = [x for place, x in enumerate(bits) if choice >> place & 1]
            index = self.constant + sum(self.weights[x] for x in ones)
            if table[index] != start + sum(found[x] for x in ones):
                raise NotLinear
        return Form(start, {x: y for x, y in found.items() if y})

    def _sign(self, dtype: torch.dtype) -> "Form":
        """The sign bit. If it is not linear, it is a new unknown that a later mask may remove."""
        try:
            return self.bit_field(width_of(dtype) - 1, width_of(dtype)).times(dtype.is_signed)
        except NotLinear:
            return Form(0, {object(): 1}).times(dtype.is_signed)


def width_of(dtype: torch.dtype) -> int:
    return 8 * dtype.itemsize


def word(dtype: torch.dtype) -> Form:
    """The form of an arbitrary unsigned word, with an unknown for each bit, keyed by its index."""
    return Form(0, {place: 1 << place for place in range(width_of(dtype))})
