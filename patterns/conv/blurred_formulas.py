"""Matches blurred maps, the formulas before and after them, and a final sum, as one op.

A "signal" is an image that gets blurred, and a "map" is the blurred result. SSIM has five maps.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress

import torch
import torch.nn.functional as F

from fused_backend.formula import Expr, FormulaError, Input, unparse
from fused_backend.formula.expr import (
    MAX_OPERATIONS,
    check_size,
    differentiable_leaves,
    leaf,
    leaves,
    replace_leaves,
)
from fused_backend.graph.call import Call
from fused_backend.graph.lift import Lifter, Symbol, is_pointwise
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import describe, is_one, product, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import reduced_dims
from fused_backend.graph.views import RESHAPES, Load
from fused_backend.ops._checks import FLOATS
from fused_backend.ops.conv import BLURRED_FORMULA
from fused_backend.ops.conv.blur import blurred
from fused_backend.ops.conv.blur_op import MOST_MAPS, passes_of
from fused_backend.patterns.conv.blurs import Blurred, blurred_maps
from fused_backend.patterns.conv.cost import blur_cost
from fused_backend.patterns.conv.layer import Layer, is_idle_view
from fused_backend.patterns.conv.stages import is_constant, runs_with

# The number of candidates for the formula's last value that are tried per map. Each try lifts the
# whole formula again.
_MOST_ENDS = 8


def blur_matches(layers: Mapping[Value, Layer]) -> Iterator[Match]:
    """Yields the matches. A single map that needs no gradient is left to the depthwise kernel."""
    wholes = [*blurred_maps(layers)]
    covered = set[Value]()
    for maps in ([x for whole in wholes for x in whole.pieces() or [whole]], wholes):
        kinds: dict[Hashable, dict[Value, Blurred]] = {}
        for one in (x for x in maps if covered.isdisjoint(x.covers)):
            kinds.setdefault(one.kind, {})[one.result] = one
        for alike in kinds.values():
            region = _after(alike)
            for end in sorted(region, key=lambda x: -x.step.position)[: _MOST_ENDS * len(alike)]:
                match = None if end in covered else _up_to(end, alike, region - covered, covered)
                if match and covered.isdisjoint(match.covers):
                    covered |= match.covers
                    yield match


def _is_number(value: Value) -> bool:
    return is_constant(value) or (not value.requires_grad and all(map(is_one, value.shape)))


def _is_step(value: Value) -> bool:
    """Whether the value is computed pointwise from tensors of its own shape and from scalars."""
    is_partial = value.in_place and not value.fills_storage
    fit = all(_is_number(x) or same_shape(x.shape, value.shape) for x in value.inputs)
    return (is_pointwise(value) or is_idle_view(value)) and fit and not is_partial


def _after(maps: Collection[Value]) -> set[Value]:
    """The maps, and what is computed from them alone."""
    region = [*maps]
    for value in region:  # grows during the loop
        for user in value.users:
            is_known = all(x in region or _is_number(x) for x in user.inputs)
            if is_known and user not in region and _is_step(user) and runs_with(user, value):
                region += [user] * (len(region) < MAX_OPERATIONS)
    return {*region}


def _before(maps: list[Blurred], taken: Collection[Value]) -> set[Value]:
    """The pointwise ops that compute the maps' signals, and that nothing else needs."""
    users = set[Value]().union(*(x.covers for x in maps))
    region, waiting = set(users), [x.signal for x in maps]
    for value in waiting:  # A value comes up again after each of its users.
        is_free = value not in region and value not in taken and len(region) < MAX_OPERATIONS
        if (
            is_free
            and _is_step(value)
            and not value.use_outside(region)
            and runs_with(value, maps[0].result)
        ):
            region.add(value)
            waiting += value.inputs
    return region - users


def _signals(
    maps: list[Blurred], region: set[Value]
) -> tuple[list[Expr], list[Value], set[Value]] | None:
    """Returns the signals' formulas, their inputs, and the values that the formulas cover."""
    lifter = Lifter(lambda load: load.value in region or is_constant(load.value))
    terms = [lifter.term(Load.whole(x.signal)) for x in maps]
    loads, like = leaves(*terms), maps[0].signal
    if not loads or not all(isinstance(x, Load) and x == Load.whole(x.value) for x in loads):
        return None
    inputs = [x.value for x in loads]
    kinds = {(x.dtype, x.device) for x in inputs}
    are_alike = all(same_shape(x.shape, like.shape) for x in inputs) and len(kinds) == 1
    if not are_alike or inputs[0].dtype not in FLOATS or len(inputs) > MOST_MAPS:
        return None
    named = [replace_leaves(x, lambda load: leaf(Input(loads.index(load)))) for x in terms]
    return named, inputs, lifter.entered & region


