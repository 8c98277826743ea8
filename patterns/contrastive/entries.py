"""Reads the formula of one entry of a value, back to the products that it comes from."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from fused_backend.formula.aten import RULES, convert
from fused_backend.formula.expr import Expr, FormulaError, as_bool, as_number, call, const, leaf
from fused_backend.formula.simplify import simplified
from fused_backend.graph.call import Call, scalar_tensor
from fused_backend.graph.lift import lacking_function, pointwise_term
from fused_backend.graph.sizes import is_one, product, without_ones
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_cast, plain_number, rounded
from fused_backend.graph.views import is_rearrangement
from fused_backend.ops._checks import FLOATS
from fused_backend.patterns.contrastive.constants import constant, counts_up
from fused_backend.patterns.contrastive.elementwise import ELEMENTWISE_LOSSES, is_unreduced_loss
from fused_backend.patterns.contrastive.frames import Frame, Retry
from fused_backend.patterns.contrastive.products import Reach, is_over_a_stack
from fused_backend.patterns.contrastive.structure import READERS, chosen_by, equal_integers
from fused_backend.patterns.contrastive.terms import (
    NO_SUCH_STEP,
    NORMALISED_ACROSS,
    Given,
    Refused,
    column_index,
    detached,
    is_trained,
    positions,
    row_index,
    size_term,
    undetached,
)

if TYPE_CHECKING:
    from fused_backend.patterns.contrastive.reducer import Reducer

_MAX_DEPTH = 80
# The limit on reads for one formula. Views can make one value be read in many different frames.
_MOST_READS = 2000
_LARGEST_EXACT = 2**53  # constants are doubles, which hold integers exactly up to here
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_COMPARISONS: dict[str, Callable[..., Expr]] = {
    "eq": equal_integers,
    "ne": lambda x, y: call("logical_not", equal_integers(x, y)),
    "lt": lambda x, y: call("int_lt", x, y),
    "gt": lambda x, y: call("int_lt", y, x),
    "le": lambda x, y: call("logical_not", call("int_lt", y, x)),
    "ge": lambda x, y: call("logical_not", call("int_lt", x, y)),
}
# Integer arithmetic is read only for int64, because narrower dtypes would wrap around earlier.
_ON_INT64: dict[str, Callable[..., Expr]] = {
    "add": lambda x, y, alpha=1: call("int_add", x, call("int_mul", y, alpha)),
    "sub": lambda x, y, alpha=1: call("int_sub", x, call("int_mul", y, alpha)),
    "rsub": lambda x, y, alpha=1: call("int_sub", y, call("int_mul", x, alpha)),
    "mul": functools.partial(call, "int_mul"),
    "neg": functools.partial(call, "int_sub", 0),
    "abs": functools.partial(call, "int_abs"),
    "where": functools.partial(call, "int_where"),
}


class Entries:
    """Reads values into formulas, and caches the result for each value and frame.

    A value that cannot be read becomes a leaf, unless it is a matrix computed from the scores,
    which raises `Refused`. `entered` collects the values that were expanded into formulas.
    """

    def __init__(self, reach: Reach, reducer: "Reducer") -> None:
        self.reach, self.reducer, self.entered = reach, reducer, set[Value]()
        # The formula of each matrix from whose rows the program removes a column.
        self.before_cuts = set[Expr]()
        self._terms: dict[Hashable, Expr | Refused] = {}
        self._depth = self._reads = 0

    def term(self, value: Value, frame: Frame) -> Expr:
        if frame.columns and is_one(value.shape[frame.dim]):
            frame = Frame(frame.rows)
        if value not in self.reach and not without_ones(frame.row_shape(value)):
            frame = replace(frame, rows=None)
        if (key := (value, frame.key)) not in self._terms:
            self._reads = self._reads + 1 if self._depth else 0
            self._depth += 1
            try:
                term = self._read(value, frame)
                self._terms[key] = (
                    detached(term) if not value.requires_grad and is_trained(term) else term
                )
            except Refused as refusal:
                refusal.value = refusal.value or value
                self._terms[key] = refusal
            finally:
                self._depth -= 1
        if isinstance(found := self._terms[key], Refused):
            raise found.with_traceback(None)
        return found

    def argument(self, user: Value, value: Value, frame: Frame) -> Expr:
        """The formula of `value` as an argument of `user`.

        If `user` requires no grad, an outermost `detach` is dropped here and put back around
        `user`'s own formula. A formula therefore has the same subexpressions under `no_grad`.
        """
        term = self.term(value, frame)
        return term if user.requires_grad else undetached(term)

    def broadcast(self, user: Value, x: Any, frame: Frame) -> Expr:
        """The formula of a pointwise op's argument, which may be a tensor or a Python number."""
        if isinstance(x, Value):
            return self.argument(user, x, frame.behind_broadcast(user, x))
        if (number := plain_number(x)) is not None:
            return const(rounded(number, user.dtype))
        return self._changing(x)

    def position(self, value: Value, frame: Frame, along_rows: bool) -> Expr:
        """The index of an entry's row in `value`, or that of its column."""
        side, device = frame.rows if along_rows else frame.columns, self.reach.device
        if side is None:
            return const(0)
        if side.start is None:
            side.refuse_if_cut()
            whole = product(frame.row_shape(value)) if along_rows else value.shape[frame.dim]
            indices = side.of(positions(whole, device))
            return leaf(Given("r" if along_rows else "c", indices, torch.int64))
        index = (row_index if along_rows else column_index)(side.length, device)
        if side.skipped:
            index = call("int_sub", index, call("int_lt", side.skipped, index))
        return simplified(call("int_add", index, size_term(side.start, device)))

    def _read(self, value: Value, frame: Frame) -> Expr:
        number, is_matrix = constant(value), bool(frame.rows and frame.columns)
        if number is not None and not (value.dtype in INTEGERS and abs(number) > _LARGEST_EXACT):
            return as_bool(number) if value.dtype == torch.bool else const(number)
        if counts_up(value) and not is_matrix:
            return self.position(value, frame, along_rows=frame.columns is None)
        if is_matrix or (frame.rows and value in self.reach):
            try:
                term = self._expand(value, frame)
            except Refused:
                if is_matrix and value in self.reach.matrices:
                    raise
            except Retry:
                if value in self.reach:
                    raise
            else:
                self.entered.add(value)
                return term
        return self._leaf(value, frame)

    def _leaf(self, value: Value, frame: Frame) -> Expr:
        rows, columns = frame.rows if without_ones(frame.row_shape(value)) else None, frame.columns
        if value.dtype not in (*FLOATS, *INTEGERS, torch.bool):
            raise Refused(f"the kernels do not compute in {value.dtype}")
        if columns:
            columns.refuse_if_cut()
        if columns and self.reach.follows_extreme(value):
            raise Refused(NORMALISED_ACROSS)
        tensor, device = Call.of(value), self.reach.device
        if rows and columns:
            tensor = tensor.movedim(frame.dim, -1).flatten(0, -2)
            tensor = rows.of(tensor, product(frame.row_shape(value)), 2)
            role, tensor = "t", columns.of(tensor.t()).t()
        elif side := rows or columns:
            role, tensor = "r" if rows else "c", side.of(tensor.reshape(-1), product(value.shape))
        else:
            role, tensor = "s", tensor.reshape(())
        # A scalar on another device is multiplied by a one on ours, since a copy would sync.
        if value.device != device:
            tensor = tensor.to(device) if role != "s" else tensor * _one(value.dtype, device)
        term = leaf(Given(role, tensor, value.dtype, value.requires_grad))
        return as_bool(term) if value.dtype == torch.bool else term

    def _changing(self, number: Any) -> Expr:
        """The leaf for a Python number that may change between calls."""
        if isinstance(number, torch.SymInt):
            return size_term(number, self.reach.device)
        return leaf(Given("s", scalar_tensor(number, self.reach.device), is_number=True))

    def _expand(self, value: Value, frame: Frame) -> Expr:
        if self._depth > _MAX_DEPTH or self._reads > _MOST_READS:
            raise Refused("their formula has too many steps")
        if self.reducer.may_search(value):
            raise Refused("a search is a pass of its own")
        if frame.rows and not frame.columns and self.reducer.may_reduce(value):
            try:
                return self.reducer.by_row(value, frame.rows)
            except Refused:
                if not is_rearrangement(value):
                    raise
        if value in self.reach.products:
            return self._product(value, frame)
        if frame.columns and (term := READERS.get(value.name, lambda *_: None)(self, value, frame)):
            return term
        if is_rearrangement(value):
            return self.argument(value, value.args[0], frame.behind_view(value))
        if value.name == "cat":
            return self.argument(value, *frame.piece_of(value))
        if is_over_a_stack(value):
            terms = [self.argument(value, x, frame) for x in value.args[0]["tensors"]]
            combine = functools.partial(call, "logaddexp" if value.name == "logsumexp" else "add")
            total = functools.reduce(combine, terms)
            return total / len(terms) if value.name == "mean" else total
        try:
            return self._pointwise(value, frame)
        except FormulaError as error:
            raise Refused(str(error)) from None

    def _product(self, value: Value, frame: Frame) -> Expr:
        found, term = self.reach.products[value], leaf(self.reach.score(value, frame))
        if found.is_distance:
            return _distance(term, value.requires_grad)
        term = simplified(term * found.scalar.number)
        if found.bias is None:
            return term
        return term + simplified(self.broadcast(value, value["self"], frame) * found.beta)

    def _pointwise(self, value: Value, frame: Frame) -> Expr:
        dtypes = {x.dtype for x in value.inputs}
        if other := next(iter((dtypes | {value.dtype}) - {*FLOATS, *INTEGERS, torch.bool}), None):
            raise Refused(f"the kernels do not compute in {other}")

        def term_of(x: Any) -> Expr:
            return self.broadcast(value, x, frame)

        if is_unreduced_loss(value):
            return ELEMENTWISE_LOSSES[value.name](value, lambda name: term_of(value[name]))
        if is_cast(value):
            return self._cast(value, term_of(value.args[0]))
        are_integers = dtypes.isdisjoint(FLOATS) and not dtypes <= {torch.bool}
        has_float = any(isinstance(x, float | torch.SymFloat) for x in value.args)
        if value.dtype in INTEGERS or (
            are_integers and not has_float and value.name in _COMPARISONS
        ):
            rules = _ON_INT64 if value.dtype == torch.int64 else _COMPARISONS
            if value.name not in rules or not _holds_its_arguments(value):
                raise Refused("formulas have no such step on integers")
            return simplified(rules[value.name](*map(term_of, value.args), **value.kwargs))
        if value.name not in RULES or value.output:
            raise Refused(lacking_function(value) or NO_SUCH_STEP)
        if value.name == "masked_fill":
            mask, filler, entries = (term_of(value[x]) for x in ("mask", "value", "self"))
            return chosen_by(value, mask, filler, entries)
        return pointwise_term(value, term_of, self._changing)

    def _cast(self, value: Value, term: Expr) -> Expr:
        """The formula of a cast. Casting scores to their operands' dtype does not round them, and
        they stay in float32. Any other cast is assumed to be meant to round.
        """
        source = value.args[0].dtype
        if value.dtype in INTEGERS:
            if source != torch.bool and not (source in INTEGERS and value.dtype == torch.int64):
                raise Refused("formulas have no cast to integers")
            return as_number(term)
        keeps_precision = value in self.reach and value.dtype in self.reach.dtypes
        return convert(term, source, torch.float32 if keeps_precision else value.dtype)


