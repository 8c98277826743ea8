"""Tells which ops have a finite derivative (slope) everywhere, so a zero gradient stays zero."""

from fused_backend.formula.expr import Expr, call, const
from fused_backend.patterns.contrastive.terms import is_mask, is_scaled

_BOUNDED_SLOPES = (
    "abs", "relu", "leaky_relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "maximum",
    "minimum", "tanh", "sigmoid", "softplus", "logsigmoid",
)  # fmt: skip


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
