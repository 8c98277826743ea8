"""The ops that reduce a matrix of scores, as formulas of its rows.

Each is read as eager computes it, so that infinities, NaNs and roundings fall as they do there. The
two rules here that save a sweep say why they change nothing.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from fused_backend._torch import depends_on_data, size_hint
from fused_backend.formula.expr import (
    Expr,
    FormulaError,
    as_number,
    call,
    check_size,
    const,
    leaf,
    substituted,
)
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.formula.simplify import FALSE, TRUE, simplified
from fused_backend.graph.call import Call
from fused_backend.graph.composites import REDUCTIONS as LOSS_REDUCTIONS
from fused_backend.graph.sizes import Size, is_one, known, product, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import plain_number, reduced_dims, selecting_mask
from fused_backend.graph.views import Along, At, is_rearrangement, view_map
from fused_backend.ops._library import FLOATS
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.ops.pairs.reductions import picked, reduce
from fused_backend.patterns.contrastive.constants import counts_up
from fused_backend.patterns.contrastive.elementwise import ELEMENTWISE_LOSSES, is_unreduced_loss
from fused_backend.patterns.contrastive.entries import Entries
from fused_backend.patterns.contrastive.frames import Cut, Frame, Side, Split
from fused_backend.patterns.contrastive.products import Reach, is_over_a_stack
from fused_backend.patterns.contrastive.softmax import ExpSum, sum_below_maximum
from fused_backend.patterns.contrastive.structure import marked_column, one_in_each_row, wrapped
from fused_backend.patterns.contrastive.terms import (
    Given,
    Refused,
    column_index,
    detached,
    extent,
    has_reduction,
    outer_parts,
    own_scores,
    scores_among,
    size_term,
)

_MOST_PIECES = 16
_LARGEST_COUNT = 2**24  # of a row's entries, in float32
_Body = Callable[[Frame], Expr]


class Piece(NamedTuple):
    """Some neighbouring columns of a row, and the formula of their entries."""

    side: Side
    columns: Expr
    term: Expr

    def without_skipped(self, filler: float) -> Expr:
        if self.side.skipped is None:
            return self.term
        return call("where", call("int_eq", self.columns, self.side.skipped), filler, self.term)


class Outcome(NamedTuple):
    """A reduction's result: a formula for the rows of each piece that lies above the next."""

    parts: tuple[tuple[Expr, Size], ...]
    is_total: bool = False  # it is the sum over all rows
    finish: Callable[[Call], Call] = lambda rows: rows

    @property
    def terms(self) -> list[Expr]:
        return [term for term, _ in self.parts]


class CrossEntropy(NamedTuple):
    """One with a label for each row and no class weights, of the entries of a single piece."""

    logits: Piece
    labels: Expr
    ignore_index: int
    smoothing: float
    reduction: str


