"""Traces a count back to the two tensors that it compares, which are called its sides."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, product, same_shape, size_hint
from fused_backend.graph.trace import Value
from fused_backend.graph.values import fill_of, is_cast, plain_number, reduced_dims
from fused_backend.graph.views import INNER, RESHAPES, Axis, Load, is_rearrangement
from fused_backend.ops._target import assumed
from fused_backend.ops.hamming.operands import ELEMENTS, Rule
from fused_backend.ops.hamming.table import ENTRIES, SUMS
from fused_backend.patterns.hamming.bit_forms import width_of
from fused_backend.patterns.hamming.masks import MaskedBits, masked_bits
from fused_backend.patterns.hamming.packed import bit_count, table_count

COUNTING = ("sum", "mean", "count_nonzero")


@dataclass(frozen=True)
class Comparison:
    """How one element of a count is computed: `a` is compared with `b` along the `inner` axes."""

    a: Load
    b: Load
    inner: tuple[Axis, ...]
    length: Size
    covers: frozenset[Value]
    counts_matches: bool = False
    by_difference: bool = False  # the count is NaN if a difference is
    infinities_differ: bool = False  # an infinity differs even from the same infinity
    packed: bool = False  # the sides hold words, and `length` counts their bits
    masked: MaskedBits | None = None  # if set, only valid positions can match
    # If set, the count is a sum of this table's values, which may be any integers.
    table: Call | None = None
    table_length: Size = ENTRIES  # in the program, where it may be dynamic

    @property
    def rule(self) -> Rule:
        return Rule(self.by_difference, self.packed)

    def arranged(self, side: Load, axes: Sequence[Axis | None]) -> Call:
        """One of the sides, with a dimension for each of `axes` and a last one to count along."""
        codes = side.arranged([*axes, *self.inner])
        if side is min(self.a, self.b, key=lambda x: x.value.numel_hint):
            if self.infinities_differ:
                codes = codes.masked_fill(codes.isinf(), torch.nan)
            if self.masked and self.masked.differ:
                codes = codes.logical_not()
        return self._flattened(codes, axes)

    def valid(self, side: Load, axes: Sequence[Axis | None]) -> Call:
        """Which of the positions of `arranged` can match."""
        assert self.masked
        bits, *masks = (
            x.arranged([*axes, *self.inner]) for x in (side, *self.masked.masks[side is self.b])
        )
        valid = (
            functools.reduce(functools.partial(Call, "logical_and"), masks)
            if masks
            else bits.new_ones(())
        )
        return self._flattened(valid.expand_as(bits), axes)

    def _flattened(self, codes: Call, axes: Sequence[Axis | None]) -> Call:
        return codes.flatten(len(axes)) if len(self.inner) > 1 else codes

    def shape(self, side: Load, axes: Sequence[Axis | None]) -> list[int]:
        """The shape of `arranged`, with the sizes of the call being compiled."""
        sizes: dict[Any, Size] = dict(zip(side.index, side.value.shape, strict=True))
        elements = size_hint(self.length) // (width_of(side.value.dtype) if self.packed else 1)
        return [*(size_hint(sizes.get(axis, 1)) for axis in axes), elements]

    def own_axes(self, side: Load) -> list[Axis]:
        """The axes along which only this side varies."""
        return [axis for axis in side.axes if (axis in self.a.axes) != (axis in self.b.axes)]


def in_order(result: Call, axes: list[Axis]) -> Call:
    """Permutes a result whose dimensions run along `axes` into the program's order."""
    return result if axes == sorted(axes) else result.permute(*map(axes.index, sorted(axes)))


def comparison_at(count: Load) -> Comparison | None:
    found = _cdist(count) if count.value.name == "_cdist_forward" else _count(count)
    if found is None or count.value.dtype not in ELEMENTS:
        return None
    for side in (found.a, found.b):
        if side.value.dtype not in ELEMENTS or not set(side.axes).issuperset(found.inner):
            return None
    return _before_casts(found) if {*found.a.axes, *found.b.axes}.issuperset(count.axes) else None


