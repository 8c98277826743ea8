"""Turns `cross_entropy` and `nll_loss`, with any options, into each row's contribution to them."""

from typing import TYPE_CHECKING, NamedTuple

from fused_backend.formula.expr import Expr, call, const, leaf
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.formula.simplify import FALSE, simplified
from fused_backend.graph.call import Call
from fused_backend.graph.composites import REDUCTIONS as LOSS_REDUCTIONS
from fused_backend.graph.sizes import known, product
from fused_backend.graph.trace import Value
from fused_backend.graph.values import plain_number
from fused_backend.patterns.contrastive.constants import counts_up
from fused_backend.patterns.contrastive.frames import Frame, Side
from fused_backend.patterns.contrastive.pieces import Piece, pick, row_sum
from fused_backend.patterns.contrastive.softmax import ExpSum
from fused_backend.patterns.contrastive.terms import Given, Refused, detached, size_term

if TYPE_CHECKING:
    from fused_backend.patterns.contrastive.reducer import Reducer

CLASS_LOSSES = ("cross_entropy", "nll_loss_forward", "nll_loss2d_forward")


class CrossEntropy(NamedTuple):
    """A cross-entropy over a single piece, with one label per row and no class weights."""

    logits: Piece
    labels: Expr
    ignore_index: int
    smoothing: float
    reduction: str


def cross_entropy(reducer: "Reducer", value: Value, dim: int, rows: Side) -> Expr:
    smoothing = plain_number(value.get("label_smoothing") or 0)
    source, target, weight = value["self"], value["target"], value["weight"]
    entries, reduction = reducer.entries, LOSS_REDUCTIONS[value["reduction"]]
    if smoothing is None or value.output:
        raise Refused("the loss smooths labels by a number that changes")
    if not 0 <= smoothing <= 1:
        raise Refused("its label smoothing is not between 0 and 1")
    state = reducer.exp_sum(value, dim, rows) if value.name == "cross_entropy" else None
    classes = size_term(source.shape[dim], value.device)
    count = size_term(product(source.shape[:dim] + source.shape[dim + 1 :]), value.device)

    def log_probability(frame: Frame) -> Expr:
        term = entries.argument(value, source, frame)
        return state.log_softmax(term) if state else term

    def weighed(frame: Frame) -> Expr:
        if not weight:
            return log_probability(frame)
        factor = entries.argument(value, weight, Frame(None, frame.columns, 0))
        # torch differentiates the class weights only where the targets are probabilities.
        is_soft = target.dtype.is_floating_point
        return log_probability(frame) * (factor if is_soft else detached(factor))

    if target.dtype.is_floating_point:

        def expected(frame: Frame) -> Expr:
            chance = entries.argument(value, target, frame)
            return weighed(frame) * (
                chance * (1 - smoothing) + const(smoothing) / classes if smoothing else chance
            )

        loss = call("neg", row_sum(reducer.pieces(value, dim, rows, expected)))
        return loss / count if reduction == "mean" else loss

    labels = entries.term(target, Frame(rows))
    ignored = size_term(value["ignore_index"], value.device)
    never_ignored = counts_up(target) and known(value["ignore_index"] < 0)
    is_ignored = FALSE if never_ignored else simplified(call("int_eq", labels, ignored))
    index = simplified(call("int_where", is_ignored, NO_INDEX, labels))
    pieces = reducer.pieces(value, dim, rows, log_probability)
    loss = call("neg", pick(pieces, index, value.device))
    given = Call.of(target).reshape(-1).to(value.device)
    row_weights = given.ne(value["ignore_index"])
    if weight:
        weights = Call.of(weight).detach().index_select(0, given.where(row_weights, 0))
        row_weights = weights.float().where(row_weights, 0)
        loss = loss * leaf(Given("r", rows.of(row_weights, product(target.shape))))
    if smoothing:
        spread = row_sum(reducer.pieces(value, dim, rows, weighed))
        loss = loss * (1 - smoothing) - spread * (const(smoothing) / classes)
    loss = simplified(call("where", is_ignored, 0, loss))
    if reduction == "mean":  # with no rows counted, the mean is NaN and its gradients are zero
        is_whole = is_ignored is FALSE and not weight
        loss = loss / (count if is_whole else leaf(Given("s", row_weights.sum().float())))
    piece, *others = pieces
    logits = ExpSum.before_log_softmax(piece.columns, piece.term)
    if logits and not (others or weight or piece.side.skipped):
        is_fixed = ignored.op == "const"
        own = (labels, int(ignored.payload)) if is_fixed else (index, NO_INDEX)
        reducer.losses[loss] = CrossEntropy(
            piece._replace(term=logits), *own, float(smoothing), reduction
        )
    return loss
