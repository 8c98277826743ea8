"""Finds the ops to fuse before a filter over time (`Signal`) and after it (`Result`).

An op is fused only if nothing else needs its result, and if it reads only tensors that Inductor
would store in memory anyway.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fused_backend.formula import Expr, FormulaError, gradients
from fused_backend.formula.expr import (
    call,
    check_size,
    differentiable_leaves,
    leaf,
    leaves,
    replace_leaves,
    substituted,
)
from fused_backend.graph.lift import Lifter, is_pointwise
from fused_backend.graph.sizes import Assumptions, is_one, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.views import Along, Axis, Load, view_map
from fused_backend.ops.conv.sequence import OPERANDS
from fused_backend.patterns.conv.stages import MOST_PARTS, is_constant, runs_with
from fused_backend.patterns.neighbours import fusable_producer

_FIRST, _SECOND = map(leaf, OPERANDS)
_REORDERINGS = ("transpose", "permute", "alias", "clone")
_BATCH_CHANNELS_TIME = (0, 1, 2)


class Signal(NamedTuple):
    """The filter's input: `formula` of the `inputs`, or of one input's channel chunks, `parts`."""

    inputs: list[Load]
    formula: Expr
    covers: set[Value]
    parts: tuple[int, ...] = ()


def signal_of(value: Value, reader: Value, taken: Collection[Value]) -> Signal:
    """Finds the formula that computes `value`.

    `reader` is the filter, or its padding op. `taken` are the values that other filters have fused.
    """
    region = _private_sources([value], {reader}, taken)
    if value.name == "glu" and value["dim"] % 3 == 1 and _is_private(value, {reader}, taken):
        if not fusable_producer(value.inputs):
            formula = call("sigmoid_gate", _FIRST, _SECOND)
            return Signal([Load.whole(value["self"])], formula, {value}, (0, 1))
    elif lifted := _lifted(value, region):
        term, loads, covers = lifted
        if len(loads) <= 2 and not fusable_producer(x.value for x in loads):
            formula = replace_leaves(term, lambda x: leaf(OPERANDS[loads.index(x)]))
            if len(loads) == 1 or _is_product(formula):
                return Signal(loads, formula, covers)
    return Signal([Load.whole(value)], _FIRST, set())


@dataclass
class Result:
    """The fused ops after the filter.

    `end` equals `formula` of the filter's output, from time step `first` on, and of the `gate`.
    """

    end: Value
    dims: tuple[int, ...] = _BATCH_CHANNELS_TIME  # the dims of `end` for batch, channels and time
    first: int = 0
    formula: Expr = _FIRST
    gate: Load | None = None  # whose axes are the batch, the channels and time
    covers: frozenset[Value] = field(default_factory=frozenset)


def result_of(sums: Value, taken: Collection[Value], assumed: Assumptions) -> Result:
    """Finds the longest chain of ops to fuse after the filter's output `sums`.

    The chain never ends in a view. The op would return a dense tensor in place of a slice, and a
    later `contiguous` would then alias it, where eager makes a copy.
    """
    found = last = Result(sums)
    while following := _through_view(found, taken, assumed) or _through_formula(found, taken):
        found = following
        last = found if is_pointwise(found.end) or found.end.name == "clone" else last
    return last


def _through_view(so_far: Result, taken: Collection[Value], assumed: Assumptions) -> Result | None:
    view = so_far.end.only_user
    if (
        not view
        or view.name not in (*_REORDERINGS, "slice")
        or not _follows(view, so_far.end, taken)
    ):
        return None
    runs = [x for x in view_map(view) or [] if isinstance(x, Along)]
    if len(runs) != 3:
        return None
    batch, channels, time = (runs[dim] for dim in so_far.dims)
    if not (batch.whole and channels.whole and time.step == 1 and isinstance(time.start, int)):
        return None
    if not time.whole and (so_far.gate or not assumed.hold(view.shape[time.dim] > 0)):
        return None
    dims, first = (batch.dim, channels.dim, time.dim), so_far.first + time.start
    return Result(view, dims, first, so_far.formula, so_far.gate, so_far.covers | {view})


def _through_formula(so_far: Result, taken: Collection[Value]) -> Result | None:
    """Extends `so_far` by the longest pointwise function of its end and, at most once, a gate."""
    start, region = so_far.end, [so_far.end]
    for value in region:  # grows during the loop
        for user in value.users:
            is_alike = same_shape(user.shape, start.shape) and _follows(user, value, taken)
            if is_alike and user not in region and is_pointwise(user) and len(region) < MOST_PARTS:
                region.append(user)
    own = Load.whole(start)
    for end in reversed(region[1:]):
        parts = _private_sources(end.inputs, {end}, {*taken, start}) | {end}
        if (
            start.use_outside(parts)
            or end.dtype != start.dtype
            or not (lifted := _lifted(end, parts))
        ):
            continue
        term, loads, covers = lifted
        gates = [x for x in loads if x != own]
        names = {own: so_far.formula} | dict.fromkeys(gates, _SECOND)
        formula = substituted([term], {leaf(x): y for x, y in names.items()})[0]
        if own not in loads or len(gates) > (so_far.gate is None) or not _fits(formula):
            continue
        if gates and not _is_gate(gates[0], formula, region):
            continue
        gate = _in_the_layers_axes(gates[0], so_far.dims) if gates else so_far.gate
        return Result(end, so_far.dims, so_far.first, formula, gate, so_far.covers | covers)
    return None


def _in_the_layers_axes(load: Load, dims: tuple[int, ...]) -> Load:
    index = (Axis(dims.index(x.number)) if isinstance(x, Axis) else x for x in load.index)
    return replace(load, index=tuple(index))


def _is_gate(load: Load, formula: Expr, after_the_sums: Collection[Value]) -> bool:
    is_other = load.value not in after_the_sums and load.resolved().value not in after_the_sums
    return is_other and _is_product(formula) and not fusable_producer([load.value])


def _is_product(formula: Expr) -> bool:
    """Whether the formula's gradient depends on its operands, as that of a product does.

    A sum is not fused: the op would save operands for backward that eager does not.
    """
    return not {*OPERANDS}.isdisjoint(leaves(*gradients(formula, (0, 1)).values()))


def _follows(value: Value, source: Value, taken: Collection[Value]) -> bool:
    is_partial = value.in_place and not value.fills_storage
    is_cut = any(map(value.cuts, value.inputs))
    return runs_with(value, source) and not (is_partial or is_cut or value in taken)


def _is_private(value: Value, users: Collection[Value], taken: Collection[Value]) -> bool:
    if value.use_outside(users) or not value.users:
        return False
    return _follows(value, value.users[0], taken) and value.ndim == 3


def _private_sources(
    values: list[Value], users: set[Value], taken: Collection[Value]
) -> set[Value]:
    """The pointwise ops and transpositions that only `users` need, from `values` backwards."""
    region, waiting = set(users), list(values)
    for value in waiting:  # A value comes up again after each of its users.
        is_step = is_pointwise(value) or value.name in _REORDERINGS
        has_room = value not in region and len(region) < 2 * MOST_PARTS
        if is_step and has_room and _is_private(value, region, taken):
            region.add(value)
            waiting += value.inputs
    return region - users


def _lifted(value: Value, region: set[Value]) -> tuple[Expr, list[Load], set[Value]] | None:
    """Returns the value's formula, the tensors that it reads, and the values that it covers.

    Returns None unless all those tensors have the value's shape and dtype.
    """
    lifter = Lifter(lambda load: load.value in region or is_constant(load.value))
    term, axes = lifter.term(Load.whole(value)), sorted(Load.whole(value).axes)
    loads = leaves(term)

    def is_stream(x: object) -> bool:
        if not isinstance(x, Load) or x.detached or sorted(x.axes) != axes:
            return False
        is_whole = all(
            isinstance(i, Axis) or is_one(n) for i, n in zip(x.index, x.value.shape, strict=True)
        )
        return is_whole and (x.value.ndim, x.value.dtype, x.value.device) == (
            3,
            value.dtype,
            value.device,
        )

    if (
        loads
        and all(map(is_stream, loads))
        and {*loads} == differentiable_leaves(term)
        and _fits(term)
    ):
        return term, loads, lifter.entered & region
    return None


def _fits(formula: Expr) -> bool:
    with suppress(FormulaError):
        check_size(formula)
        return True
    return False