def _up_to(
    end: Value, alike: Mapping[Value, Blurred], region: set[Value], taken: set[Value]
) -> Match | None:
    lifter = Lifter(lambda x: x.value not in alike and (x.value in region or is_constant(x.value)))
    term = lifter.term(Load.whole(end))
    used = [x for x in leaves(term) if isinstance(x, Load) and x.value in alike]
    numbers = [x for x in leaves(term) if x not in used]
    maps = [alike[x.value] for x in used]
    if (
        not 0 < len(maps) <= MOST_MAPS
        or (len(maps) == 1 and not end.requires_grad)
        or end.dtype not in FLOATS
    ):
        return None
    if not all(
        isinstance(x, Symbol) or (_is_number(x.value) and x.value.dtype in FLOATS) for x in numbers
    ):
        return None
    covers = (lifter.entered & region).union(*(x.covers for x in maps))
    if any(x.use_outside(covers) for x in covers - {end}):
        return None
    if not (found := _signals(maps, _before(maps, taken)) or _signals(maps, set())):
        return None
    signals, inputs, between = found
    names = dict(zip(used, map(blurred, signals), strict=True))
    names |= {x: leaf(Input(0, lane)) for lane, x in enumerate(numbers)}
    whole = replace_leaves(term, names.__getitem__)
    reached = differentiable_leaves(whole) if end.requires_grad else set()
    trained = tuple(i for i, x in enumerate(inputs) if x.requires_grad and Input(i) in reached)
    with suppress(FormulaError):
        check_size(whole)
        formula = unparse(Expr("results", (whole,)))
        slopes = passes_of(formula, trained).slopes
        total = _total_of(end)
        op = _op(
            maps[0],
            [Call.of(x) if i in trained else Call.of(x).detach() for i, x in enumerate(inputs)],
            formula,
            numbers,
            sums=bool(total),
            is_wide=end.dtype != inputs[0].dtype,
        )
        first = min((x.layers[0].value for x in maps), key=lambda x: x.step.position)
        match = Match(
            first, covers | between | {*total}, describe(inputs[0].shape, first["weight"].shape)
        )
        match.replacements = {total[-1]: _finished(op, end, total[-1])} if total else {end: op}
        match.cost = blur_cost(maps, inputs, slopes, len(trained), stores_result=not total)
        for one in maps:
            match.assumptions.add(one.assumed)
        return match
    return None


def _op(
    like: Blurred,
    inputs: list[Call],
    formula: str,
    numbers: list[Load | Symbol],
    sums: bool,
    is_wide: bool,
) -> Call:
    """Builds the op's call.

    The kernel pads only with zeros. Reflection and replication commute with the pointwise signals,
    so for those modes Inductor pads the inputs instead.
    """
    padding, border, device = [*like.window.padding], like.window.border, like.result.device
    if border != "zeros":
        inputs, padding = [Call(F.pad, x, padding, border) for x in inputs], [0] * 4
    lanes = [
        x.tensor if isinstance(x, Symbol) else x.arranged([]).to(device, torch.float32)
        for x in numbers
    ]
    constants = Call(torch.stack, lanes) if lanes else None
    return Call(BLURRED_FORMULA, inputs, is_wide, *like.taps, padding, formula, constants, sums)


def _total_of(end: Value) -> list[Value]:
    """Finds a sum or mean over whole planes that is the only user of `end`, perhaps via a reshape.

    Returns those ops in order, or an empty list.
    """
    steps = [end.only_user] if end.only_user else []
    if steps and steps[0].name in RESHAPES and steps[0].only_user:
        steps.append(steps[0].only_user)
    if not steps or (total := steps[-1]).name not in ("sum", "mean") or total.dtype not in FLOATS:
        return []
    dims, source = reduced_dims(total), total.args[0]
    if not all(runs_with(x, end) for x in steps):
        return []
    if source is end:
        return steps if {2, 3} <= {*dims} else []
    is_trailing = dims == [*range(source.ndim - len(dims), source.ndim)]
    takes_planes = any(same(product(total.shape), product(end.shape[:n])) for n in range(3))
    return steps if is_trailing and takes_planes else []


def _finished(sums: Call, end: Value, total: Value) -> Call:
    dims, source = reduced_dims(total), total.args[0]
    if source is not end:
        sums = sums.reshape(product(total.shape), -1).sum(1)
    elif dims[:-2]:
        sums = sums.sum(dims[:-2])
    return sums / product(source.shape[dim] for dim in dims) if total.name == "mean" else sums
