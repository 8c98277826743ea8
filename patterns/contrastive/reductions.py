"""Turns the ATen ops that reduce whole rows of scores into formulas.

Each formula follows eager's computation, so that infinities, NaNs and rounding come out as they do
in eager.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from fused_backend._torch import size_hint
from fused_backend.formula.expr import Expr, call, const
from fused_backend.formula.simplify import FALSE, simplified
from fused_backend.graph.composites import REDUCTIONS as LOSS_REDUCTIONS
from fused_backend.graph.selections import EXTREMES, extreme
from fused_backend.graph.sizes import known, product, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_count, reduced_dims
from fused_backend.ops._checks import FLOATS
from fused_backend.ops.pairs.reductions import reduce
from fused_backend.patterns.contrastive.cross_entropy import CLASS_LOSSES, cross_entropy
from fused_backend.patterns.contrastive.elementwise import ELEMENTWISE_LOSSES
from fused_backend.patterns.contrastive.frames import Frame, Side
from fused_backend.patterns.contrastive.picks import PICKS
from fused_backend.patterns.contrastive.pieces import row_sum
from fused_backend.patterns.contrastive.softmax import ExpSum
from fused_backend.patterns.contrastive.terms import (
    NO_SUCH_STEP,
    Refused,
    before_increasing,
    size_term,
)

if TYPE_CHECKING:
    from fused_backend.patterns.contrastive.reducer import Reducer

_LARGEST_COUNT = 2**24  # the longest row whose entries float32 can count exactly


def _logsumexp(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    if len(reduced_dims(value)) > 1:
        raise Refused("it reduces several dimensions at once")
    return reducer.exp_sum(value, dim, rows).logsumexp()


def _sum(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    source = value.args[0]
    is_short_count = is_count(value) and size_hint(source.shape[dim]) <= _LARGEST_COUNT
    if value.dtype not in FLOATS and not is_short_count:
        raise Refused("their sum is taken as an integer")
    total = row_sum(reducer.pieces(value, dim, rows))
    if value.name != "mean":
        return total
    return total / size_term(product(source.shape[d] for d in reduced_dims(value)), value.device)


def _elementwise_loss(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    source, formula = value["self"], ELEMENTWISE_LOSSES[value.name]
    if not same_shape(source.shape, value["target"].shape):
        raise Refused("its input and its target differ in shape")

    def entry(frame: Frame) -> Expr:
        def argument(name: str) -> Expr:
            own = frame.behind_broadcast(source, value[name])
            return reducer.entries.argument(value, value[name], own)

        return formula(value, argument)

    total = row_sum(reducer.pieces(value, dim, rows, entry))
    is_mean = LOSS_REDUCTIONS[value["reduction"]] == "mean"
    return total / size_term(product(source.shape), value.device) if is_mean else total


def _any(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    test = "ne" if value.name == "any" else "eq"
    found = row_sum(
        [x._replace(term=call(test, x.term, 0)) for x in reducer.pieces(value, dim, rows)]
    )
    return call(test, found, 0)


def _extreme(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    if not (found := extreme(value)):
        raise Refused(NO_SUCH_STEP)
    is_index, is_least, splits_gradient = found.is_index, not found.largest, found.splits_gradient
    pieces = reducer.pieces(value, dim, rows)
    if value.args[0].dtype not in FLOATS or (
        len(reduced_dims(value)) > 1 and (is_index or value.trained)
    ):
        raise Refused("only floats can be searched, and along one dimension at a time")
    if splits_gradient and value.trained and len(pieces) > 1:
        raise Refused(
            "its gradient is shared among ties in several pieces: use max(dim), or detach it"
        )
    if len(pieces) > 1 and not all(known(x.side.length > 0) for x in pieces):
        raise Refused("one piece may be empty in a later call, and an empty one has no maximum")
    is_whole = len(pieces) == 1 and not pieces[0].side.skipped
    is_argmax = is_index and not is_least and is_whole
    if is_argmax and (logits := ExpSum.before_log_softmax(pieces[0].columns, pieces[0].term)):
        return ExpSum.argmax_of_log_softmax(pieces[0].columns, logits)
    if outer := is_whole and not value.trained and before_increasing(pieces[0].term):
        pieces = [pieces[0]._replace(term=outer[1])]
    best, column = const(0), const(0)
    for number, piece in enumerate(pieces):
        signed = piece._replace(term=call("neg", piece.term)) if is_least else piece
        term = signed.without_skipped(-math.inf)
        own = reduce(
            "row_amax" if splits_gradient and value.trained else "row_max", piece.columns, term
        )
        at = reduce("row_argmax", piece.columns, term)
        if piece.side.skipped:
            at = call("int_sub", at, call("int_lt", piece.side.skipped, at))
        at = call("int_add", at, size_term(piece.side.offset, value.device))
        stays = (
            call("logical_or", call("le", own, best), call("ne", best, best)) if number else FALSE
        )
        best, column = call("where", stays, best, own), call("int_where", stays, column, at)
    best = call("neg", best) if is_least else best
    return simplified(column if is_index else call(outer[0], best) if outer else best)


# A handler takes the op's value, the dimension of its columns, and the rows that are read.
HANDLERS: dict[str, Callable[["Reducer", Value, int, Side], Expr]] = {
    "logsumexp": _logsumexp,
    **dict.fromkeys(("sum", "mean"), _sum),
    **dict.fromkeys(("any", "all"), _any),
    **dict.fromkeys(EXTREMES, _extreme),
    **dict.fromkeys(ELEMENTWISE_LOSSES, _elementwise_loss),
    **dict.fromkeys(CLASS_LOSSES, cross_entropy),
    **PICKS,
}
