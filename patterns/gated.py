"""Gates: a product of two tensors of one shape, at least one of them through an activation."""

from collections.abc import Iterator

import torch

from fused_backend.formula import Expr, FormulaError, Input, unparse
from fused_backend.formula.expr import check_size, leaf, leaves, replace_leaves, walk
from fused_backend.graph.call import Call
from fused_backend.graph.lift import Lifter, Symbol, fill_of, is_pointwise
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import Assumptions, describe, is_broadcast
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.views import Along, Load, view_map
from fused_backend.ops._library import FLOATS
from fused_backend.ops.gated.public import GATE, SPLIT_GATE
from fused_backend.ops.gated.signature import CONSTANTS, constant_count
from fused_backend.patterns.policy import streaming_objection

_ACTIVATIONS = {
    "relu", "sigmoid", "silu", "gelu", "gelu_tanh", "tanh", "erf", "leaky_relu", "hardtanh",
    "clamp", "clamp_min", "maximum", "where",
}  # fmt: skip
_UNWRITTEN_ACTIVATIONS = ("elu", "celu", "softplus", "mish", "hardswish", "hardsigmoid", "_prelu_kernel")
_MAX_FACTORS = 8


def find(trace: Trace) -> Iterator[Match]:
    origins = _origins(trace)
    seen: set[Value] = set()
    for value in reversed(trace.named("mul", "glu")):
        if value not in seen and value.dtype in FLOATS:
            match = _glu(trace, value) if value.name == "glu" else _gate(trace, value, origins)
            if match:
                seen |= match.covers
                yield match


def _variables(value: Value) -> list[Value]:
    return [x for x in value.inputs if fill_of(x) is None]


def _fills(part: Value, whole: Value) -> bool:
    """Whether an argument of a pointwise op has an element for each of the result's."""
    sizes = zip(part.shape, whole.shape, strict=False)
    grown = (is_broadcast(a, b) and not is_broadcast(b, a) for a, b in sizes)
    return part.ndim == whole.ndim and not any(grown) and part.device == whole.device


def _origins(trace: Trace) -> dict[Value, Value]:
    """For each value that is a pointwise function of one float tensor, the earliest such tensor."""
    origins: dict[Value, Value] = {}
    for value in trace.values:
        if is_pointwise(value) and all(_fills(x, value) for x in _variables(value)):
            found = {origins.get(x, x) for x in _variables(value)}
            if len(found) == 1 and (origin := found.pop()).dtype in FLOATS:
                origins[value] = origin
    return origins


def _factors(value: Value, origins: dict[Value, Value]) -> list[Value]:
    """The origins of the factors of a product, however it is bracketed."""
    found, pending = [], [value]
    for _ in range(2 * _MAX_FACTORS):
        if not pending:
            return list(dict.fromkeys(found))
        factor = origins.get(pending[-1], pending[-1])
        pending.pop()
        is_inner = factor.name == "mul" and (factor is value or len(factor.users) == 1)
        if is_inner and all(_fills(x, factor) for x in _variables(factor)):
            pending += reversed(_variables(factor))
        else:
            found.append(factor)
    return []


def _gate(trace: Trace, product: Value, origins: dict[Value, Value]) -> Match | None:
    operands = _factors(product, origins) if product not in origins else []
    if len(operands) != 2 or any(operand.dtype not in FLOATS for operand in operands):
        return None
    root = product  # takes in a cast or a scale that follows
    while len(root.users) == 1 and not root.kept_by and origins.get(root.users[0]) is product:
        if root.users[0].dtype not in FLOATS:
            break
        root = root.users[0]
    lifter = Lifter(lambda load: load.value not in operands)
    term = lifter.term(Load.whole(root))
    match = Match(product, lifter.entered, describe(product.shape), assumptions=lifter.assumptions)
    if lacking := [x.name.strip("_") for x in operands if x.name in _UNWRITTEN_ACTIVATIONS]:
        match.obstacle = f"formulas have no {lacking[0]}"
        return match
    if _ACTIVATIONS.isdisjoint(part.op for part in walk(term)):
        return None
    if not all(isinstance(x, Symbol) or x.value in operands for x in leaves(term)):
        return None
    try:
        match.replacements[root] = _replacement(term, operands, root, match)
    except FormulaError as error:
        match.obstacle = str(error)
    match.objection = streaming_objection(trace, match.covers, operands, root)
    return match


def _replacement(term: Expr, operands: list[Value], root: Value, match: Match) -> Call:
    check_size(term)
    halves = _halves(*operands, match.assumptions) or _halves(*operands[::-1], match.assumptions)
    order = operands if halves is None else halves[0]
    symbols = [x for x in leaves(term) if isinstance(x, Symbol)]
    names = {x: Input(CONSTANTS, symbols.index(x)) if x in symbols else Input(order.index(x.value)) for x in leaves(term)}
    formula = unparse(replace_leaves(term, lambda x: leaf(names[x])))
    constant_count(formula)
    constants = [Call(torch.stack, [symbol.tensor for symbol in symbols])] * bool(symbols)
    if halves is None:
        return Call(GATE, *map(Call.of, order), formula, root.dtype, *constants)
    return Call(SPLIT_GATE, Call.of(order[0].args[0]), formula, halves[1], root.dtype, *constants)


def _halves(first: Value, second: Value, assumed: Assumptions) -> tuple[list[Value], int] | None:
    """The two values and a dimension, if they are the halves of one tensor in this order."""
    maps = [view_map(half) if "split" in half.name or half.name == "slice" else None for half in (first, second)]
    if not (maps[0] and maps[1]) or (whole := first.args[0]) is not second.args[0]:
        return None
    dim = first["dim"] % whole.ndim
    if second["dim"] % whole.ndim != dim or first.cuts(whole) or second.cuts(whole):
        return None
    low, high, size = maps[0][dim], maps[1][dim], first.shape[dim]
    assert isinstance(low, Along) and isinstance(high, Along)
    conditions = (low.start == 0, high.start == size, whole.shape[dim] == 2 * size)
    if low.step == high.step == 1 and all(map(assumed.hold, conditions)):
        return [first, second], dim
    return None


def _glu(trace: Trace, value: Value) -> Match:
    whole = value["self"]
    call = Call(SPLIT_GATE, Call.of(whole), "x0 * sigmoid(x1)", value["dim"], value.dtype)
    objection = streaming_objection(trace, {value}, [whole], value)
    return Match(value, {value}, describe(value.shape), {value: call}, objection=objection)


FAMILY = Family(
    "gated",
    find,
    clues=("mul|glu", "glu|elu|silu|sigmoid|expit|tanh|erf|clamp|clip|max|where|softplus|mish|hard"),
)
