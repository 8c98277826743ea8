"""Finds a convolution's epilogue, or "stage": a per-channel affine map, then an activation."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fused_backend.formula import FormulaError, gradients, unparse
from fused_backend.formula.expr import check_size, leaf, leaves, replace_leaves
from fused_backend.graph.call import Call
from fused_backend.graph.lift import Lifter, is_pointwise
from fused_backend.graph.sizes import Assumptions, is_one, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import fill_of, is_cast, plain_number
from fused_backend.graph.views import Load
from fused_backend.ops.conv.stage import ELEMENT, IDENTITY

MOST_PARTS = 24  # the most ops in an activation
_NO_STATISTICS = None, None, 0.0


@dataclass
class Stage:
    """The ops from a start value up to `end`, whose intermediate values nothing else needs.

    Arithmetic on the per-channel vectors costs a launch, so they are passed to the op unchanged
    where possible.
    """

    end: Value
    covers: set[Value] = field(default_factory=set)
    scale: Call | None = None
    shift: Call | None = None
    activation: str = IDENTITY
    statistics: tuple[Call | None, Call | None, float] = _NO_STATISTICS  # mean, variance and eps

    @property
    def is_identity_line(self) -> bool:
        return self.scale is None and self.shift is None and self.statistics == _NO_STATISTICS

    def normalise(self, mean: Call, variance: Call, eps: Any) -> None:
        if self.is_identity_line and (number := plain_number(eps)) is not None:
            self.statistics = mean, variance, float(number)
        else:
            self.add(-mean)
            self.multiply((variance + eps).rsqrt())

    @property
    def has_factor(self) -> bool:
        return self.scale is not None or self.statistics[1] is not None

    @property
    def takes_factor(self) -> bool:
        """Whether another multiplication can be folded in.

        The op computes shift, multiply, shift, and a factor is never moved across a shift: `(y +
        shift) * scale` is not `y * scale + shift * scale` if the scale is infinite.
        """
        return self.shift is None or not self.has_factor

    def multiply(self, factor: Call) -> None:
        """Consecutive factors are multiplied first, so their product must fit in float32."""
        assert self.takes_factor
        if self.shift is not None:
            self.statistics, self.shift = (-self.shift, None, 0.0), None
        self.scale = factor if self.scale is None else self.scale * factor

    def add(self, term: Call) -> None:
        """Consecutive shifts are added together first, so their sum must fit in float32."""
        self.shift = term if self.shift is None else self.shift + term

    def extend(self, end: Value, *others: Value) -> None:
        self.end = end
        self.covers |= {end, *others}


def stage_after(
    start: Value, channels: int, assumed: Assumptions, bias: Value | None = None
) -> Stage:
    """Finds the longest stage after `start`. Given the layer's `bias`, the stage also adds that."""
    stage = Stage(start, shift=None if bias is None else _vector(uncast(bias, start)))
    while (user := _only_user(stage.end)) and _fold(stage, user, channels, assumed):
        stage.extend(user)
    _take_activation(stage)
    return stage


def activation_after(start: Value) -> Stage:
    """Finds the activation after `start`, even in training. The op must compute its gradient."""
    _take_activation(stage := Stage(start), may_train=True)
    return stage


def runs_with(value: Value, other: Value) -> bool:
    """Whether one kernel may compute both."""
    is_hidden = value.in_place and not value.storage.local
    return value.step.modes == other.step.modes and value.device == other.device and not is_hidden


def _continues(value: Value, start: Value, may_train: bool = False) -> bool:
    """Whether a value may be computed with `start`, element by element."""
    is_allowed = may_train or not (value.requires_grad or start.requires_grad)
    return runs_with(value, start) and is_allowed and same_shape(value.shape, start.shape)


def _only_user(value: Value) -> Value | None:
    user = value.only_user
    return user if user and _continues(user, value) and user.dtype == value.dtype else None


def uncast(bias: Value, user: Value) -> Value:
    """The float32 vector that autocast has narrowed for `user`, or else `bias`."""
    by_autocast = is_cast(bias) and bias.step is user.step
    return bias.args[0] if by_autocast and bias.args[0].dtype == torch.float32 else bias


def _vector(value: Value) -> Call:
    return Call.of(value).reshape(-1).float()


def _fold(stage: Stage, user: Value, channels: int, assumed: Assumptions) -> bool:
    if user.name == "frozen_batch_norm" and user["input"] is stage.end:
        # After a factor, its mean would be a shift between two factors.
        if stage.has_factor or isinstance(user["eps"], Value):
            return False
        stage.normalise(_vector(user["running_mean"]), _vector(user["running_var"]), user["eps"])
        if user["weight"]:
            stage.multiply(_vector(user["weight"]))
        if user["bias"]:
            stage.add(_vector(user["bias"]))
        return True
    if user.name not in ("add", "sub", "mul") or len(user.inputs) != 2:
        return False
    first, second = user.inputs
    other = second if first is stage.end else first
    if not _is_per_channel(other, channels, assumed) or other.device != user.device:
        return False
    if user.name == "mul":
        if not stage.takes_factor:
            return False
        stage.multiply(_vector(other))
        return True
    alpha = plain_number(user["alpha"])
    if alpha is None or (other is first and (user.name == "sub" or alpha != 1)):
        return False
    stage.add(_vector(other) * (-alpha if user.name == "sub" else alpha))
    return True


def _is_per_channel(value: Value, channels: int, assumed: Assumptions) -> bool:
    if value.ndim < 3 or not value.dtype.is_floating_point or value.dtype == torch.float64:
        return False
    *batch, size, height, width = value.shape
    return all(map(is_one, (*batch, height, width))) and assumed.hold(size == channels)


def _take_activation(stage: Stage, may_train: bool = False) -> None:
    """Extends the stage by the longest pointwise function of its end alone."""
    start, region = stage.end, [stage.end]
    for value in region:  # grows during the loop, each value after its arguments
        for user in value.users:
            known = all(x in region or is_constant(x) for x in user.inputs)
            if (
                known
                and user not in region
                and is_pointwise(user)
                and _continues(user, start, may_train)
            ):
                region += [user] * (len(region) < MOST_PARTS)
    for end in reversed(region[1:]):
        if (end.dtype, end.requires_grad) == (start.dtype, start.requires_grad) and (
            lifted := _formula(start, end)
        ):
            formula, parts = lifted
            if not any(
                x.use_outside(parts) for x in (start, *parts) if x in region and x is not end
            ):
                stage.activation = formula
                stage.extend(end, *parts)
                return


def is_constant(value: Value) -> bool:
    return fill_of(Load.whole(value).resolved().value) is not None


def _formula(start: Value, end: Value) -> tuple[str, set[Value]] | None:
    lifter = Lifter(lambda load: load.value is not start)
    term = lifter.term(Load.whole(end))
    if leaves(term) != [Load.whole(start)]:
        return None
    formula = replace_leaves(term, lambda _: leaf(ELEMENT))
    try:
        check_size(formula)
        gradients(formula, (0,) * start.requires_grad)
    except FormulaError:
        return None
    return unparse(formula), lifter.entered
