"""Box overlaps: all that a program computes, pair by pair, around a ratio of overlapping areas."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from fused_backend._torch import size_hint
from fused_backend.formula import FormulaError
from fused_backend.graph.call import Call
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe, without_ones
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import reduced_dims
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops.boxes.pairs import FEWEST_COLUMNS
from fused_backend.patterns.boxes.best import best_matches
from fused_backend.patterns.boxes.lift import is_l1_distance, is_triangle
from fused_backend.patterns.boxes.operands import BoxFormula, box_formula
from fused_backend.patterns.boxes.region import (
    ends,
    overlap_ratios,
    ratios_of_other_dtypes,
    unfinished,
)
from fused_backend.patterns.neighbours import (
    FEWEST_CDIST_PAIRS,
    extra_tensor,
    fusable_consumer,
    fuses_with,
    is_whole_graph,
    stored_for,
    streaming_cost,
)

# What Inductor takes for a pair or a row, in terms of the float32 units, by `training`. The ops
# take half as long or less, and two calls.
_INDUCTORS_TERMS = {False: 144, True: 1250}
_CALLS = 2
# The two, as measured on an H200. Inductor has to make the positions, and its wrappers take long.
_WITH_A_TRIANGLE = 80, 11
# A smaller matrix loses less in tiles that are mostly empty than Inductor's wrappers would cost.
_MANY_PAIRS = 2**23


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
        if isinstance(match.cost, str) and trace.policy != "always":
            yield from _distances_alone(trace, match)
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
            torch.ops.fused.box_overlap.default,
            formula.operands,
            formula.text,
            reduction,
            root.dtype,
        )
        if formula.is_all_pairs and root is end:
            match.remainder = stored_for(end)
    match.covers |= set(match.replacements)
    match.cost = _cost(trace, match, end, formula)
    return match


def _cost(trace: Trace, match: Match, end: Value, formula: BoxFormula) -> Cost:
    has_triangle = any(map(is_triangle, match.covers))
    is_alone = is_whole_graph(trace, match.covers) and not has_triangle
    stores_pairs = formula.is_all_pairs and end in match.replacements and not end.tracked
    if stores_pairs and not (is_alone and end.numel_hint < _MANY_PAIRS):
        if (columns := size_hint(without_ones(end.shape)[-1])) < FEWEST_COLUMNS:
            return f"{columns} columns are too few for the kernel's tiles: put the larger set last"
        if objection := fuses_with(fusable_consumer(end)):
            return objection
    if is_alone:
        return None
    result = next(iter(match.replacements))
    matrices = [x for x in formula.sources if x.numel_hint >= end.numel_hint]
    reads_matrix = formula.is_all_pairs and matrices and not end.tracked
    if reads_matrix and (objection := extra_tensor(match.covers, matrices, result)):
        return objection
    if _slow_distances(match):
        return None
    if end.tracked or formula.is_all_pairs:
        terms, calls = _INDUCTORS_TERMS[end.tracked], _CALLS
        if has_triangle and not end.tracked:
            terms, calls = _WITH_A_TRIANGLE
        ours, theirs = (KernelWork(float_terms=end.numel_hint * x) for x in (terms / 2, terms))
        return Estimate(Work([ours], calls), Work([theirs]))
    return streaming_cost(trace, match.covers, formula.sources, result)


def _slow_distances(match: Match) -> list[Value]:
    """The `cdist`s that the match does away with, and whose time would outweigh all else."""
    distances = (x for x in match.covers if is_l1_distance(x) and not x.use_outside(match.covers))
    slow = (x for x in distances if x.numel_hint >= FEWEST_CDIST_PAIRS)
    return sorted(slow, key=lambda x: x.step.position)


def _distances_alone(trace: Trace, declined: Match) -> Iterator[Match]:
    """The op's matrix takes the place of the library's, so the rest is Inductor's as before."""
    for distances in _slow_distances(declined):
        with suppress(FormulaError):
            match = _match(trace, distances, distances, box_formula(distances))
            declined.covers -= match.covers
            yield replace(match, cost=None)


def _is_total(value: Value) -> bool:
    if value.name not in ("sum", "mean") or not value.dtype.is_floating_point:
        return False
    return len(reduced_dims(value)) == value.args[0].ndim and not value.cuts(value.args[0])


FAMILY = Family("boxes", find, near_misses, unfinished, is_exclusive=True)
