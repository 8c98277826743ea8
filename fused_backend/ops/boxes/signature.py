"""How a box formula uses its operands, and the C++ that is generated from it.

If the formula indexes an operand, as in `x0[2]`, the elements along that operand's last dimension
are its lanes, such as a box's four coordinates. Its other dimensions are its rows. A table is an
operand of which each pair reads one lane, picked by an index tensor, as in `scores[:, classes]`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from fused_backend.formula import Expr, FormulaError, Input, functor, parse
from fused_backend.formula.emit import statements
from fused_backend.formula.expr import leaf, leaves, substituted, walk

MAX_OPERANDS = 12
MAX_LANES = 8  # because a thread holds all lanes of a row in registers
_MOST_PREPARED = 8  # precomputed subexpressions for each side, which take registers too


@dataclass(frozen=True, eq=False)
class Signature:
    root: Expr
    lanes: tuple[int, ...]  # how many lanes each operand must have at least; 0 if it is not indexed
    tables: tuple[int, ...] = ()

    @property
    def lookups(self) -> dict[int, int]:
        """For each table, the operand that says which of its lanes the formula reads."""
        return {x: n for n, x in enumerate(self.tables, len(self.lanes) - len(self.tables))}

    def rows(self, shapes: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        """Each operand's shape or strides, without the lanes' dimension."""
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


@functools.lru_cache(maxsize=1024)  # `box_best` needs this on every call
def _row_shape(used: Signature, *shapes: Sequence[int]) -> torch.Size:
    try:
        return torch.broadcast_shapes(*used.rows(shapes))
    except RuntimeError:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"box_overlap: the operands' rows do not broadcast: {listed}") from None


@functools.lru_cache(maxsize=1024)
def signature(formula: str, tables: tuple[int, ...] = ()) -> Signature:
    """Parses a formula. `tables` lists the operands that are tables, with any number of lanes.

    After the formula's own operands comes one more for each table, which holds the lane indices.
    """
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
    lanes = (1 if n in tables else least for n, least in enumerate(needed))
    return Signature(root, (*lanes, *[0] * len(tables)), tables)


@functools.lru_cache(maxsize=1024)
def generated(
    used: Signature,
    dtypes: tuple[torch.dtype, ...],
    widths: tuple[int, ...],
    trained: tuple[int, ...],
    sides: tuple[int, ...],
) -> str:
    """The header that csrc/boxes/operands.cuh includes.

    For all pairs, `sides` holds two bit masks: the operands that vary along the rows, and those
    that vary along the columns. Subexpressions that depend on one side alone are then computed once
    for each box of that side, by the generated function `prepare`.
    """
    starts = [0, *accumulate(widths)]
    slots = {name: starts[name.operand] + (name.lane or 0) for name in leaves(used.root)}
    sources = {leaf(name): f"x[{slot}]" for name, slot in slots.items()}
    lines, prepared, bounds = list[str](), dict[Expr, Expr](), [starts[-1]]
    for side, parts in enumerate(_parts_of_one_box(used.root, sides)):
        own = dict(enumerate(parts, bounds[-1]))
        prepared |= {part: leaf(Input(slot, 0)) for slot, part in own.items()}
        slots |= {Input(slot, 0): slot for slot in own}
        bounds.append(bounds[-1] + len(own))
        body = statements({f"x[{slot}] =": part for slot, part in own.items()}, sources)
        lines += [f"  if constexpr (kSide == {side}) {{", *body, "  }"]
    index_slots = {table: starts[index] for table, index in used.lookups.items()}
    operands = ", ".join(
        f"fused::Operand<fused::{str(dtype).removeprefix('torch.')}, {widths[n]}, {starts[n]},"
        f" {int(n in trained)}, {index_slots.get(n, -1)}>"
        for n, dtype in enumerate(dtypes)
    )
    return "\n".join(
        [
            functor(substituted([used.root], prepared)[0], slots, trained),
            f"using Operands = std::tuple<{operands}>;",
            f"constexpr int kPrepared[] = {{{', '.join(map(str, bounds))}}};",
            "template <int kSide> __device__ __forceinline__",
            "void prepare(float* x, fused::math::CarefulDivide div = {}) {",
            *lines,
            "}\n",
        ]
    )


def _parts_of_one_box(root: Expr, sides: tuple[int, ...]) -> list[list[Expr]]:
    """The largest non-bool subexpressions that depend on the row alone, and on the column alone."""
    extents: dict[Expr, int] = {}
    for x in walk(root):
        own = (mask >> x.payload.operand & 1 for mask in sides) if x.op == "leaf" else ()
        bits = (*(bit << side for side, bit in enumerate(own)), *(extents[y] for y in x.args))
        extents[x] = functools.reduce(int.__or__, bits, 0)
    parts = walk(root, parts=lambda x: x.args if extents[x] == 3 or x.is_bool else ())
    parts = sorted((x for x in parts if x.args and not x.is_bool), key=lambda x: -len(walk(x)))
    return [[x for x in parts if extents[x] == 1 << side][:_MOST_PREPARED] for side in range(2)]
