"""Constant folding. Infinities and NaNs are preserved, and only the sign of a zero may change."""

from collections.abc import Collection, Mapping

import torch

from fused_backend.formula.expr import Expr, as_bool, const, evaluate, walk
from fused_backend.formula.grammar import POINTWISE

TRUE, FALSE = as_bool(1), as_bool(0)
_ONE, _ZERO = const(1), const(0)


def simplified(
    root: Expr, known: Mapping[Expr, Expr] = {}, evaluated: Collection[str] = POINTWISE
) -> Expr:
    """Replaces each key of `known` by its value, and then folds constants and trivial operations.

    A function that returns a number is evaluated on constant arguments only if it is in
    `evaluated`. One that returns a boolean always is.
    """
    done = dict(known)
    for expr in walk(root, parts=lambda x: () if x in known else x.args):
        if expr not in done:
            own = Expr(expr.op, tuple(done[x] for x in expr.args), expr.payload)
            done[expr] = _folded(own, own.is_bool or own.op in evaluated)
    return done[root]


def _folded(expr: Expr, may_evaluate: bool) -> Expr:
    op, args = expr.op, expr.args
    if op not in POINTWISE or expr in (TRUE, FALSE):
        return expr
    # `detach` of a constant is not folded: as the bound of a clamp it counts as a tensor, whereas a
    # bare constant counts as a Python number, and the two can differ in their gradient.
    may_evaluate &= op not in ("detach", "checked_index")
    if may_evaluate and all(x.op == "const" or x in (TRUE, FALSE) for x in args):
        number = evaluate([expr], {}, torch.float32)[0].item()
        return as_bool(number) if expr.is_bool else const(number)
    if op in ("where", "int_where") and args[0] in (TRUE, FALSE):
        return args[1] if args[0] is TRUE else args[2]
    if op in ("logical_and", "logical_or"):
        neutral, absorbing = (TRUE, FALSE) if op == "logical_and" else (FALSE, TRUE)
        if absorbing in args or neutral in args:
            return absorbing if absorbing in args else args[args[0] is neutral]
    if (
        op == "ne"
        and args[1] is _ZERO
        and args[0].args[1:] == (_ONE, _ZERO)
        and args[0].op == "where"
    ):
        return args[0].args[0]  # a boolean that was converted to a number and back
    if op in ("logical_not", "neg") and args[0].op == op:
        return args[0].args[0]
    identity = {"mul": _ONE, "div": _ONE, "int_mul": _ONE}.get(op, _ZERO)
    if op in ("mul", "div", "add", "sub", "int_add", "int_sub", "int_mul") and args[1] is identity:
        return args[0]
    return args[1] if op in ("mul", "add", "int_add") and args[0] is identity else expr