class Reducer:
    def __init__(self, reach: Reach) -> None:
        self.entries, self._reach = Entries(reach, self), reach
        self.losses: dict[Expr, CrossEntropy] = {}  # by the formula of each row's share
        # A diagonal is the same by rows and by columns.
        self.mirrors: dict[Expr, Expr] = {}

    def may_reduce(self, value: Value) -> bool:
        if value.name not in _HANDLERS or is_over_a_stack(value) or is_unreduced_loss(value):
            return False
        takes_two = value.name in (*_LOSSES, *ELEMENTWISE_LOSSES)
        return any(x in self._reach.matrices for x in value.inputs[: 1 + takes_two])

    def by_row(self, value: Value, rows: Side) -> Expr:
        """For a reduction that has one result for each row."""
        return self._first_that_works(value, lambda dim: self._by_row(value, dim, rows))

    def outcome(self, value: Value) -> Outcome:
        if is_rearrangement(value) and value.overwritten_by:
            raise Refused("the part that it takes is written to later")
        found = self._first_that_works(value, lambda dim: self._outcome(value, dim))
        try:
            for term, _ in found.parts:
                check_size(term)
        except FormulaError as error:
            raise Refused(str(error)) from None
        return found

    def exp_sum(self, value: Value, dim: int, rows: Side) -> ExpSum:
        """Of the op's first argument."""
        pieces = self.pieces(value, dim, rows)
        return ExpSum.merged([ExpSum.of(x.columns, x.without_skipped(-math.inf)) for x in pieces])

    def pieces(self, value: Value, dim: int, rows: Side, body: _Body | None = None) -> list[Piece]:
        """Of the op's first argument, or of `body`, which is read in that argument's frames."""
        source, found = value.inputs[0], list[Piece]()
        body = body or functools.partial(self.entries.argument, value, source)
        waiting = [Side(source.shape[dim])]
        while waiting:
            side = waiting.pop(0)
            try:
                term = self._in_one_orientation(body(Frame(rows, side, dim)))
                found.append(Piece(side, column_index(side.length, self._reach.device), term))
            except Cut as cut:
                waiting.insert(0, replace(side, length=cut.width, skipped=cut.skipped))
            except Split as split:
                if split.along_rows:
                    raise
                waiting[:0] = _parts(side, split, len(found) + len(waiting))
        return found

    def row_sum(self, pieces: list[Piece]) -> Expr:
        return functools.reduce(
            Expr.__add__, (_row_sum(x.columns, x.without_skipped(0)) for x in pieces)
        )

    def pick(self, pieces: list[Piece], index: Expr) -> Expr:
        """The outer pieces also take the indices beyond them, which they reject as eager does."""
        result, device = const(0), self._reach.device
        for number, (side, columns, term) in reversed(list(enumerate(pieces))):
            start, size = (size_term(x, device) for x in side.window or (0, side.length))
            tests = [call("int_lt", index, call("int_add", start, size))] * (
                number < len(pieces) - 1
            )
            tests += [call("logical_not", call("int_lt", index, start))] * (number > 0)
            is_here = functools.reduce(functools.partial(call, "logical_and"), tests, as_number(1))
            own = simplified(call("int_where", is_here, call("int_sub", index, start), NO_INDEX))
            if side.skipped:
                is_beyond = call("logical_not", call("int_lt", own, side.skipped))
                own = call("int_add", own, is_beyond)
            found = _pick(columns, term, call("checked_index", own, size_term(side.length, device)))
            result = simplified(call("where", is_here, found, result))
        return result

    def _first_that_works(self, value: Value, attempt: Callable[[int], "Found"]) -> "Found":
        source, refusals = value.inputs[0], list[Refused]()
        if value.dtype == torch.float64:
            raise Refused(f"the kernels do not compute in {value.dtype}")
        for dim in _dimensions(value):
            try:
                if not is_one(source.shape[dim]) and size_hint(source.shape[dim]) > 0:
                    return attempt(dim)
            except Refused as refusal:
                refusals.append(refusal)
        raise refusals[0] if refusals else Refused("it reduces no dimension with several entries")

    def _by_row(self, value: Value, dim: int, rows: Side) -> Expr:
        if not same(product(value.shape), _row_count(value, dim)) or _is_total(value, dim):
            raise Refused("it does not give one number for each row")
        return _HANDLERS[value.name](self, value, dim, rows)

    def _outcome(self, value: Value, dim: int) -> Outcome:
        waiting, parts = [Side(_row_count(value, dim))], list[tuple[Expr, Size]]()
        while waiting:
            rows = waiting.pop(0)
            try:
                parts.append((_HANDLERS[value.name](self, value, dim, rows), rows.length))
            except Split as split:
                waiting[:0] = _parts(rows, split, len(parts) + len(waiting))
        if _is_total(value, dim):
            return Outcome(tuple(parts), True, functools.partial(_nan_if_empty, value, dim))
        return Outcome(tuple(parts), finish=functools.partial(_finish, value, dim))

    def _in_one_orientation(self, term: Expr) -> Expr:
        """With a diagonal taken from the same scores as the entries that meet it, bit for bit."""
        parts = outer_parts(term)
        own, known = set(scores_among(parts)), dict[Expr, Expr]()
        for diagonal in (x for x in parts if x in self.mirrors):
            if own.isdisjoint(own_scores(diagonal)) and not own.isdisjoint(
                own_scores(self.mirrors[diagonal])
            ):
                known[diagonal] = self.mirrors[diagonal]
        return substituted([term], known)[0] if known else term


