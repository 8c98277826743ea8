"""How a box formula uses its operands, and the C++ that it becomes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from fused_backend.formula import Expr, FormulaError, Input, functor, parse
from fused_backend.formula.expr import leaves

MAX_OPERANDS = 12
MAX_LANES = 8  # a row's operands live in registers


@dataclass(frozen=True, eq=False)
class Signature:
    root: Expr
    lanes: tuple[int, ...]  # the least last dimension of each operand; 0 if it is not indexed

    def rows(self, shapes: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        """Each operand's shape or strides, less its lanes."""
        return [shape[:-1] if n else shape for shape, n in zip(shapes, self.lanes, strict=True)]

    def row_shape(self, operands: Sequence[Tensor]) -> torch.Size:
        """The shape that the operands' rows broadcast to."""
        shapes = [t.shape for t in operands]
        try:
            return _row_shape(self, *shapes)
        except TypeError:  # symbolic sizes have no hash
            return _row_shape.__wrapped__(self, *shapes)

    def inputs(self, operands: Sequence[Tensor]) -> dict[Input, Tensor]:
        return {
            name: operands[name.operand]
            if name.lane is None
            else operands[name.operand][..., name.lane]
            for name in leaves(self.root)
        }


@functools.lru_cache(maxsize=1024)  # `box_best` asks in each call
def _row_shape(used: Signature, *shapes: Sequence[int]) -> torch.Size:
    try:
        return torch.broadcast_shapes(*used.rows(shapes))
    except RuntimeError:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"box_overlap: the operands' rows do not broadcast: {listed}") from None


@functools.lru_cache(maxsize=1024)
def signature(formula: str) -> Signature:
    root = parse(formula)
    used: dict[int, set[int | None]] = {}
    for name in leaves(root):
        used.setdefault(name.operand, set()).add(name.lane)
    if not used or len(used) > MAX_OPERANDS or max(used) != len(used) - 1:
        raise FormulaError(
            f"a box formula uses x0, x1 and so on, up to x{MAX_OPERANDS - 1}, with no gap"
        )
    if mixed := [number for number, lanes in used.items() if None in lanes and len(lanes) > 1]:
        raise FormulaError(f"x{mixed[0]} is used both with and without an index")
    needed = (max(0 if lane is None else lane + 1 for lane in used[n]) for n in range(len(used)))
    return Signature(root, tuple(needed))


@functools.lru_cache(maxsize=1024)
def generated(
    formula: str, dtypes: tuple[torch.dtype, ...], widths: tuple[int, ...], trained: tuple[int, ...]
) -> str:
    """The header that csrc/boxes/operands.cuh includes."""
    root, starts = signature(formula).root, [0, *accumulate(widths)]
    slots = {name: starts[name.operand] + (name.lane or 0) for name in leaves(root)}
    operands = ", ".join(
        f"fused::Operand<fused::{str(dtype).removeprefix('torch.')}, {widths[n]}, {starts[n]},"
        f" {int(n in trained)}>"
        for n, dtype in enumerate(dtypes)
    )
    return f"{functor(root, slots, trained)}using Operands = std::tuple<{operands}>;\n"