def _count(count: Load) -> Comparison | None:
    value, source = count.value, count.value.args[0]
    dims = reduced_dims(value)
    inner = tuple(Axis(INNER.number - i) for i in range(len(dims)))
    kept = [i for d, i in enumerate(count.index) if not (value.get("keepdim") and d in dims)]
    index = [inner[dims.index(d)] if d in dims else kept.pop(0) for d in range(source.ndim)]
    load, covers, negated = count.into(source, index), {value}, False
    inner = tuple(axis for axis in inner if axis in load.axes)
    length = product(source.shape[dim] for dim in dims)
    is_truth = value.name == "count_nonzero"  # all that matters of `load` is whether it is zero
    summed, is_rearranged = (load, inner, {value}), True  # the sum's input, through views only
    while inner:
        mask = load.value
        covers.add(mask)
        if is_rearranged:
            summed, is_rearranged = (load, inner, {*covers}), is_rearrangement(mask)
        if viewed := load.through_view():
            load = viewed
        elif unflattened := _unflattened(load, inner):
            load, inner = unflattened
        elif step := _truth_step(mask):
            argument, negates, is_truth = step
            load, negated = load.broadcast(argument), negated != negates
        elif _compares(mask, is_truth):
            a, b = (load.broadcast(x).resolved() for x in mask.inputs)
            matches = negated != (mask.name == "eq")
            return Comparison(a, b, inner, length, frozenset(covers), matches)
        elif bits := _gap_of_bits(load):
            return Comparison(*bits, inner, length, frozenset({*covers, mask.args[0]}), negated)
        elif masked := masked_bits(load):
            whole = frozenset(covers | masked.covers)
            return Comparison(*masked.sides, inner, length, whole, not negated, masked=masked)
        else:
            break
    return _packed(value, *summed)


def _packed(
    count: Value, summed: Load, inner: tuple[Axis, ...], covers: set[Value]
) -> Comparison | None:
    if count.name != "sum":
        return None
    found = bit_count(summed, inner) or (count.dtype in SUMS and table_count(summed, inner))
    if not found or not found.inner:
        return None
    sizes: dict[Any, Size] = dict(zip(summed.index, summed.value.shape, strict=True))
    length = product(sizes[axis] for axis in found.inner) * width_of(found.a.value.dtype)
    whole = frozenset(covers | found.covers)
    bits = Comparison(found.a, found.b, found.inner, length, whole, found.counts_matches)
    table = found.table and found.table.to(count.dtype).long()
    return replace(bits, packed=True, table=table, table_length=found.table_length)


def _unflattened(load: Load, inner: tuple[Axis, ...]) -> tuple[Load, tuple[Axis, ...]] | None:
    """Looks through a reshape that merged several dimensions into the last, counted one."""
    value, kept = load.value, load.value.ndim - 1
    if value.name not in RESHAPES or load.index[kept:] != inner:
        return None
    source = value.args[0]
    if source.dtype != value.dtype or not same_shape(source.shape[:kept], value.shape[:kept]):
        return None
    axes = [Axis(INNER.number - i) for i in range(source.ndim - kept)]
    load = load.into(source, (*load.index[:kept], *axes))
    return load, tuple(axis for axis in axes if axis in load.axes)


def _truth_step(mask: Value) -> tuple[Value, bool, bool] | None:
    """Looks through an op that only converts or negates a truth value.

    Returns the op's argument, whether the op negates it, and whether the op treats every nonzero
    number as true. Other ops give None.
    """
    if is_cast(mask) and not mask.dtype.is_complex:
        return mask.args[0], False, False
    if mask.name == "logical_not" or (mask.name == "bitwise_not" and mask.dtype == torch.bool):
        return mask.args[0], True, True
    if mask.name in ("ne", "eq") and plain_number(mask.args[1]) == 0:
        return mask.args[0], mask.name == "eq", True
    if mask.name == "rsub" and plain_number(mask["other"]) == plain_number(mask["alpha"]) == 1:
        return mask.args[0], True, False
    if mask.name == "where" and len(mask.args) == 3:
        fills = [fill_of(x.args[0] if is_cast(x) else x) for x in mask.args[1:]]
        if fills in ([1, 0], [0, 1]):
            return mask.args[0], fills[0] == 0, True
    return None


