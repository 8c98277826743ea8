"""Folds a loss's trained results into one formula, through which all of its gradient flows.

If that formula is summed over the rows, every row gets the same upstream gradient. Forward can then
form the gradients, and no GEMM is recomputed. The constant weights of its terms move inside their
sums, so they must be finite and non-zero. If the formula gives one number per row instead, forward
can still form the gradient of the scores, up to a factor per row.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress

from fused_backend.formula.expr import Expr, FormulaError, call, check_size
from fused_backend.graph.contraction import scaling
from fused_backend.graph.sizes import Size, known, product, same
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_cast, plain_number
from fused_backend.ops._checks import FLOATS
from fused_backend.patterns.contrastive.frames import Frame, Retry, Side
from fused_backend.patterns.contrastive.losses import Loss, what_is_needed
from fused_backend.patterns.contrastive.terms import Outcome, Refused, detached, size_term

_MOST_TRIES = 4


def with_one_trained_result(loss: Loss) -> Iterator[Loss]:
    """Yields versions of the loss that have a single trained result.

    That result is first the earliest scalar through which all of the gradient flows, and then the
    earliest such vector.
    """
    sources: dict[Value, set[Value]] = {value: {value} for value in loss.trained}
    for value in (x for x in loss.reach.in_order if x.trained and x in loss.reach.statistics):
        sources.setdefault(value, set()).update(*(sources.get(x, ()) for x in value.inputs))
    ends = [x for x in loss.reach.in_order if sources.get(x) == loss.trained]
    totals, vectors = ([x for x in ends if (x.numel_hint == 1) == one] for one in (True, False))
    for own in (totals, vectors if len(loss.trained) > 1 else []):
        yield from itertools.islice(filter(None, (_folded(loss, x) for x in own[:_MOST_TRIES])), 1)


def _folded(loss: Loss, end: Value) -> Loss | None:
    with suppress(Refused, Retry, FormulaError):
        is_total = end.numel_hint == 1
        term, rows = _summand(loss, end) if is_total else _by_row(loss, end)
        check_size(term)
        whole = what_is_needed(loss.reach, loss.reducer, {end: Outcome(((term, rows),), is_total)})
        if whole.trained == {end} and whole.needs == loss.needs:
            return whole.without_searches()
    return None


def _by_row(loss: Loss, value: Value) -> tuple[Expr, Size]:
    rows = product(value.shape)
    return loss.reducer.entries.term(value, Frame(Side(rows))), rows


def _summand(loss: Loss, value: Value) -> tuple[Expr, Size]:
    """A per-row formula whose sum over the rows is `value`, and the number of rows."""
    if value.dtype not in FLOATS or value not in loss.reach.statistics or value.numel_hint != 1:
        raise Refused("it is no sum over the rows")
    if outcome := loss.results.get(value):
        if not outcome.is_total or len(outcome.parts) > 1:
            raise Refused("it is no sum over the rows of one piece")
        term, rows = outcome.parts[0]
    elif value.name in ("sum", "mean"):
        term, rows = _by_row(loss, value.args[0])
        term = term / size_term(rows, value.device) if value.name == "mean" else term
    elif (scaled := scaling(value)) and not scaled[1].tensor and scaled[1].number:
        term, rows = _summand(loss, scaled[0])
        term = term * scaled[1].number
    elif (
        value.name in ("add", "sub")
        and len(value.inputs) == 2
        and plain_number(value["alpha"]) == 1
    ):
        (first, rows), (second, others) = (_summand(loss, x) for x in value.inputs)
        if not same(rows, others):
            raise Refused("its terms are sums over different rows")
        term = call(value.name, first, second)
    elif is_cast(value) and value.dtype.itemsize == 4:
        term, rows = _summand(loss, value.args[0])
    else:
        raise Refused("it is no sum over the rows")
    if not known(rows > 0):
        raise Refused("a mean of no rows is not their sum")
    return term if value.requires_grad else detached(term), rows