Found = TypeVar("Found")


def _parts(side: Side, split: Split, others: int) -> Iterator[Side]:
    if others + len(split.sizes) > _MOST_PIECES:
        raise Refused(f"they are joined from more than {_MOST_PIECES} pieces")
    start = side.start or 0
    for size in split.sizes:
        yield Side(size, (start, size))
        start += size


def _dimensions(value: Value) -> list[int]:
    """Those of its argument along which the columns may run."""
    source = value.inputs[0]
    if value.name in _LOSSES:
        return [int(source.ndim > 1)]
    if value.name in ("gather", "select", "slice"):
        return [value["dim"] % source.ndim]
    if value.name in ("diagonal", "diagonal_copy", "trace", "index", "masked_select"):
        return [1, 0] if source.ndim == 2 else []
    return reduced_dims(value)[::-1]


def _row_count(value: Value, dim: int) -> Size:
    if value.name == "index" and not selecting_mask(value) and not one_in_each_row(value, dim):
        return product(value.shape)
    return product(size for d, size in enumerate(value.inputs[0].shape) if d != dim)


def _is_total(value: Value, dim: int) -> bool:
    if value.name in (*_LOSSES, *ELEMENTWISE_LOSSES):
        return bool(value["reduction"] != 0)
    sums_all = value.name in ("sum", "mean") and len(reduced_dims(value)) == value.args[0].ndim
    return value.name == "trace" or (sums_all and value.dtype in FLOATS)


def _finish(value: Value, dim: int, rows: Call) -> Call:
    """What the op does across the rows."""
    if value.name in ("diagonal", "diagonal_copy"):
        along = (view_map(value) or [])[1 - dim]
        assert isinstance(along, Along)
        return rows.narrow(0, along.start, value.shape[0])
    if value.name not in _ACROSS_ROWS:
        return rows
    shape = [size for d, size in enumerate(value.args[0].shape) if d != dim]
    others = [d - (d > dim) for d in reduced_dims(value) if d != dim]
    rows = rows if value.dtype in FLOATS else rows.to(value.dtype)
    if not others:
        return rows
    return _nan_if_empty(value, dim, Call(_ACROSS_ROWS[value.name], rows.reshape(shape), others))


def _nan_if_empty(value: Value, dim: int, sums: Call) -> Call:
    """A mean divides inside the sum over its rows, which is zero if there are none."""
    is_mean = value.name == "mean" or value.get("reduction") == LOSS_REDUCTIONS.index("mean")
    if not is_mean or known((rows := _row_count(value, dim)) > 0):
        return sums
    return sums.where(Call(torch.full, (), rows, device=value.device).gt(0), math.nan)


def _row_sum(columns: Expr, term: Expr) -> Expr:
    """`sum(exp(f - max f) * w)` is the sum of a softmax's state."""
    for power, weights in (term.args, term.args[::-1]) if term.op == "mul" else [(term, const(1))]:
        is_power = power.op == "exp" and not has_reduction(weights)
        if is_power and (total := sum_below_maximum(columns, power.args[0], weights)):
            return total
    return reduce("row_sum", columns, term)


def _pick(columns: Expr, term: Expr, index: Expr) -> Expr:
    """A shift of the whole row, or a constant factor, is applied to the picked entry alone.

    Neither step's gradient depends on an entry, so the other entries' zeros stay zeros.
    """
    varying = [x for x in term.args if extent(x) & COLUMNS]
    is_scaled = (
        term.op in ("mul", "div")
        and term.args[1].op == "const"
        and math.isfinite(term.args[1].payload)
        and term.args[1].payload != 0
    )
    if (
        len(varying) == 1
        and has_reduction(term)
        and (is_scaled or term.op in ("add", "sub", "neg", "detach"))
    ):
        return call(term.op, *(_pick(columns, x, index) if x in varying else x for x in term.args))
    return (
        const(0)
        if index.args[0] is const(NO_INDEX)
        else reduce("row_sum", columns, picked(columns, term, index))
    )


