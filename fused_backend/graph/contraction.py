"""One form for the many spellings of a sum of products, and for the scalars around it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fused_backend.graph.call import Call, scalar_tensor
from fused_backend.graph.sizes import Size, is_one
from fused_backend.graph.trace import Value
from fused_backend.graph.values import fill_of, is_cast, plain_number, reduced_dims
from fused_backend.graph.views import INNER, Axis, Load


@dataclass(frozen=True)
class Scalar:
    """A scalar factor: `number`, times a 0-d float32 `tensor` if there is one.

    Several factors are multiplied with each other before they are applied, so their product must
    fit into float32.
    """

    number: float = 1.0
    tensor: Call | None = None
    trained: bool = field(default=False, compare=False)
    # True if the factor comes from one of the program's tensors. A Python number that changes
    # between calls is assumed to be finite.
    may_be_infinite: bool = field(default=False, compare=False)

    @staticmethod
    def of(x: Any, user: Value) -> "Scalar | None":
        """Returns `x`, an argument of `user`, as a `Scalar`, or None if it is not one number."""
        if not isinstance(x, Value):
            if (number := plain_number(x)) is not None:
                return Scalar(float(number))
            symbolic = isinstance(x, torch.SymInt | torch.SymFloat)
            return Scalar(1.0, scalar_tensor(x, user.device)) if symbolic else None
        if (number := fill_of(x)) is not None:
            return Scalar(float(number))
        load = Load.whole(x).resolved()
        if load.axes or x.dtype.is_complex:
            return None
        load = replace(load, detached=load.detached or user.cuts(x))
        tensor, trained = load.arranged([]), load.value.requires_grad and not load.detached
        if x.device != user.device:
            tensor = scalar_tensor(tensor, user.device)
        return Scalar(1.0, tensor.to(torch.float32), trained, may_be_infinite=True)

    def __mul__(self, other: "Scalar") -> "Scalar":
        both = self.tensor * other.tensor if self.tensor and other.tensor else None
        return Scalar(
            self.number * other.number,
            both or self.tensor or other.tensor,
            self.trained or other.trained,
            self.may_be_infinite or other.may_be_infinite,
        )

    def inverse(self) -> "Scalar | None":
        if not self.number:
            return None
        # The gradient of a reciprocal contains its square, which can overflow float32.
        wide = self.tensor.double() if self.tensor and self.trained else self.tensor
        return replace(self, number=1 / self.number, tensor=wide and wide.reciprocal().float())

    def times(self, tensor: Call) -> Call:
        return (tensor * self.tensor if self.tensor else tensor) * self.number


def scaling(value: Value) -> tuple[Value, Scalar] | None:
    """Returns `(tensor, scalar)` if `value` is a tensor times a scalar."""
    if value.name == "neg":
        return value.args[0], Scalar(-1.0)
    if value.name not in ("mul", "div") or value.get("rounding_mode"):
        return None
    orders = [value.args[:2]] if value.name == "div" else [value.args[:2], value.args[1::-1]]
    for tensor, other in orders:
        scalar = Scalar.of(other, value) if isinstance(tensor, Value) else None
        if scalar and value.name == "div":
            scalar = scalar.inverse()
        if scalar and tensor.numel_hint == value.numel_hint and abs(scalar.number) < float("inf"):
            return tensor, scalar
    return None


@dataclass(frozen=True)
class Operand:
    """The elements of `load`, after some casts."""

    load: Load
    casts: tuple[torch.dtype, ...] = ()

    @property
    def axes(self) -> list[Axis]:
        return [axis for axis in self.load.axes if axis != INNER]

    def arranged(self, axes: list[Axis | None]) -> Call:
        tensor = self.load.arranged(axes)
        for dtype in self.casts:
            tensor = tensor.to(dtype)
        return tensor


@dataclass(frozen=True)
class Contraction:
    """`scalar * (left * right).sum(INNER) + beta * bias`. `Axis(d)` is the result's dimension d."""

    left: Operand
    right: Operand
    length: Size
    dtype: torch.dtype
    scalar: Scalar = Scalar()
    bias: Load | None = None
    beta: float = 1.0
    cosine_eps: float | None = None  # if set, the operands are normalised first
    is_distance: bool = False  # the result is the Euclidean distance that follows from the sum

    def factored(self) -> "Contraction":
        """Moves the operands' scalar factors into `scalar`, so that spellings compare equal.

        Use the result only for comparing. Computed in this form, the product could overflow, since
        the factors may be what keeps it in range.
        """
        if self.cosine_eps is not None or self.is_distance:
            return self
        (left, left_scalar), (right, right_scalar) = map(_unscaled, (self.left, self.right))
        scalar = self.scalar * left_scalar * right_scalar
        return replace(self, left=left, right=right, scalar=scalar)