def _distance(score: Expr, has_gradient: bool) -> Expr:
    """The Euclidean distance as `sqrt(|a|^2 + |b|^2 - 2 <a, b>)`, as `torch.cdist` computes it.

    A distance of zero passes no gradient on.
    """
    z = score.payload
    if z.per_query:
        raise Refused("distances can only be taken between all pairs")
    a, b = (
        leaf(Given(role, rows.float().square().sum(1), trained=trains))
        for role, rows, trains in zip("rc", z.tensors, z.trains, strict=True)
    )
    square = score * -2 + a + b
    if not has_gradient:
        return call("sqrt", call("clamp_min", square, 0))
    is_zero = call("le", square, 0)
    return call("where", is_zero, 0, call("sqrt", call("where", is_zero, 1, square)))


def _holds_its_arguments(value: Value) -> bool:
    """Whether an integer op sees each argument's value unchanged.

    A scalar argument is converted to the tensor argument's dtype, in which it may wrap around.
    """
    dtypes = [x.dtype for x in value.inputs if x.ndim] or [x.dtype for x in value.inputs]
    dtype = functools.reduce(torch.promote_types, dtypes)
    if dtype in (torch.int64, torch.bool):
        return all(abs(x) <= _LARGEST_EXACT for x in value.args if isinstance(x, int))
    limits = torch.iinfo(dtype)
    fit = (
        x.dtype in dtypes
        if isinstance(x, Value)
        else isinstance(x, int) and limits.min <= x <= limits.max
        for x in value.args
    )
    return all(fit)


def _one(dtype: torch.dtype, device: torch.device) -> Call:
    return Call(torch.ones, (), dtype=dtype, device=device)
