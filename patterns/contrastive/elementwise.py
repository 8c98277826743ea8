"""The elementwise losses that are one ATen op each, such as `mse_loss`, as formulas of an entry."""

from collections.abc import Callable

from fused_backend.formula.expr import Expr, call
from fused_backend.graph.trace import Value
from fused_backend.graph.values import plain_number
from fused_backend.patterns.contrastive.terms import Refused, detached

# Given the name of one of the op's arguments, returns that argument's formula.
Argument = Callable[[str], Expr]


def _binary_cross_entropy(value: Value, argument: Argument) -> Expr:
    positives = detached(argument("pos_weight")) if value["pos_weight"] else 1
    loss = call("logistic_loss", argument("self"), argument("target"), positives)
    return loss * detached(argument("weight")) if value["weight"] else loss


def _squared_error(value: Value, argument: Argument) -> Expr:
    gap = argument("self") - argument("target")
    return gap * gap


def _huber(value: Value, argument: Argument) -> Expr:
    """The Huber or smooth L1 loss. Only small differences are squared, to avoid an overflow."""
    is_huber = value.name == "huber_loss"
    if not (edge := plain_number(value["delta" if is_huber else "beta"])):
        raise Refused("the width of its quadratic part must be a constant other than zero")
    gap = argument("self") - argument("target")
    is_large = call("ge", call("abs", gap), edge)
    small = call("where", is_large, 0, gap)
    loss = call("where", is_large, call("abs", gap) - edge / 2, small * small * (0.5 / edge))
    return loss * edge if is_huber else loss


ELEMENTWISE_LOSSES: dict[str, Callable[[Value, Argument], Expr]] = {
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "mse_loss": _squared_error,
    **dict.fromkeys(("smooth_l1_loss", "huber_loss"), _huber),
}


def is_unreduced_loss(value: Value) -> bool:
    return value.name in ELEMENTWISE_LOSSES and value["reduction"] == 0
