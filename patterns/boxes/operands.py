"""Derives the formula and the operands of a box op that computes a given value."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from fused_backend._torch import size_hint
from fused_backend.formula import Expr, FormulaError, Input, unparse
from fused_backend.formula.expr import (
    check_size,
    differentiable_leaves,
    leaf,
    leaves,
    replace_leaves,
)
from fused_backend.graph.call import Call, scalar_tensor
from fused_backend.graph.lift import Symbol
from fused_backend.graph.sizes import Assumptions, is_one
from fused_backend.graph.trace import Value
from fused_backend.graph.views import INNER, Axis, Load
from fused_backend.ops._checks import FLOATS
from fused_backend.ops.boxes.signature import MAX_LANES, MAX_OPERANDS
from fused_backend.patterns.boxes.lift import LARGEST_POSITION, BoxLifter, Position
from fused_backend.patterns.boxes.lookups import Lookup

_JOINS = ("cat", "stack")


@dataclass
class BoxFormula:
    text: str
    operands: list[Call]
    axes: list[set[Axis]]  # along which each operand varies
    sources: list[Value]
    covers: set[Value]
    assumptions: Assumptions
    has_positions: bool = False  # some operands are `arange`s, which Inductor has to compute
    tables: list[int] = field(default_factory=list)  # which operands are lookup tables

    @property
    def is_all_pairs(self) -> bool:
        """Whether one operand varies along the last axis but one, and another along the last."""
        last = sorted(set[Axis]().union(*self.axes))[-2:]
        own = [axes.intersection(last) for axes in self.axes]
        return len(last) == 2 and all({axis} in own for axis in last)


def box_formula(end: Value, axes: list[Axis] | None = None, for_search: bool = False) -> BoxFormula:
    """The formula of `end`, traced back as far as possible.

    If that fails, as it does when the formula grows too large, the trace stops at the `cat` or
    `stack` that assembled the boxes. The operands' dimensions run along `axes`, which default to
    those of `end`.
    """
    axes = axes or Load.whole(end).axes
    try:
        return _formula(end, axes, BoxLifter(), for_search)
    except FormulaError:
        return _formula(
            end, axes, BoxLifter(lambda load: load.value.name not in _JOINS), for_search
        )


def _formula(end: Value, axes: list[Axis], lifter: BoxLifter, for_search: bool) -> BoxFormula:
    term = lifter.term(Load.whole(end))
    if end not in lifter.entered:
        raise FormulaError(f"formulas cannot express this use of {end.name}")
    check_size(term, lifter.is_exhausted)
    read = lifter.entered | {x.value for x in leaves(term) if isinstance(x, Load)}
    joined = (piece for value in lifter.entered if value.name in _JOINS for piece in value.inputs)
    if end.requires_grad and any(piece.requires_grad and piece not in read for piece in joined):
        raise FormulaError("a part of its boxes that it does not read would get no gradient")
    found = BoxFormula("", [], [], [], lifter.entered, lifter.assumptions)
    inputs: dict[Load | Symbol | Position, Expr] = {}
    trained = differentiable_leaves(term)
    for symbol in (x for x in leaves(term) if isinstance(x, Symbol)):
        inputs[symbol] = leaf(Input(len(found.operands)))
        found.operands.append(symbol.tensor)
        found.axes.append(set())
    for position in (x for x in leaves(term) if isinstance(x, Position)):
        inputs[position] = leaf(Input(len(found.operands)))
        found.operands.append(position.arranged(axes, end.device))
        found.axes.append({position.axis})
        found.has_positions = True
    loads, indices = [x for x in leaves(term) if isinstance(x, Load)], list[Call]()
    for load in loads if for_search else ():
        lookup = Lookup.of(load)
        if lookup and found.assumptions.hold(lookup.size <= LARGEST_POSITION):
            inputs[load] = leaf(Input(len(found.operands)))
            found.tables.append(len(found.operands))
            found.operands.append(lookup.table.arranged([*axes, INNER]))
            found.axes.append({*lookup.table.axes, *lookup.at.axes} - {INNER})
            found.covers.add(load.value)
            indices.append(lookup.lanes(axes))
    for row, lanes in _rows([x for x in loads if x not in inputs]).items():
        if row.value.requires_grad and trained.isdisjoint(lanes):
            row = replace(row, detached=True)
        tensor, first = _operand(row, axes, [*lanes.values()], found.assumptions)
        for load, lane in lanes.items():
            inputs[load] = leaf(Input(len(found.operands), None if lane is None else lane - first))
        found.operands.append(_as_float(tensor, row.value, end.device))
        found.axes.append(set(row.axes) - {INNER})
        found.sources.append(row.value)
    found.operands += indices
    if len(found.operands) > MAX_OPERANDS:
        raise FormulaError(
            f"the formula has {len(found.operands)} operands; the limit is {MAX_OPERANDS}"
        )
    if set().union(*found.axes) != set(axes):
        raise FormulaError("its result repeats along a dimension")
    found.text = unparse(replace_leaves(term, inputs.__getitem__))
    return found


def _rows(loads: list[Load]) -> dict[Load, dict[Load, int | None]]:
    """Groups loads that differ only in one constant index, such as the coordinates of one box.

    That index is their lane. Each key is a group's load with INNER in place of the lane, and its
    value maps the group's loads to their lanes.
    """
    groups: dict[Load, dict[Load, int | None]] = defaultdict(dict)
    for load in loads:
        sizes = zip(load.index, load.value.shape, strict=True)
        fixed = [d for d, (i, size) in enumerate(sizes) if isinstance(i, int) and not is_one(size)]
        if fixed and isinstance(lane := load.index[fixed[-1]], int):
            index = (*load.index[: fixed[-1]], INNER, *load.index[fixed[-1] + 1 :])
            groups[replace(load, index=index)][load] = lane
        else:
            groups[load][load] = None
    for row, lanes in list(groups.items()):
        numbers = [lane for lane in lanes.values() if lane is not None]
        if numbers and max(numbers) - min(numbers) >= MAX_LANES:
            del groups[row]
            groups |= {load: {load: None} for load in lanes}
    return groups


def from_the_first_of(load: Load, axes: list[Axis]) -> list[Axis]:
    """Drops the leading axes that `load` lacks. Operands broadcast, so those need no view."""
    return [*itertools.dropwhile(lambda axis: axis not in load.axes, axes)]


def _operand(
    row: Load, axes: list[Axis], lanes: list[int | None], assumptions: Assumptions
) -> tuple[Call, int]:
    """The operand's tensor, and the first lane that it includes."""
    axes = from_the_first_of(row, axes)
    if not (numbers := [lane for lane in lanes if lane is not None]):
        return row.arranged(axes), 0
    tensor, width = row.arranged([*axes, INNER]), row.value.shape[row.index.index(INNER)]
    if size_hint(width) <= MAX_LANES:
        assumptions.pin(width)
        return tensor, 0
    return tensor.narrow(-1, min(numbers), max(numbers) - min(numbers) + 1), min(numbers)


def _as_float(tensor: Call, value: Value, device: torch.device) -> Call:
    if value.dtype.is_complex:
        raise FormulaError("formulas have no complex numbers")
    if value.device != device:  # torch lets a 0-d CPU tensor be an operand on any device
        return scalar_tensor(tensor, device)
    return tensor if value.dtype in FLOATS else tensor.to(torch.float32)