def _compares(mask: Value, is_truth: bool) -> bool:
    if len(mask.inputs) != 2:
        return False
    if mask.name in ("ne", "eq"):
        return not mask.in_place
    a, b = (x.dtype for x in mask.inputs)
    if a == b == torch.bool:
        return mask.name in ("logical_xor", "bitwise_xor")
    # A nonzero difference tests inequality only for integers: for floats, inf - inf is not zero.
    subtracts = mask.name == "sub" and plain_number(mask["alpha"]) == 1
    integers = a == b and not a.is_floating_point
    return is_truth and integers and (subtracts or mask.name == "bitwise_xor")


def _gap_of_bits(load: Load) -> tuple[Load, Load] | None:
    """The two bools, if this is the absolute value or the square of their difference."""
    value = load.value
    is_square = value.name == "pow" and plain_number(value.args[1]) == 2
    if not (is_square or value.name == "abs") or value.in_place:
        return None
    gap = load.broadcast(value.args[0])
    if not gap.value.dtype.is_signed:  # 0 - 1 would wrap around
        return None
    if gap.value.name != "sub" or gap.value.in_place or plain_number(gap.value["alpha"]) != 1:
        return None
    return _as_bits([gap.broadcast(x) for x in gap.value.inputs])


def _as_bits(sides: Sequence[Load]) -> tuple[Load, Load] | None:
    casts = [x for x in map(Load.resolved, sides) if is_cast(x.value)]
    bits = [x.broadcast(x.value.args[0]).resolved() for x in casts]
    return (bits[0], bits[1]) if [x.value.dtype for x in bits] == [torch.bool] * 2 else None


def _cdist(count: Load) -> Comparison | None:
    value = count.value
    if value["p"] not in (0, 1):
        return None
    a, b = map(Load.resolved, count.cdist_sides(INNER))
    length = value["x1"].shape[-1]
    found = Comparison(a, b, (INNER,), length, frozenset({value}))
    if value["p"] == 1:
        bits = _as_bits((a, b))
        return bits and replace(found, a=bits[0], b=bits[1])
    if _cdist_gives_nan(value.device) and assumed().cdist_gives_nan:
        return replace(found, by_difference=True)
    return replace(found, infinities_differ=True)


@functools.cache
def _cdist_gives_nan(device: torch.device) -> bool:
    """On CUDA, torch 2.11 counts a difference of NaN as one. Later releases pass the NaN on."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return True
    nan = torch.full((1, 1), torch.nan, dtype=torch.float32, device=device)
    return bool(torch.cdist(nan, nan, p=0).isnan())


def _before_casts(found: Comparison) -> Comparison:
    """Looks through casts of integers to floats, which `cdist` requires.

    The integers hold no NaN, and take less memory.
    """
    casts = (found.a.value, found.b.value)
    if not all(is_cast(x) and x.dtype in (torch.float32, torch.float64) for x in casts):
        return found
    sources = [x.args[0].dtype for x in casts]
    if any(x.is_floating_point or x not in ELEMENTS for x in sources):
        return found
    found = replace(found, by_difference=False, infinities_differ=False)
    if sources[0] != sources[1] or any(sources[0].itemsize >= x.dtype.itemsize for x in casts):
        return found  # the cast may round different integers to one float
    a, b = (x.broadcast(x.value.args[0]).resolved() for x in (found.a, found.b))
    if not all(set(side.axes).issuperset(found.inner) for side in (a, b)):
        return found
    if {*a.axes, *b.axes} != {*found.a.axes, *found.b.axes}:
        return found
    return replace(found, a=a, b=b)
