"""Box overlaps: all that a program computes, pair by pair, around a ratio of overlapping areas."""

from collections.abc import Iterator

from fused_backend._torch import size_hint
from fused_backend.formula import FormulaError
from fused_backend.graph.call import Call
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe, without_ones
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import reduced_dims
from fused_backend.ops.boxes.pairs import FEWEST_COLUMNS
from fused_backend.ops.boxes.public import BOX_OVERLAP
from fused_backend.patterns.boxes.best import best_matches
from fused_backend.patterns.boxes.operands import BoxFormula, box_formula
from fused_backend.patterns.boxes.region import (
    ends,
    overlap_ratios,
    ratios_of_other_dtypes,
    unfinished,
)
from fused_backend.patterns.policy import (
    TOO_SMALL,
    fusable_consumer,
    fuses_with,
    is_whole_graph,
    stored_for,
    streaming_objection,
)

# What Inductor takes for a pair or a row on an H100, in us, without and with its backward pass.
_INDUCTORS_TIME = {False: 5e-6, True: 5e-5}
# From here on we save more on the GPU than the op costs on the host.
_FEWEST_PAIRS = 2**23
_FEWEST_TRAINED_ROWS = 2**20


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


def near_misses(trace: Trace) -> Iterator[Match]:
    for ratio, dtype in ratios_of_other_dtypes(trace):
        reason = f"the kernels do not compute in {dtype}: convert the boxes with float()"
        yield Match(ratio, {ratio, *ratio.inputs[:1]}, describe(ratio.shape), obstacle=reason)


def _match(trace: Trace, ratio: Value, end: Value, formula: BoxFormula) -> Match:
    shapes = describe(*(value.shape for value in formula.sources[:2]))
    match = Match(ratio, set(formula.covers), shapes, assumptions=formula.assumptions)
    if best := best_matches(end, formula):
        match.replacements, match.saved_bytes = best, end.bytes_hint
    else:
        user = end.only_user
        root, reduction = (user, user.name) if user and _is_total(user) else (end, "none")
        match.replacements[root] = Call(
            BOX_OVERLAP, formula.operands, formula.text, reduction, root.dtype
        )
        if formula.is_all_pairs and root is end:
            match.remainder = stored_for(end)
    match.covers |= set(match.replacements)
    match.pointwise_time = end.numel_hint * _INDUCTORS_TIME[end.tracked]
    match.objection = _objection(trace, match, end, formula)
    return match


def _objection(trace: Trace, match: Match, end: Value, formula: BoxFormula) -> str | None:
    stores_pairs = formula.is_all_pairs and end in match.replacements and not end.tracked
    if stores_pairs and end.numel_hint >= _FEWEST_PAIRS:
        if (columns := size_hint(without_ones(end.shape)[-1])) < FEWEST_COLUMNS:
            return f"{columns} columns are too few for the kernel's tiles: put the larger set last"
        return fuses_with(fusable_consumer(end))
    if is_whole_graph(trace, match.covers):
        return None
    if end.tracked:
        return TOO_SMALL if end.numel_hint < _FEWEST_TRAINED_ROWS else None
    if formula.is_all_pairs:
        return TOO_SMALL if end.numel_hint < _FEWEST_PAIRS else None
    return streaming_objection(trace, match.covers, formula.sources, next(iter(match.replacements)))


def _is_total(value: Value) -> bool:
    if value.name not in ("sum", "mean") or not value.dtype.is_floating_point:
        return False
    return len(reduced_dims(value)) == value.args[0].ndim and not value.cuts(value.args[0])


FAMILY = Family("boxes", find, near_misses, unfinished, is_exclusive=True, needs_busy_gpu=True)
