"""Hamming distances: a count of the places where two tensors differ, and searches among them."""

from collections.abc import Collection, Iterator

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.fates import final_reductions
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe, same
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.graph.values import is_cast, plain_number
from fused_backend.graph.views import Axis, Load, is_rearrangement
from fused_backend.ops.hamming.masked import MASKED_DISTANCE
from fused_backend.ops.hamming.operands import COUNTS
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.hamming.public import HAMMING_DISTANCE
from fused_backend.ops.hamming.table import ENTRIES, TABLE_SUMS
from fused_backend.patterns.hamming import cost
from fused_backend.patterns.hamming.comparison import COUNTING, Comparison, comparison_at, in_order
from fused_backend.patterns.hamming.scores import Score
from fused_backend.patterns.hamming.searches import search_match
from fused_backend.patterns.neighbours import fusable_consumer, stored_for


def find(trace: Trace) -> Iterator[Match]:
    counts = trace.named(*COUNTING, "_cdist_forward")
    comparisons = {x: found for x in counts if (found := comparison_at(Load.whole(x)))}
    # A masked count is usually divided by the count of its mask. Both are replaced, so the one's
    # use of the mask does not count against the other.
    masked = {x for found in comparisons.values() if found.masked for x in found.covers}
    for count, found in comparisons.items():
        match = search_match(count, found) or _stored(trace, count, found)
        match.assumptions.hold(found.table_length >= ENTRIES)
        if shared := _other_use(found.covers - {count}, match.covers | masked):
            match.cost = f"the comparison is also needed at {shared.source}"
        match.is_incidental = _is_a_tally(count, found)
        yield match


def _other_use(masks: Collection[Value], region: Collection[Value]) -> Step | None:
    return next((use for x in masks if (use := x.use_outside(region))), None)


def near_misses(trace: Trace) -> Iterator[Match]:
    reductions = final_reductions(trace)
    for mask in _comparisons_of_all_pairs(trace):
        if end := reductions.get(mask):
            way = mask.users[0]
            while way is not end and way.users and (is_cast(way) or is_rearrangement(way)):
                way = way.users[0]
            reason = (
                f"the comparison goes through {way.origin}, and only a count of the elements that"
                " differ, or of their bits by shifts, masks and sums, along the dimension that both"
                " sides have, is fused"
            )
            yield Match(mask, {mask}, describe(*(x.shape for x in mask.inputs)), obstacle=reason)


def unfinished(trace: Trace) -> Iterator[Value]:
    return (mask for mask in _comparisons_of_all_pairs(trace) if mask.is_returned)


def _comparisons_of_all_pairs(trace: Trace) -> Iterator[Value]:
    """The elementwise comparisons of all pairs from two sets of vectors.

    Comparing labels with each other, or with the class indices, does not count.
    """
    for mask in trace.named("ne", "eq", "logical_xor", "bitwise_xor"):
        sides = [set(Load.whole(mask).broadcast(x).resolved().axes) for x in mask.inputs]
        shares_last = len(sides) == 2 and all(Axis(mask.ndim - 1) in side for side in sides)
        if shares_last and sides[0] - sides[1] and sides[1] - sides[0]:
            yield mask


def _is_a_tally(count: Value, found: Comparison) -> bool:
    """Whether `count` counts correct predictions or the like, not distances between codes."""
    if found.own_axes(found.a) or found.own_axes(found.b):
        return False
    are_predictions = any(x.value.name in ("argmax", "max") for x in (found.a, found.b))
    return count.numel_hint == 1 or found.counts_matches or are_predictions


def _stored(trace: Trace, count: Value, found: Comparison) -> Match:
    axes = _paired_axes(count, found)
    pairing = Pairing.of_broadcast(found.shape(found.a, axes), found.shape(found.b, axes))
    exact = [count] if found.table else _holders_of_distance(count, found)
    root, covers = exact[-1] if exact else count, {*found.covers, *exact}
    match = Match(count, covers, describe(found.a.value.shape, found.b.value.shape))
    is_passed_on = pairing.suits_packing and (axes != sorted(axes) or fusable_consumer(root))
    if found.by_difference or found.table:
        dtype = count.dtype
    elif (is_passed_on or not exact) and match.assumptions.hold(found.length < 2**15):
        dtype = torch.int16  # Inductor makes another pass over the counts, and widens them then
    else:
        dtype = root.dtype if exact else torch.int64
    a, b = (found.arranged(side, axes) for side in (found.a, found.b))
    if found.masked:
        masks = (found.valid(side, axes) for side in (found.a, found.b))
        result = Call(MASKED_DISTANCE, a, b, *masks, dtype)
    elif found.table:
        result = Call(TABLE_SUMS, a, b, found.table, dtype)
    else:
        result = Call(HAMMING_DISTANCE, a, b, dtype, *found.rule)
    result = in_order(result, axes)
    match.replacements[root] = result if exact else Score(count, found).of(result)
    if pairing.is_all_pairs:
        match.remainder = stored_for(root)
    has_steps_before = found.infinities_differ or found.masked or found.table
    is_lone_op = bool(exact) and len(found.inner) == 1 and not has_steps_before
    match.cost = cost.stored_cost(trace, count, found, pairing, covers if is_lone_op else (), root)
    return match


def _paired_axes(count: Value, found: Comparison) -> list[Axis]:
    """The count's axes; for all pairs, those of the batch first, then each side's own."""
    axes = Load.whole(count).axes
    sides = [found.own_axes(side) for side in (found.a, found.b)]
    if not all(sides):
        return axes
    rows, columns = sorted(sides, key=max)
    return sorted(axes, key=lambda axis: (axis in rows) + 2 * (axis in columns))


def _holders_of_distance(count: Value, found: Comparison) -> list[Value]:
    """The chain of values from `count` to the last one that the op can write directly.

    Each is the only user of the one before: `length - count` if matches were counted, then a cast.
    The list is empty if the op's distances need further arithmetic.
    """
    if count.name == "mean" or count.dtype not in COUNTS:
        return []
    holders = [count]
    if found.counts_matches:
        rest = count.only_user
        if not rest or rest.name != "rsub" or not rest.dtype == count.dtype == torch.int64:
            return []
        is_plain = rest.inputs == [count] and plain_number(rest["alpha"]) == 1
        if not (is_plain and same(rest["other"], found.length)):
            return []
        holders.append(rest)
    cast = holders[-1].only_user
    if count.dtype == torch.int64 and cast and is_cast(cast) and cast.dtype in COUNTS:
        holders.append(cast)
    return holders


FAMILY = Family("hamming", find, near_misses, unfinished)
