"""Reads the formula of one element of a value, back through pointwise ops and views."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fused_backend._torch import size_hint
from fused_backend.formula.aten import RULES, convert
from fused_backend.formula.bounds import CLAMPS, with_scalar_bounds
from fused_backend.formula.expr import (
    MAX_OPERATIONS,
    Expr,
    FormulaError,
    as_bool,
    as_number,
    call,
    const,
    leaf,
    leaves,
)
from fused_backend.graph.call import Call, scalar_tensor
from fused_backend.graph.sizes import Assumptions
from fused_backend.graph.trace import Value
from fused_backend.graph.values import (
    converts_its_terms,
    fill_of,
    is_cast,
    plain_number,
    reduced_dims,
    rounded,
    selecting_mask,
)
from fused_backend.graph.views import INNER, Axis, Load, holds_coordinates
from fused_backend.ops._checks import FLOATS

_MAX_DEPTH = 100
_MAX_TERMS = 2 * MAX_OPERATIONS  # the most loads that one `Lifter` visits, views included
_MAX_UNROLLED = 3  # the longest reduction that is unrolled, such as one over the sides of a box
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_TAKE_SYMBOLS = ("add", "sub", "rsub", "mul", "div", *_COMPARISONS, *CLAMPS)
_COMPUTED = (*FLOATS, torch.bool)
_UNTAGGED = ("log_sigmoid_forward", "softshrink", "hardshrink", "threshold", "celu", "floor_divide")


@dataclass(frozen=True)
class Symbol:
    """A Python number that may change from call to call. It enters a formula as a 0-d tensor."""

    tensor: Call


def is_pointwise(value: Value) -> bool:
    """Whether a formula can compute each element of `value` from those of its arguments."""
    if value.dtype not in _COMPUTED or not (value.name in RULES or is_cast(value)):
        return False
    dtypes = [x.dtype for x in value.inputs]
    if value.name.startswith("bitwise_") or value.dtype == torch.bool:
        # Integers are compared and combined as integers.
        return all(dtype in _COMPUTED for dtype in dtypes)
    return not any(dtype.is_complex for dtype in dtypes)


def lacking_function(value: Value) -> str | None:
    """Why a pointwise op on floats cannot be part of a formula, if it cannot."""
    tagged = value.op is not None and torch.Tag.pointwise in value.op.tags
    computes = (tagged or value.name in _UNTAGGED) and value.name != "clone"
    if not computes or value.dtype not in FLOATS:
        return None
    if value.get("rounding_mode"):
        return "formulas have no rounded division"
    if value.name in RULES:
        return None
    return f"formulas have no {value.name.strip('_').removesuffix('_forward')}"


def pointwise_term(
    value: Value, term_of: Callable[[Value], Expr], changing: Callable[[Any], Expr]
) -> Expr:
    """Returns the formula of `value`, whose op must be in `RULES`.

    `term_of` gives the formula of a tensor argument, and `changing` gives that of a Python number
    that changes between calls.
    """

    def read(x: Any) -> Any:
        if isinstance(x, Value):
            term = term_of(x)
            # torch treats a clamp's bound differently if it is a tensor and not a number. The
            # `detach` keeps that difference in the formula.
            held = term.op == "const" and value.name.startswith("clamp")
            return call("detach", term) if held else term
        if isinstance(x, complex):
            raise FormulaError(f"{value.name} has a complex argument")
        if _is_symbol(x):
            if value.name not in _TAKE_SYMBOLS:
                raise FormulaError(f"{value.name} has a symbolic argument")
            return changing(x)
        return plain_number(x) if isinstance(x, torch.SymInt | torch.SymFloat) else x

    args, kwargs = [*map(read, value.args)], {name: read(x) for name, x in value.kwargs.items()}
    if value.name in _COMPARISONS and isinstance(args[1], int | float):  # in the tensor's dtype
        args[1] = rounded(args[1], value.args[0].dtype)
    if value.name in _COMPARISONS and len(value.inputs) == 2:
        args[:2] = _promoted(value.inputs, args[:2])
    has_symbol = any(map(_is_symbol, (*value.args, *value.kwargs.values())))
    if has_symbol and value.name in _COMPARISONS and value.args[0].dtype.is_floating_point:
        args[1] = convert(args[1], torch.float32, value.args[0].dtype)
    term = RULES[value.name](*args, **kwargs)
    if has_symbol and value.name in CLAMPS:
        term = with_scalar_bounds(term)
    return as_bool(term) if value.dtype == torch.bool else as_number(term)


def _promoted(tensors: list[Value], terms: list[Expr]) -> list[Expr]:
    """Converts both sides of a comparison to their common dtype, by torch's promotion rules.

    In particular, a 0-d tensor takes the dtype of the other one.
    """
    dtype = torch.result_type(
        *(torch.empty((1,)[: x.ndim], dtype=x.dtype, device="meta") for x in tensors)
    )
    if not dtype.is_floating_point:
        return terms
    return [convert(term, x.dtype, dtype) for x, term in zip(tensors, terms, strict=True)]


class Lifter:
    """Builds the formula (`Expr`) of an element, by following the ops that compute it.

    The leaves are `Load`s of the values whose op a formula cannot express, or which `may_enter`
    rejects.
    """

    def __init__(self, may_enter: Callable[[Load], bool] = lambda load: True) -> None:
        self.assumptions = Assumptions()
        self.entered: set[Value] = set()
        self.is_exhausted = False  # it passed `_MAX_TERMS`, so all further loads became leaves
        self._may_enter = may_enter
        self._terms: dict[Load, Expr] = {}
        self._depth = 0
        self._selections: dict[Axis, Load] = {}  # the axis of `x[mask]`, and the mask's element

    def term(self, load: Load) -> Expr:
        if load.detached:
            term = self.term(replace(load, detached=False))
            return term if term.op == "const" else call("detach", term)
        if load not in self._terms:
            self._terms[load] = self._enter(load) or self._leaf(load)
        return self._terms[load]

    def _leaf(self, load: Load) -> Expr:
        return as_bool(leaf(load)) if load.value.dtype == torch.bool else leaf(load)

    def _enter(self, load: Load) -> Expr | None:
        if len(self._terms) > _MAX_TERMS:
            self.is_exhausted = True
        if self.is_exhausted or self._depth >= _MAX_DEPTH or not self._may_enter(load):
            return None
        self._depth += 1
        try:
            term = self._expand(load)
        except FormulaError:
            term = None
        self._depth -= 1
        if term is not None:
            self.entered.add(load.value)
        return term

    def _expand(self, load: Load) -> Expr | None:
        value = load.value
        if (fill := fill_of(value)) is not None:
            return as_bool(fill) if value.dtype == torch.bool else const(fill)
        if source := load.through_view(self.assumptions):
            return self.term(source)
        if is_pointwise(value):
            return self._pointwise(load)
        if value.dtype not in _COMPUTED:
            return None
        if value.name in ("cat", "stack"):
            return self._piece(load)
        if value.name in ("index", "index_put") and (mask := selecting_mask(value)):
            expand = self._selected if value.name == "index" else self._assigned
            return expand(load, mask)
        return self._unrolled(load) if value.name in ("sum", "prod", "mean") else None

    def _pointwise(self, load: Load) -> Expr:
        value = load.value
        if not is_cast(value):
            return pointwise_term(
                value,
                lambda x: self.term(load.broadcast(x)),
                lambda x: leaf(Symbol(scalar_tensor(x, value.device))),
            )
        term, source = self.term(load.broadcast(value.args[0])), value.args[0].dtype
        if term.args and source in FLOATS and not term.op.startswith("round_"):
            # An explicit cast also rounds its input to the input's dtype.
            term = convert(term, torch.float32, source)
        return convert(term, source, value.dtype)

    def _piece(self, load: Load) -> Expr | None:
        """Follows a constant index into the argument of `cat` or `stack` that holds the element."""
        dim = load.value["dim"] % load.value.ndim
        before, position, after = load.index[:dim], load.index[dim], load.index[dim + 1 :]
        if isinstance(position, Axis):
            return None
        if load.value.name == "stack":
            return self.term(load.into(load.value["tensors"][position], (*before, *after)))
        for piece in load.value["tensors"]:
            if piece.ndim != load.value.ndim or not _can_pin(piece, dim):
                return None
            if position < (size := self.assumptions.pin(piece.shape[dim])):
                return self.term(load.into(piece, (*before, position, *after)))
            position -= size
        return None

    def _assigned(self, load: Load, mask: Value) -> Expr | None:
        """Reads `x[mask] = values`, where `values` is computed from selections by the same mask."""
        value, axis = load.value, Axis(INNER.number - 1 - len(self._selections))
        self._selections[axis] = load.into(mask, load.index[: mask.ndim])
        index, values = (axis, *load.index[mask.ndim :]), value["values"]
        if value["accumulate"] or values.ndim > len(index):
            return None
        term = self.term(load.into(values, index[len(index) - values.ndim :]))
        if any(isinstance(x, Load) and axis in x.index for x in leaves(term)):
            return None
        others = self.term(load.into(value["self"], load.index))
        return call("where", self.term(self._selections[axis]), term, others)

    def _selected(self, load: Load, mask: Value) -> Expr | None:
        """Reads `x[mask]` inside the values of an assignment by the same mask.

        The formula is evaluated for unselected elements too. The `where` stops a NaN in their
        gradient from reaching `x`.
        """
        chosen = self._selections.get(load.index[0]) if isinstance(load.index[0], Axis) else None
        if chosen is None or chosen.value is not mask:
            return None
        element = self.term(load.into(load.value["self"], chosen.index + load.index[1:]))
        return call("where", self.term(chosen), element, 1)

    def _unrolled(self, load: Load) -> Expr | None:
        value, source = load.value, load.value.args[0]
        dims = reduced_dims(value)
        if len(dims) != 1 or not 0 < size_hint(source.shape[dims[0]]) <= _MAX_UNROLLED:
            return None
        if source.ndim == 1 and load.value.ndim == 0:
            return None  # this is a total over a small batch, whose size will change
        (dim,) = dims
        if not _can_pin(source, dim) or converts_its_terms(value):
            return None
        before, after = load.index[:dim], load.index[dim + bool(value.get("keepdim")) :]
        size = self.assumptions.pin(source.shape[dim])
        terms = [as_number(self.term(load.into(source, (*before, i, *after)))) for i in range(size)]
        total = functools.reduce(Expr.__mul__ if value.name == "prod" else Expr.__add__, terms)
        return total / size if value.name == "mean" else total


def _is_symbol(x: Any) -> bool:
    return isinstance(x, torch.SymInt | torch.SymFloat) and plain_number(x) is None


def _can_pin(value: Value, dim: int) -> bool:
    return isinstance(value.shape[dim], int) or holds_coordinates(value, dim)
