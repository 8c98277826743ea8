"""Scalar expressions. They are interned, so a common subexpression is one object, computed once."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fused_backend.formula.grammar import FUNCTIONS, POINTWISE, Function

# Bounds the time that analysis and nvcc take. CIoU on centre-size boxes has about 90 operations.
MAX_OPERATIONS = 400
TOO_LONG = f"the formula has too many operations; the limit is {MAX_OPERATIONS}"


class FormulaError(ValueError):
    """The formula grammar cannot express what was asked for."""


class Input(NamedTuple):
    """An input of a formula: `x1` is an element of operand 1, and `x1[2]` is its `lane` 2.

    A lane is an index into the operand's last dimension.
    """

    operand: int
    lane: int | None = None


class Expr:
    """A call of a grammar function, or a "const" or "leaf" that holds a `payload`."""

    __slots__ = ("__weakref__", "args", "op", "payload")
    _interned: ClassVar["weakref.WeakValueDictionary[Hashable, Expr]"] = (
        weakref.WeakValueDictionary()
    )
    op: str
    args: tuple["Expr", ...]
    payload: Any

    def __new__(cls, op: str, args: tuple["Expr", ...] = (), payload: Hashable = None) -> "Expr":
        # Constants are compared by repr, which tells -0.0 from 0.0 and makes NaN equal itself.
        key = (op, tuple(map(id, args)), repr(payload) if op == "const" else payload)
        if (expr := cls._interned.get(key)) is None:
            expr = cls._interned[key] = object.__new__(cls)
            expr.op, expr.args, expr.payload = op, args, payload
        return expr

    @property
    def is_bool(self) -> bool:
        return self.op in POINTWISE and POINTWISE[self.op].is_bool

    def __add__(self, other: "Expr | float") -> "Expr":
        return call("add", self, other)

    def __radd__(self, other: float) -> "Expr":
        return call("add", other, self)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return call("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return call("sub", other, self)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return call("mul", self, other)

    def __rmul__(self, other: float) -> "Expr":
        return call("mul", other, self)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return call("div", self, other)


def const(value: float) -> Expr:
    return Expr("const", payload=float(value))


def leaf(payload: Hashable) -> Expr:
    return Expr("leaf", payload=payload)


UPSTREAM = Input(-1)  # stands for the upstream gradient in the formula of a gradient


def as_number(x: Expr | float) -> Expr:
    if not isinstance(x, Expr):
        return const(x)
    return Expr("where", (x, const(1), const(0))) if x.is_bool else x


def as_bool(x: Expr | float) -> Expr:
    return x if isinstance(x, Expr) and x.is_bool else call("ne", x, 0)


def function_named(name: str, functions: Mapping[str, Function] = FUNCTIONS) -> Function:
    if name not in functions:
        raise FormulaError(f"formulas have no function {name!r}; they have {', '.join(FUNCTIONS)}")
    return functions[name]


def call(name: str, *args: Expr | float) -> Expr:
    """A call of a function. Each argument is converted to a number or a bool, as it requires."""
    takes = function_named(name, POINTWISE).takes
    if len(args) != len(takes):
        raise FormulaError(f"{name} takes {len(takes)} arguments, not {len(args)}")
    typed = [
        as_bool(x) if kind == "b" else as_number(x) for kind, x in zip(takes, args, strict=True)
    ]
    if any(kind == "c" and x.op != "const" for kind, x in zip(takes, typed, strict=True)):
        raise FormulaError(f"{name} takes only constants after its first argument")
    return Expr(name, tuple(typed))


def walk(*roots: Expr, parts: Callable[[Expr], Sequence[Expr]] = lambda x: x.args) -> list[Expr]:
    """Every subexpression of `roots` once, children first. `parts` gives a node's children."""
    order: dict[Expr, None] = {}
    stack = list(reversed(roots))
    while stack:
        if pending := [arg for arg in parts(stack[-1]) if arg not in order]:
            stack.extend(reversed(pending))
        else:
            order[stack.pop()] = None
    return list(order)


def depending_on(roots: Iterable[Expr], parts: Iterable[Expr]) -> set[Expr]:
    """The given `parts`, and every subexpression of `roots` that contains one of them."""
    found = set(parts)
    for expr in walk(*roots):
        if not found.isdisjoint(expr.args):
            found.add(expr)
    return found


def leaves(*roots: Expr) -> list[Any]:
    """The payloads of the leaves, in order of appearance."""
    return [expr.payload for expr in walk(*roots) if expr.op == "leaf"]


def differentiable_leaves(root: Expr) -> set[Any]:
    """The payloads of the leaves that a gradient can reach."""
    reached = {root}
    for expr in reversed(walk(root)):
        if expr in reached and expr.op != "detach" and not expr.is_bool:
            reached.update(expr.args)
    return {expr.payload for expr in reached if expr.op == "leaf"}


def check_size(root: Expr, is_cut_short: bool = False) -> None:
    if is_cut_short or sum(bool(expr.args) for expr in walk(root)) > MAX_OPERATIONS:
        raise FormulaError(TOO_LONG)


def substituted(roots: Sequence[Expr], known: Mapping[Expr, Expr]) -> list[Expr]:
    """`roots`, with each key of `known` replaced by its value. Replacements are not searched."""
    done = dict(known)
    for expr in walk(*roots, parts=lambda x: () if x in known else x.args):
        if expr not in done:
            done[expr] = Expr(expr.op, tuple(done[arg] for arg in expr.args), expr.payload)
    return [done[root] for root in roots]


def replace_leaves(root: Expr, replacement: Callable[[Any], Expr]) -> Expr:
    return substituted([root], {leaf(name): replacement(name) for name in leaves(root)})[0]


def evaluate(
    roots: Iterable[Expr],
    inputs: Mapping[Any, Tensor],
    dtype: torch.dtype,
    functions: Mapping[str, Function] = POINTWISE,
) -> list[Tensor]:
    """The values of `roots` in plain torch ops, given a tensor for each leaf's payload."""
    roots = list(roots)
    device = next((t.device for t in inputs.values()), "cpu")
    values: dict[Expr, Tensor] = {}

    def argument(expr: Expr, kind: str) -> Any:
        if expr.op != "const":
            return values[expr].to({"b": torch.bool, "i": torch.int64}.get(kind, dtype))
        if kind in "sc":
            return expr.payload
        return torch.tensor(
            expr.payload, dtype=torch.int64 if kind == "i" else dtype, device=device
        )

    for expr in walk(*roots):
        if expr.op == "leaf":
            given = inputs[expr.payload]
            values[expr] = given.to(dtype) if given.is_floating_point() else given
        elif expr.op != "const":
            function = functions[expr.op]
            values[expr] = function.torch(*map(argument, expr.args, function.takes))
    return [argument(x, "n") if x.op == "const" else values[x] for x in roots]
