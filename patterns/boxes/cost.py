"""The work of the box ops, and of Inductor in their place."""

import math
from collections.abc import Collection, Sequence

from fused_backend._torch import largest_size
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import without_ones
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._grid import ceil_div
from fused_backend.ops.boxes.pairs import (
    FEWEST_COLUMNS,
    GROUP_DEPTH,
    TOPK_WORKSPACE_BYTES,
    topk_bytes,
)
from fused_backend.patterns import ranking
from fused_backend.patterns.boxes.lift import is_l1_distance
from fused_backend.patterns.boxes.operands import BoxFormula
from fused_backend.patterns.boxes.searches import Search, searched_dims
from fused_backend.patterns.neighbours import (
    FEWEST_CDIST_PAIRS,
    extra_tensor,
    fusable_consumer,
    fusable_producer,
    fuses_with,
    is_whole_graph,
    streaming_cost,
)

# Inductor's time for one pair or one row, as an equivalent number of multiply-adds on the CUDA
# cores, keyed by whether there is a gradient. Our ops take half as long or less, and have the
# launch overhead of _CALLS calls from Python.
_INDUCTORS_TERMS = {False: 144, True: 1250}
_CALLS = 2
_LONGEST_UNSPLIT = 8192  # the longest reduction, in elements, that Inductor does in one launch
_LAUNCHES_OF_A_TOPK = 3  # at least, counting Inductor's launch that writes the matrix
# If the op is the whole graph, a matrix with fewer pairs than this is replaced however narrow it
# is: its mostly empty tiles waste less time than Inductor's wrappers would cost.
_MANY_PAIRS = 2**23


def overlap_cost(trace: Trace, match: Match, end: Value, formula: BoxFormula) -> Cost:
    is_alone = is_whole_graph(trace, match.covers) and not formula.has_positions
    stores_pairs = formula.is_all_pairs and end in match.replacements and not end.requires_grad
    if stores_pairs and not (is_alone and end.numel_hint < _MANY_PAIRS):
        if objection := _too_narrow(largest_size(without_ones(end.shape)[-1])):
            return objection
        if objection := fuses_with(fusable_consumer(end)):
            return objection
    if is_alone:
        return None
    result, matrices = next(iter(match.replacements)), _matrices(end, formula)
    reads_matrix = formula.is_all_pairs and matrices and not end.requires_grad
    if reads_matrix and (objection := extra_tensor(match.covers, matrices, result)):
        return objection
    if slow_distances(match.covers):
        return None
    if end.requires_grad or formula.is_all_pairs:
        ours, theirs = _formula(end, end.requires_grad)
        # Row by row with a gradient, Inductor needs as many launches as we do, so none is counted.
        return Estimate(Work([ours], _CALLS * formula.is_all_pairs), Work([theirs]))
    return streaming_cost(trace, match.covers, formula.sources, result)


def search_cost(trace: Trace, match: Match, searches: Sequence[Search]) -> Cost:
    """Estimates both sides' work for some searches.

    Inductor stores the searched matrix only for a top-k or a sort. Our ops never do, but any matrix
    that is one of their operands must be in memory.
    """
    ops = {(x.op, x.matrix): x for x in searches}.values()
    is_alone = is_whole_graph(trace, match.covers) and not any(x.formula.has_positions for x in ops)
    ours, theirs, stored, workspace = list[KernelWork](), list[KernelWork](), 0, 0
    for search in ops:
        own, inductors = _formula(search.matrix, is_trained=False)
        ours.append(own)
        theirs.append(inductors)
        if top := search.top:
            pairs, columns = _count(search.matrix), largest_size(search.matrix.shape[top.dim])
            if objection := ranking.objection(top.k) or _too_narrow(columns):
                return objection
            name, dtype, rows = top.ranking.name, search.matrix.dtype, pairs // columns
            measured = rows * min(largest_size(top.k) << GROUP_DEPTH, columns)
            groups = rows * ceil_div(columns, 2**GROUP_DEPTH)
            ours += [ranking.our_selection(groups + measured, 2 * rows, top.k)]
            ours += [KernelWork(float_terms=measured * _INDUCTORS_TERMS[False])]
            theirs += [ranking.torchs_selection(name, pairs, dtype, has_formula=False)]
            stored += ranking.torchs_peak_bytes(name, pairs, dtype)
            needed = topk_bytes(rows, columns, largest_size(top.k))
            workspace = max(workspace, min(needed, TOPK_WORKSPACE_BYTES))
    operands = {x for search in ops for x in _matrices(search.matrix, search.formula)}
    generated = [x for x in operands if fusable_producer([x])]
    if not stored and (objection := fuses_with(fusable_producer(generated))):
        return objection
    if (is_alone and len(ops) == 1 and not stored) or slow_distances(match.covers):
        return None
    operand_bytes = sum(4 * x.numel_hint for x in generated)
    ours.append(KernelWork(2 * operand_bytes))
    calls = max(_CALLS * len({x.op for x in ops}) - sum(map(_inductors_launches, ops)), 0)
    return Estimate(Work(ours, calls, operand_bytes + workspace), Work(theirs, peak_bytes=stored))


def _inductors_launches(search: Search) -> int:
    """A maximum takes Inductor one launch for each axis, or two if it splits a long reduction."""
    if search.top:
        return _LAUNCHES_OF_A_TOPK
    dims = {dim for x in search.results for dim in searched_dims(x)}
    return sum(1 + (largest_size(search.matrix.shape[dim]) > _LONGEST_UNSPLIT) for dim in dims)


def slow_distances(covers: Collection[Value]) -> list[Value]:
    """The `cdist`s that a match does away with, and whose time would outweigh all else."""
    distances = (x for x in covers if is_l1_distance(x) and not x.use_outside(covers))
    slow = (x for x in distances if x.numel_hint >= FEWEST_CDIST_PAIRS)
    return sorted(slow, key=lambda x: x.step.position)


def _count(value: Value) -> int:
    """The number of elements. A size that a boolean mask determines counts as its upper bound."""
    return math.prod(map(largest_size, value.shape))


def _formula(end: Value, is_trained: bool) -> tuple[KernelWork, KernelWork]:
    """The work of evaluating the formula: in our kernel, and in Inductor's."""
    terms = _count(end) * _INDUCTORS_TERMS[is_trained]
    return KernelWork(float_terms=terms / 2), KernelWork(float_terms=terms)


def _matrices(end: Value, formula: BoxFormula) -> list[Value]:
    return [x for x in formula.sources if x.numel_hint >= end.numel_hint]


def _too_narrow(columns: int) -> str | None:
    if columns >= FEWEST_COLUMNS:
        return None
    return f"{columns} columns are too few for the kernel's tiles: put the larger set last"