def contraction(value: Value, takes_mv: bool = False) -> Contraction | None:
    """Returns `value` as a `Contraction`, or None if it is not one.

    This recognises `mm`, `bmm`, `addmm` and the sum of an elementwise product, into which `linear`
    and `einsum` decompose. It also recognises `cosine_similarity`, a `cdist` that torch computes by
    a GEMM, and `mv` if `takes_mv` is set.
    """
    whole, bias, alpha, beta, dtype = Load.whole(value), None, 1.0, 1.0, value.dtype
    if value.name in ("mm", "bmm", "addmm"):
        *batch, row, column = whole.index
        first, second = value.args[value.name == "addmm" :][:2]
        sides = whole.into(first, (*batch, row, INNER)), whole.into(second, (*batch, INNER, column))
        length, dtype = first.shape[-1], first.dtype
        if value.name == "addmm":
            bias = whole.broadcast(value["self"]).resolved()
            numbers = value["alpha"], value["beta"]
            if None in map(plain_number, numbers) or 0 in numbers:
                return None  # A factor of zero also drops the NaNs of its term.
            alpha, beta = map(float, numbers)
    elif value.name == "mv" and takes_mv:
        matrix, vector = value.args
        sides = whole.into(vector, (INNER,)), whole.into(matrix, (*whole.index, INNER))
        length = vector.shape[0]
    elif value.name == "_euclidean_dist":
        sides, length = whole.cdist_sides(INNER), value.args[0].shape[-1]
    elif value.name == "sum" and value.args[0].name == "mul" and len(reduced_dims(value)) == 1:
        terms, (dim,) = value.args[0], reduced_dims(value)
        if len(terms.inputs) != 2:
            return None
        index = (*whole.index[:dim], INNER, *whole.index[dim + bool(value.get("keepdim")) :])
        term = whole.into(terms, index)
        sides = term.broadcast(terms.args[0]), term.broadcast(terms.args[1])
        length, dtype = terms.shape[dim], terms.dtype
    else:
        return _cosine(value) if value.name == "cosine_similarity" else None
    left, right = (_uncast(side, (dtype,)) for side in sides)
    if not is_one(length) and any(INNER not in side.load.axes for side in (left, right)):
        return None
    found = Contraction(left, right, length, dtype, Scalar(alpha), bias, beta)
    return replace(found, is_distance=value.name == "_euclidean_dist")


def _cosine(value: Value) -> Contraction | None:
    whole, dim = Load.whole(value), value["dim"] % (value.ndim + 1)
    index = (*whole.index[:dim], INNER, *whole.index[dim:])
    left, right = (whole.into(x, index[len(index) - x.ndim :]) for x in (value["x1"], value["x2"]))
    eps = plain_number(value["eps"])
    if eps is None or any(INNER not in x.axes for x in (left, right)):
        return None
    length = left.value.shape[left.index.index(INNER)]
    operands = Operand(left.resolved()), Operand(right.resolved())
    return Contraction(*operands, length, value.dtype, cosine_eps=eps)


def _uncast(load: Load, casts: tuple[torch.dtype, ...]) -> Operand:
    """Returns `load` followed by `casts`, traced back through the views and casts that made it."""
    load = load.resolved()
    while is_cast(load.value) and load.value.args[0].dtype.is_floating_point:
        if _adds_gradients_before_rounding(load.value):
            break
        casts, load = (load.value.dtype, *casts), load.broadcast(load.value.args[0]).resolved()
    steps = zip((load.value.dtype, *casts), casts, strict=False)
    return Operand(load, tuple(after for before, after in steps if after != before))


def _adds_gradients_before_rounding(cast: Value) -> bool:
    """Whether the cast widens, and has several uses whose gradients eager adds in the wider dtype.

    If a use had a cast of its own, its gradient would be rounded before it cancels with the others.
    """
    widens = cast.trained and cast.dtype.itemsize > cast.args[0].dtype.itemsize
    last = cast
    while (view := last.only_user) and view.storage is cast.storage:
        last = view
    return widens and not last.only_user


def _unscaled(operand: Operand) -> tuple[Operand, Scalar]:
    scalar = Scalar()
    while not operand.load.detached and (scaled := scaling(operand.load.value)):
        source = operand.load.broadcast(scaled[0])
        inner = _uncast(source, (operand.load.value.dtype, *operand.casts))
        keeps_axes = sorted(inner.load.axes) == sorted(operand.load.axes)
        if not (scaled[0].dtype.is_floating_point and scaled[1].number and keeps_axes):
            break
        operand, scalar = inner, scalar * scaled[1]
    return operand, scalar
