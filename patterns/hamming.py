"""Hamming distances: a count, along one dimension, of the places where two tensors differ."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.lift import is_cast, reduced_dims
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import Size, describe
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.views import INNER, Load
from fused_backend.ops.hamming.public import COUNTS, ELEMENTS, HAMMING_DISTANCE
from fused_backend.patterns.policy import streaming_objection


@dataclass
class _Comparison:
    a: Load
    b: Load
    length: Size
    covers: set[Value]
    counts_matches: bool = False
    by_difference: bool = False


def find(trace: Trace) -> Iterator[Match]:
    for value in trace.named("sum", "mean", "count_nonzero", "_cdist_forward"):
        found = _cdist(value) if value.name == "_cdist_forward" else _count(value)
        if found and _is_supported(value, found):
            yield _match(trace, value, found)


def _count(value: Value) -> _Comparison | None:
    if len(dims := reduced_dims(value)) != 1:
        return None
    (dim,), source = dims, value.args[0]
    index = Load.whole(value).index
    index = (*index[:dim], INNER, *index[dim + bool(value.get("keepdim")) :])
    load, covers, negated = Load.whole(value).into(source, index), {value}, False
    while True:
        mask = load.value
        covers.add(mask)
        if viewed := load.through_view():
            load = viewed
        elif is_cast(mask) and not mask.dtype.is_complex:
            load = load.broadcast(mask.args[0])
        elif mask.name in ("logical_not", "bitwise_not") and mask.dtype == torch.bool:
            load, negated = load.broadcast(mask.args[0]), not negated
        else:
            break
    bools = all(x.dtype == torch.bool for x in mask.inputs)
    compares = mask.name in ("ne", "eq") or (mask.name in ("logical_xor", "bitwise_xor") and bools)
    if not compares or len(mask.inputs) != 2:
        return None
    if min(x.ndim for x in mask.inputs) == 0:
        return None
    a, b = (load.broadcast(x).resolved() for x in mask.inputs)
    return _Comparison(a, b, source.shape[dim], covers, negated != (mask.name == "eq"))


def _cdist(value: Value) -> _Comparison | None:
    if value["p"] != 0:
        return None
    whole = Load.whole(value)
    *batch, row, column = whole.index
    a, b = (
        whole.into(x, (*batch[len(batch) + 2 - x.ndim :], own, INNER)).resolved()
        for x, own in ((value["x1"], row), (value["x2"], column))
    )
    return _Comparison(a, b, value["x1"].shape[-1], {value}, by_difference=True)


def _is_supported(value: Value, found: _Comparison) -> bool:
    sides = (found.a, found.b)
    spanned = {axis for side in sides for axis in side.axes}
    return (
        all(INNER in side.axes and side.value.dtype in ELEMENTS for side in sides)
        and spanned.issuperset(Load.whole(value).axes)
        and value.dtype in ELEMENTS
    )


def _match(trace: Trace, value: Value, found: _Comparison) -> Match:
    root, covers = value, found.covers
    plain = value.name != "mean" and not found.counts_matches and value.dtype in COUNTS
    if plain and value.dtype == torch.int64 and len(value.users) == 1 and not value.kept_by:
        if is_cast(cast := value.users[0]) and cast.dtype in COUNTS:
            root, covers = cast, covers | {cast}
    a, b = (side.arranged([*Load.whole(value).axes, INNER]) for side in (found.a, found.b))
    if found.by_difference:
        count = Call(HAMMING_DISTANCE, a, b, value.dtype, True)
    else:
        count = Call(HAMMING_DISTANCE, a, b, root.dtype if plain else torch.int64)
    if found.counts_matches:
        count = -count + found.length
    if value.name == "mean":
        count = count.to(torch.promote_types(value.dtype, torch.float32)) / found.length
    operands = [found.a.value, found.b.value]
    match = Match(value, covers, describe(*(x.shape for x in operands)), {root: count})
    shared = next((use for x in covers - {root, value} if (use := x.use_outside(covers))), None)
    if shared:
        match.objection = f"the comparison is also needed at {shared.source}"
    else:
        match.objection = streaming_objection(trace, covers, operands, root)
    return match


FAMILY = Family("hamming", find, clues=(r"\b(ne|eq|not_equal|cdist)\b|xor|__ne__|__eq__", "sum|mean|count_nonzero|cdist"))