def _logsumexp(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    if len(reduced_dims(value)) > 1:
        raise Refused("it reduces several dimensions at once")
    return reducer.exp_sum(value, dim, rows).logsumexp()


def _sum(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    source = value.args[0]
    if value.dtype not in FLOATS and (
        source.dtype != torch.bool or size_hint(source.shape[dim]) > _LARGEST_COUNT
    ):
        raise Refused("their sum is taken as an integer")
    total = reducer.row_sum(reducer.pieces(value, dim, rows))
    if value.name != "mean":
        return total
    return total / size_term(product(source.shape[d] for d in reduced_dims(value)), value.device)


def _elementwise_loss(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    source, formula = value["self"], ELEMENTWISE_LOSSES[value.name]
    if not same_shape(source.shape, value["target"].shape):
        raise Refused("its input and its target differ in shape")

    def entry(frame: Frame) -> Expr:
        def argument(name: str) -> Expr:
            own = frame.behind_broadcast(source, value[name])
            return reducer.entries.argument(value, value[name], own)

        return formula(value, argument)

    total = reducer.row_sum(reducer.pieces(value, dim, rows, entry))
    is_mean = LOSS_REDUCTIONS[value["reduction"]] == "mean"
    return total / size_term(product(source.shape), value.device) if is_mean else total


def _any(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    test = "ne" if value.name == "any" else "eq"
    found = reducer.row_sum(
        [x._replace(term=call(test, x.term, 0)) for x in reducer.pieces(value, dim, rows)]
    )
    return call(test, found, 0)


def _extreme(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    is_index, is_least = value.dtype == torch.int64, value.name.endswith("min")
    is_shared = value.output is None and not is_index  # its gradient, among ties
    pieces = reducer.pieces(value, dim, rows)
    if value.args[0].dtype not in FLOATS or (
        len(reduced_dims(value)) > 1 and (is_index or value.trained)
    ):
        raise Refused("only floats can be searched, and along one dimension at a time")
    if is_shared and value.trained and len(pieces) > 1:
        raise Refused(
            "its gradient is shared among ties in several pieces: use max(dim), or detach it"
        )
    is_argmax = is_index and not is_least and len(pieces) == 1 and not pieces[0].side.skipped
    if is_argmax and (logits := _before_log_softmax(pieces[0])):
        return ExpSum.argmax_of_log_softmax(pieces[0].columns, logits)
    best, column = const(0), const(0)
    for number, piece in enumerate(pieces):
        term = piece._replace(
            term=call("neg", piece.term) if is_least else piece.term
        ).without_skipped(-math.inf)
        own = reduce("row_amax" if is_shared and value.trained else "row_max", piece.columns, term)
        at = reduce("row_argmax", piece.columns, term)
        if piece.side.skipped:
            at = call("int_sub", at, call("int_lt", piece.side.skipped, at))
        at = call("int_add", at, size_term(piece.side.start or 0, value.device))
        stays = (
            call("logical_or", call("le", own, best), call("ne", best, best)) if number else FALSE
        )
        best, column = call("where", stays, best, own), call("int_where", stays, column, at)
    return simplified(column if is_index else call("neg", best) if is_least else best)


def _gather(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    source, index, entries = value.args[0], value["index"], reducer.entries
    row_shapes = ([*x.shape[:dim], *x.shape[dim + 1 :]] for x in (source, index))
    if index.ndim != source.ndim or not same_shape(*row_shapes):
        if any(map(depends_on_data, index.shape)):
            raise Refused("its index may have other rows: apply the mask after it")
        raise Refused("it must gather from every row")
    pieces = reducer.pieces(value, dim, rows)
    if value.dtype not in FLOATS:
        raise Refused("only floats can be gathered")
    if is_one(index.shape[dim]):
        return reducer.pick(pieces, entries.term(index, Frame(rows)))
    if len(pieces) > 1 or pieces[0].side.skipped or not rows.is_whole or dim != source.ndim - 1:
        raise Refused("several entries can only be gathered along the last dimension of one piece")
    columns = Call.of(index).unsqueeze(0).flatten(0, -2).long()
    return Expr("gathered", (pieces[0].term, leaf(Given("k", columns, torch.int64))))


def _column(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    """`logits[:, 0]` or `logits[:, :1]`"""
    at = dims[dim] if (dims := view_map(value)) else None
    if (
        at is None
        or value.dtype not in FLOATS
        or not (isinstance(at, At) or is_one(value.shape[dim]))
    ):
        raise Refused("only a single column can be taken out")
    index = size_term(at.position if isinstance(at, At) else at.start, value.device)
    return reducer.pick(reducer.pieces(value, dim, rows), index)


def _diagonal(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    source, dims = value.args[0], view_map(value) if value.name != "trace" else [Along(0), Along(0)]
    if not dims or value.dtype not in FLOATS:
        raise Refused("only the diagonal of a matrix of floats can be taken")
    offset = dims[dim].start - dims[1 - dim].start  # type: ignore[union-attr]
    index = reducer.entries.position(source, Frame(rows, dim=dim), along_rows=True)
    is_inside = TRUE
    if not (same(offset, 0) and known(source.shape[1 - dim] <= source.shape[dim])):
        index = call("int_add", index, size_term(offset, value.device))
        is_before_the_end = call("int_lt", index, size_term(source.shape[dim], value.device))
        is_inside = call("logical_and", is_before_the_end, call("int_lt", -1, index))
        index = call("int_where", is_inside, index, NO_INDEX)
    found = simplified(
        call("where", is_inside, reducer.pick(reducer.pieces(value, dim, rows), index), 0)
    )
    if dim == 1 and same(offset, 0) and same(*source.shape) and found.op == "row_sum":
        with suppress(Refused, Split):
            mirror = reducer.pick(reducer.pieces(value, 0, rows), index)
            if mirror.op == "row_sum":
                reducer.mirrors |= {found: mirror, mirror: found}
    return found


def _index(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    """`logits[eye]`, `logits[arange(n), labels]`, or any pairs of a row and a column."""
    source, entries = value.args[0], reducer.entries
    if value.dtype not in FLOATS:
        raise Refused("only floats can be taken out by an index")
    if (mask := selecting_mask(value)) and dim == 1 and same_shape(mask.shape, source.shape):
        return reducer.pick(
            reducer.pieces(value, dim, rows), marked_column(entries, mask, rows, dim, True)
        )
    indices = value.get("indices") or []
    if len(indices) != 2 or not all(
        x and same_shape(x.shape, value.shape) and x.dtype != torch.bool for x in indices
    ):
        raise Refused("an index must choose one entry in each row, or pairs of a row and a column")
    index = wrapped(entries, indices[dim], rows, source.shape[dim])
    if not one_in_each_row(value, dim):
        if dim == 1 and one_in_each_row(value, 0):
            raise Refused("it takes one entry from each column")
        chosen = [Call.of(indices[1 - dim]).reshape(-1)]
        rows = rows.after(lambda x: Call(torch.ops.aten.index.Tensor, x, chosen))
    return reducer.pick(reducer.pieces(value, dim, rows), index)


def _cross_entropy(reducer: Reducer, value: Value, dim: int, rows: Side) -> Expr:
    smoothing = plain_number(value.get("label_smoothing") or 0)
    source, target, weight, entries = (
        value["self"],
        value["target"],
        value["weight"],
        reducer.entries,
    )
    if smoothing is None or value.output:
        raise Refused("the loss smooths labels by a number that changes")
    state = reducer.exp_sum(value, dim, rows) if value.name == "cross_entropy" else None
    classes, reduction = (
        size_term(source.shape[dim], value.device),
        LOSS_REDUCTIONS[value["reduction"]],
    )

    def log_probability(frame: Frame) -> Expr:
        term = entries.argument(value, source, frame)
        return state.log_softmax(term) if state else term

    def weighed(frame: Frame) -> Expr:
        term = log_probability(frame)
        return (
            term * detached(entries.term(weight, Frame(None, frame.columns, 0))) if weight else term
        )

    if target.dtype.is_floating_point:

        def expected(frame: Frame) -> Expr:
            chance = entries.argument(value, target, frame)
            return weighed(frame) * (
                chance * (1 - smoothing) + const(smoothing) / classes if smoothing else chance
            )

        loss = call("neg", reducer.row_sum(reducer.pieces(value, dim, rows, expected)))
        return (
            loss / size_term(_row_count(value, dim), value.device) if reduction == "mean" else loss
        )

    labels, ignored = (
        entries.term(target, Frame(rows)),
        size_term(value["ignore_index"], value.device),
    )
    never_ignored = counts_up(target) and known(value["ignore_index"] < 0)
    is_ignored = FALSE if never_ignored else simplified(call("int_eq", labels, ignored))
    index = simplified(call("int_where", is_ignored, NO_INDEX, labels))
    pieces = reducer.pieces(value, dim, rows, log_probability)
    loss = call("neg", reducer.pick(pieces, index))
    given = Call.of(target).reshape(-1).to(value.device)
    shares = given.ne(value["ignore_index"])
    if weight:
        shares = (
            Call.of(weight)
            .detach()
            .index_select(0, given.where(shares, 0))
            .float()
            .where(shares, 0)
        )
        loss = loss * leaf(Given("r", rows.of(shares, product(target.shape))))
    if smoothing:
        spread = reducer.row_sum(reducer.pieces(value, dim, rows, weighed))
        loss = loss * (1 - smoothing) - spread * (const(smoothing) / classes)
    loss = simplified(call("where", is_ignored, 0, loss))
    if reduction == "mean":  # of no rows it is NaN, and its gradients are zero
        is_whole = is_ignored is FALSE and not weight
        loss = loss / (
            size_term(_row_count(value, dim), value.device)
            if is_whole
            else leaf(Given("s", shares.sum().float()))
        )
    (piece, *others), logits = pieces, _before_log_softmax(pieces[0])
    if logits and not (others or weight or piece.side.skipped):
        is_fixed = ignored.op == "const"
        own = (labels, int(ignored.payload)) if is_fixed else (index, NO_INDEX)
        reducer.losses[loss] = CrossEntropy(
            piece._replace(term=logits), *own, float(smoothing), reduction
        )
    return loss


def _before_log_softmax(piece: Piece) -> Expr | None:
    shifted = piece.term.args[0] if piece.term.op == "sub" else piece.term
    logits = shifted.args[0] if shifted.op == "sub" else shifted
    return logits if ExpSum.of(piece.columns, logits).log_softmax(logits) is piece.term else None


_LOSSES = ("cross_entropy", "nll_loss_forward", "nll_loss2d_forward")
_ACROSS_ROWS = dict(
    sum="sum", mean="sum", any="any", all="all", amax="amax", max="amax", amin="amin", min="amin"
)
_HANDLERS: dict[str, Callable[[Reducer, Value, int, Side], Expr]] = {
    "logsumexp": _logsumexp,
    **dict.fromkeys(("sum", "mean"), _sum),
    **dict.fromkeys(("any", "all"), _any),
    **dict.fromkeys(("max", "amax", "argmax", "min", "amin", "argmin"), _extreme),
    "gather": _gather,
    **dict.fromkeys(("select", "slice"), _column),
    **dict.fromkeys(("diagonal", "diagonal_copy", "trace"), _diagonal),
    **dict.fromkeys(("index", "masked_select"), _index),
    **dict.fromkeys(ELEMENTWISE_LOSSES, _elementwise_loss),
    **dict.fromkeys(_LOSSES, _cross_entropy),
}
