"""Box overlaps: whatever the program computes, pair by pair, around a ratio of overlapping areas."""

from collections.abc import Iterator

from fused_backend.formula import FormulaError
from fused_backend.graph.call import Call
from fused_backend.graph.lift import reduced_dims
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Trace, Value
from fused_backend.ops.boxes.public import BOX_OVERLAP
from fused_backend.patterns.boxes.operands import BoxFormula, box_formula
from fused_backend.patterns.boxes.region import ends, overlap_ratios
from fused_backend.patterns.policy import streaming_objection


def find(trace: Trace) -> Iterator[Match]:
    covered: set[Value] = set()
    for ratio, problem in overlap_ratios(trace):
        if ratio in covered:
            continue
        match = Match(ratio, set(), describe(ratio.shape), obstacle=problem)
        for end in [] if problem else ends(ratio):
            try:
                match = _match(trace, ratio, end, box_formula(end))
                break
            except FormulaError as error:
                match.obstacle = str(error)
        covered |= match.covers
        yield match


def _match(trace: Trace, ratio: Value, end: Value, formula: BoxFormula) -> Match:
    root, reduction, covers = end, "none", set(formula.covers)
    if len(end.users) == 1 and not end.kept_by and _is_total(total := end.users[0]):
        root, reduction = total, total.name
        covers.add(total)
    shapes = describe(*(value.shape for value in formula.sources[:2]))
    call = Call(BOX_OVERLAP, formula.operands, formula.text, reduction, root.dtype)
    match = Match(ratio, covers, shapes, {root: call}, assumptions=formula.assumptions)
    match.objection = streaming_objection(trace, covers, formula.sources, root)
    return match


def _is_total(value: Value) -> bool:
    if value.name not in ("sum", "mean") or not value.dtype.is_floating_point:
        return False
    return len(reduced_dims(value)) == value.args[0].ndim and not value.cuts(value.args[0])


FAMILY = Family("boxes", find, clues=("min|clamp|clip", "div|reciprocal"), is_exclusive=True)
