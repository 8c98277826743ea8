"""Tells which ops have a finite derivative (slope) everywhere, so a zero gradient stays zero, and
which have one that a mask can make huge.
"""

from collections.abc import Set
from itertools import permutations

from fused_backend.formula.expr import Expr, call, const, walk
from fused_backend.formula.grammar import POINTWISE
from fused_backend.patterns.contrastive.terms import Given, is_mask, is_scaled, is_trained

HUGE_SLOPE = "a derivative that a mask could make huge or infinite"
_BOUNDED_SLOPES = (
    "abs", "relu", "leaky_relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "maximum",
    "minimum", "tanh", "sigmoid", "softplus", "logsigmoid",
)  # fmt: skip
# The ops that give a moderate result for a masked logit, which is hugely negative.
_DAMPING = ("exp", "tanh", "sigmoid", "erf", "row_exp_sum", "row_argmax")
_HUGE = 2.0**24  # From here on, a float32 sum absorbs terms of about one.


def has_constant_slopes(term: Expr) -> bool:
    return term.op in ("leaf", "add", "sub", "neg", "where") or is_scaled(term)


def has_bounded_slopes(term: Expr) -> bool:
    """Whether the term's outermost op has a finite derivative at every input except NaN.

    NaN is left aside because such an entry would be the row's maximum.
    """
    if term.op == "mul" and any(map(is_mask, term.args)):
        return True
    if term.op == "sqrt":
        return _has_positive_floor(term.args[0])
    return term.op in _BOUNDED_SLOPES or has_constant_slopes(term)


def _has_positive_floor(term: Expr) -> bool:
    """Whether the term is kept above zero, by a `clamp_min` as programs apply to a squared
    distance, or by the `where` in our formula for `cdist`.
    """
    if term.op == "where":
        return term.args[:2] == (call("le", term.args[2], 0), const(1))
    return term.op == "clamp_min" and term.args[1].op == "const" and term.args[1].payload > 0


def huge_parts(*roots: Expr) -> set[Expr]:
    """The subexpressions that an additive mask or a fill value may make huge or infinite.

    Such a mask is a large constant, or any floating-point tensor that does not require grad. The
    operands of a product, and tensors that require grad, are taken to be of moderate size.
    """
    found = set[Expr]()
    for part in walk(*roots):
        function = POINTWISE.get(part.op)
        is_damped = part.op in _DAMPING or (function and (function.is_bool or function.is_integer))
        if _may_be_a_mask(part) or not (is_damped or found.isdisjoint(part.args)):
            found.add(part)
    return found


def with_huge_slopes(term: Expr, huge: Set[Expr]) -> list[Expr]:
    """The trained arguments of the outermost op whose derivative grows with one of `huge`."""
    if term.op not in POINTWISE or has_bounded_slopes(term):
        return []
    pairs = [term.args[:1] * 2] if term.op == "pow" else permutations(term.args, 2)
    return [x for x, other in pairs if other in huge and is_trained(x)]


def _may_be_a_mask(term: Expr) -> bool:
    if isinstance(given := term.payload, Given):
        return given.dtype.is_floating_point and not (given.trained or given.is_number)
    return term.op == "const" and abs(term.payload) >= _HUGE
