"""Box overlaps: all that a program computes, pair by pair, around a ratio of overlapping areas."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from fused_backend.formula import FormulaError
from fused_backend.graph.call import Call
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import reduced_dims
from fused_backend.patterns.boxes.cost import overlap_cost, search_cost, slow_distances
from fused_backend.patterns.boxes.marks import as_selections, only_marks
from fused_backend.patterns.boxes.operands import BoxFormula, box_formula
from fused_backend.patterns.boxes.region import (
    ends,
    overlap_ratios,
    ratios_of_other_dtypes,
    unfinished,
)
from fused_backend.patterns.boxes.searches import searches_around
from fused_backend.patterns.neighbours import stored_for


def find(trace: Trace) -> Iterator[Match]:
    covered: set[Value] = set()
    for ratio, problem in overlap_ratios(trace):
        if ratio in covered:
            continue
        match = Match(ratio, set(), describe(ratio.shape), obstacle=problem)
        if not problem:
            match = _searched(trace, ratio) or _stored(trace, match)
        covered |= match.covers
        if isinstance(match.cost, str) and trace.policy != "always":
            yield from _distances_alone(trace, match)
        yield match


def near_misses(trace: Trace) -> Iterator[Match]:
    for ratio, dtype in ratios_of_other_dtypes(trace):
        reason = f"the kernels do not compute in {dtype}: convert the boxes with float()"
        yield Match(ratio, {ratio, *ratio.inputs[:1]}, describe(ratio.shape), obstacle=reason)


def _searched(trace: Trace, ratio: Value) -> Match | None:
    try:
        searches = searches_around(ratio)
    except FormulaError:
        return None
    if not searches:
        return None
    match = _bare_match(ratio, *(x.formula for x in searches))
    match.replacements = {x: y for search in searches for x, y in search.results.items()}
    for indices in [*filter(only_marks, match.replacements)]:
        match.replacements |= as_selections(indices, match.replacements.pop(indices))
        match.covers |= {indices, *indices.users}
    match.covers |= {*match.replacements, *(x.matrix for x in searches)}
    match.covers |= {x.top.ranking for x in searches if x.top}
    match.saved_bytes = ratio.bytes_hint
    match.cost = search_cost(trace, match, searches)
    return match


def _stored(trace: Trace, bare: Match) -> Match:
    """A match that stores its result, and extends as far past the ratio as a formula can.

    If no formula can be written, this returns `bare` with the reason as its obstacle.
    """
    for end in ends(bare.root):
        try:
            return _up_to(trace, bare.root, end)
        except FormulaError as error:
            bare.obstacle = str(error)
    return bare


def _up_to(trace: Trace, ratio: Value, end: Value) -> Match:
    formula, user = box_formula(end), end.only_user
    match = _bare_match(ratio, formula)
    root, reduction = (user, user.name) if user and _is_total(user) else (end, "none")
    match.replacements[root] = Call(
        torch.ops.fused.box_overlap.default, formula.operands, formula.text, reduction, root.dtype
    )
    if formula.is_all_pairs and root is end:
        match.remainder = stored_for(end)
    match.covers.add(root)
    match.cost = overlap_cost(trace, match, end, formula)
    return match


def _bare_match(ratio: Value, *formulas: BoxFormula) -> Match:
    match = Match(ratio, set(), describe(*(value.shape for value in formulas[0].sources[:2])))
    for formula in formulas:
        match.covers |= formula.covers
        match.assumptions.add(formula.assumptions)
    return match


def _distances_alone(trace: Trace, declined: Match) -> Iterator[Match]:
    """Matches for only the slow `cdist`s within a declined match.

    The op's matrix takes the place of the one that `cdist` stores, so Inductor compiles the rest as
    it would have anyway.
    """
    for distances in slow_distances(declined.covers):
        with suppress(FormulaError):
            match = _up_to(trace, distances, distances)
            declined.covers -= match.covers
            yield replace(match, cost=None)


def _is_total(value: Value) -> bool:
    if value.name not in ("sum", "mean") or not value.dtype.is_floating_point:
        return False
    return len(reduced_dims(value)) == value.args[0].ndim and not value.cuts(value.args[0])


FAMILY = Family("boxes", find, near_misses, unfinished, is_exclusive=True)
