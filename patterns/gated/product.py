"""Recognises a gate in an elementwise product, and extracts its two sides and its formula."""

from dataclasses import dataclass, field

import torch

from fused_backend.formula import Expr, FormulaError, Input, unparse
from fused_backend.formula.expr import (
    check_size,
    differentiable_leaves,
    leaf,
    leaves,
    replace_leaves,
    walk,
)
from fused_backend.graph.call import Call
from fused_backend.graph.lift import Lifter, Symbol, is_pointwise, lacking_function
from fused_backend.graph.sizes import Assumptions, is_broadcast, is_one
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import fill_of
from fused_backend.graph.views import Along, Load, is_rearrangement, view_map
from fused_backend.ops._checks import FLOATS
from fused_backend.ops.gated.signature import CONSTANTS, constant_count

ACTIVATIONS = {
    "relu", "sigmoid", "silu", "gelu", "gelu_tanh", "tanh", "erf", "leaky_relu", "hardtanh", "elu",
    "softplus", "mish", "hardsigmoid", "hardswish", "clamp", "clamp_min", "maximum", "where",
    "logsigmoid",
}  # fmt: skip
_MAX_FACTORS = 8


@dataclass
class Gate:
    product: Value
    root: Value  # the product, or a cast or a scaling of it
    covers: set[Value]
    operands: list[Value]  # the two sides, or the one tensor whose halves along `dim` they are
    dim: int | None = None
    formula: str = ""
    constants: Call | None = None
    frozen: set[Value] = field(default_factory=set)  # operands that no gradient reaches
    obstacle: str | None = None
    assumptions: Assumptions = field(default_factory=Assumptions)


def glu_of(value: Value) -> Gate:
    return Gate(
        value, value, {value}, [value["self"]], value["dim"] % value.ndim, "sigmoid_gate(x0, x1)"
    )


def gate_of(product: Value, origins: dict[Value, Value]) -> Gate | None:
    sides = _factors(product, origins) if product not in origins else []
    if len(sides) != 2 or any(side.dtype not in FLOATS for side in sides):
        return None
    root = product
    while (user := root.only_user) and origins.get(user) is product and user.dtype in FLOATS:
        root = user

    def side_of(value: Value) -> Value:
        return origins.get(value, value) if is_rearrangement(value) else value

    def as_side(x: Load | Symbol) -> Expr:
        if isinstance(x, Load) and _is_number(x.value) and x.value.device == root.device:
            return leaf(Symbol(x.arranged([]).float()))
        return leaf(x if isinstance(x, Symbol) else side_of(x.value))

    def may_enter(load: Load) -> bool:
        is_constant = _is_number(load.value) and fill_of(load.value) is None
        return side_of(load.value) not in sides and not is_constant

    lifter = Lifter(may_enter)
    term = replace_leaves(lifter.term(Load.whole(root)), as_side)
    gate = Gate(product, root, lifter.entered, sides, assumptions=lifter.assumptions)
    if not all(isinstance(x, Symbol) or x in sides for x in leaves(term)):
        return None
    functions = {part.op for part in walk(term)}
    if ACTIVATIONS.isdisjoint(functions) and not {"exp", "div"} <= functions:
        unary = (side for side in sides if len(side.inputs) == 1)
        gate.obstacle = next(filter(None, map(lacking_function, unary)), None)
        return gate if gate.obstacle else None
    for first, second in (sides, sides[::-1]):
        if (dim := _halving_dim(first, second, gate.assumptions)) is not None:
            sides, gate.operands, gate.dim = [first, second], [first.args[0]], dim
            gate.covers |= {first, second}
    narrowest = min(side.dtype.itemsize for side in sides)
    wider = (x for x in gate.covers - {root} if x.trained and x.dtype.itemsize > narrowest)
    if use := next(filter(None, (x.use_outside(gate.covers) for x in wider)), None):
        gate.obstacle = (
            f"an upcast part of it is also used at {use.source}, and the two gradients would be"
            " rounded before they are added"
        )
    reached = differentiable_leaves(term)
    if gate.dim is None or reached.isdisjoint(sides):
        gate.frozen = set(gate.operands) - reached
    try:
        gate.formula, gate.constants = _written(term, sides)
    except FormulaError as error:
        gate.obstacle = str(error)
    return gate


