"""A matrix of overlaps of which only the best in each row or column is kept."""

import torch

from fused_backend.formula import parse, unparse
from fused_backend.formula.expr import call
from fused_backend.graph.call import Call
from fused_backend.graph.trace import Value
from fused_backend.graph.values import reduced_dims
from fused_backend.graph.views import Axis, Load
from fused_backend.patterns.boxes.operands import BoxFormula

_GREATEST, _LEAST = {"max", "amax", "argmax"}, {"min", "amin", "argmin"}


def best_matches(matrix: Value, formula: BoxFormula) -> dict[Value, Call]:
    """A replacement for each user of `matrix`, if all are maxima, or all minima, along its sides.

    A tracked one is left to autograd, whose gradient also carries the NaNs of the other pairs.
    """
    axes, names = Load.whole(matrix).axes, {user.name for user in matrix.users}
    if matrix.kept_by or not formula.is_all_pairs or not (names <= _GREATEST or names <= _LEAST):
        return {}
    wanted, sides = ["none", "none"], {}
    for user in matrix.users:
        dims = reduced_dims(user)
        is_along_a_side = len(dims) == 1 and Axis(dims[0]) in axes[-2:]
        if user.tracked or len(user.inputs) != 1 or not is_along_a_side:
            return {}
        side = sides[user] = int(Axis(dims[0]) == axes[-2])
        wanted[side] = "max" if user.dtype == torch.int64 or wanted[side] == "max" else "amax"
    negated = names <= _LEAST
    text = unparse(call("neg", parse(formula.text))) if negated else formula.text
    operands = [operand.detach() if matrix.tracked else operand for operand in formula.operands]
    found = Call(torch.ops.fused.box_best.default, operands, text, *wanted, matrix.dtype)
    results = {
        user: found.item_at(2 * side + (user.dtype == torch.int64)) for user, side in sides.items()
    }
    return {user: -x if negated and user.dtype != torch.int64 else x for user, x in results.items()}
