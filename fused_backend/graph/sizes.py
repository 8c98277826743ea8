"""Questions about sizes that may be symbolic. None of them adds a guard."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import guard_bool, guard_int
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from fused_backend._torch import holds_now, size_hint, symbolic_expression

Size = int | torch.SymInt


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in every call that this graph will serve."""
    return known(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_one(size: Size) -> bool:
    return same(size, 1)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def without_ones(shape: Sequence[Size]) -> list[Size]:
    return [size for size in shape if not is_one(size)]


def is_broadcast(size: Size, to: Size) -> bool:
    """Whether a dimension of `size` is broadcast to `to`. If so, Dynamo has guarded on that."""
    return is_one(size) or size_hint(size) == 1 != size_hint(to)


def describe(*shapes: Sequence[Size]) -> str:
    """Formats shapes as `32x64, 200x64`, with the sizes of the call being compiled."""
    return ", ".join(
        "x".join(str(size_hint(size)) for size in shape) or "scalar" for shape in shapes
    )


def simplified(size: Size) -> Size:
    """A plain int if the size can take only one value."""
    if isinstance(size, torch.SymInt) and symbolic_expression(size).is_number:
        return int(symbolic_expression(size))
    return size


class Assumptions:
    """Symbolic sizes and conditions that a match assumes constant, such as a box's 4 coordinates.

    They become guards only if the match is applied.
    """

    def __init__(self) -> None:
        self._sizes: list[torch.SymInt] = []
        self._conditions: list[bool | torch.SymBool] = []

    def hold(self, condition: bool | torch.SymBool) -> bool:
        """Whether `condition` is true now. If so, the match may rely on it."""
        if known(condition):
            return True
        if holds := holds_now(condition):
            self._conditions.append(condition)
        return holds

    def pin(self, size: Size) -> int:
        """Returns the current value of `size`, and assumes that it stays the same."""
        if isinstance(size := simplified(size), torch.SymInt):
            self._sizes.append(size)
        return size_hint(size)

    def add(self, others: "Assumptions") -> None:
        self._sizes += others._sizes
        self._conditions += others._conditions

    def fixes(self, size: Size) -> bool:
        """Whether the pinned sizes determine `size`, so that pinning it adds no recompile."""
        if not isinstance(size, torch.SymInt):
            return True
        return symbolic_expression(size).free_symbols <= {*map(symbolic_expression, self._sizes)}

    def guard(self) -> None:
        for size in self._sizes:
            guard_int(size)
        for condition in self._conditions:
            guard_bool(condition)