def _written(term: Expr, sides: list[Value]) -> tuple[str, Call | None]:
    check_size(term)
    symbols = [x for x in leaves(term) if isinstance(x, Symbol)]
    names = {
        x: Input(CONSTANTS, symbols.index(x)) if x in symbols else Input(sides.index(x))
        for x in leaves(term)
    }
    formula = unparse(replace_leaves(term, lambda x: leaf(names[x])))
    constants = Call(torch.stack, [symbol.tensor for symbol in symbols])
    return formula, constants if constant_count(formula) else None


def _variables(value: Value) -> list[Value]:
    return [x for x in value.inputs if fill_of(x) is None and not _is_number(x)]


def _is_number(value: Value) -> bool:
    return not value.requires_grad and value.dtype in FLOATS and all(map(is_one, value.shape))


def _fills(part: Value, whole: Value) -> bool:
    """Whether `part`, an argument of the pointwise op `whole`, is used without broadcasting."""
    sizes = zip(part.shape, whole.shape, strict=False)
    grown = (is_broadcast(a, b) and not is_broadcast(b, a) for a, b in sizes)
    return part.ndim == whole.ndim and not any(grown) and part.device == whole.device


def origins_in(trace: Trace) -> dict[Value, Value]:
    """For each value that is a pointwise function of one float tensor, the earliest such tensor."""
    origins: dict[Value, Value] = {}
    views: dict[Call, Value] = {}
    for value in trace.values:
        if value.op and is_rearrangement(value):  # `x[:, :n]` may be written out several times
            spelling = Call(
                value.op, *value.args, value.output, value.requires_grad, **value.kwargs
            )
            if (first := views.setdefault(spelling, value)) is not value:
                origins[value] = first
        elif is_pointwise(value) and all(_fills(x, value) for x in _variables(value)):
            found = {origins.get(x, x) for x in _variables(value)}
            if len(found) == 1 and (origin := found.pop()).dtype in FLOATS:
                origins[value] = origin
    return origins


def _factors(value: Value, origins: dict[Value, Value]) -> list[Value]:
    """The origins of the factors of a product, however it is bracketed."""
    found, pending = list[Value](), [value]
    for _ in range(2 * _MAX_FACTORS):
        if not pending:
            return list(dict.fromkeys(found))
        factor = pending.pop()
        factor = origins.get(factor, factor)
        is_inner = factor.name == "mul" and (factor is value or len(factor.users) == 1)
        if is_inner and all(_fills(x, factor) for x in _variables(factor)):
            pending += reversed(_variables(factor))
        else:
            found.append(factor)
    return []


def _halving_dim(first: Value, second: Value, assumed: Assumptions) -> int | None:
    """The dimension along which the two values are the halves of one tensor in this order."""
    if not all("split" in half.name or half.name == "slice" for half in (first, second)):
        return None
    maps = view_map(first), view_map(second)
    if not (maps[0] and maps[1]) or (whole := first.args[0]) is not second.args[0]:
        return None
    dim = first["dim"] % whole.ndim
    if second["dim"] % whole.ndim != dim or first.cuts(whole) or second.cuts(whole):
        return None
    low, high, size = maps[0][dim], maps[1][dim], first.shape[dim]
    assert isinstance(low, Along) and isinstance(high, Along)
    if isinstance(size, int) != isinstance(whole.shape[dim], int):
        return None  # matching these would specialise a dynamic size
    conditions = (low.start == 0, high.start == size, whole.shape[dim] == 2 * size)
    if low.step == high.step == 1 and all(map(assumed.hold, conditions)):
        return dim
    return None
