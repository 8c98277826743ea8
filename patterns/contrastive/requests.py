"""Collects what a loss needs from the hand-written kernels into as few passes as possible.

For logits of a known `Form`, those kernels sum the exponentials along the rows and the columns, and
return one picked entry and the maximum of each row. A column that has a different formula is
excluded from the kernels' pass.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from fused_backend.formula.expr import Expr, const, walk
from fused_backend.graph.trace import Value
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.patterns.contrastive.evaluate import Evaluator, unchecked
from fused_backend.patterns.contrastive.forms import Form, form_of
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.one_column import one_column
from fused_backend.patterns.contrastive.shifts import with_the_same_softmax
from fused_backend.patterns.contrastive.softmax import ExpSum
from fused_backend.patterns.contrastive.symmetric import symmetric_sum
from fused_backend.patterns.contrastive.terms import (
    WITH_SEVERAL_RESULTS,
    as_pick,
    extent,
    has_reduction,
    is_reduction,
    outer_parts,
    own_scores,
)

MASKED = const(-math.inf)
MAXIMA = ("row_max", "row_argmax")


class NoKernel(Exception):
    """The hand-written kernels lack one of the loss's reductions, so none of them is used."""


class Row(NamedTuple):
    """The entries that a reduction reads.

    `others` is the formula of the entries that have `form`, and `own` is the formula of the entry
    in the excluded column.
    """

    form: Form
    columns: Expr
    others: Expr
    own: Expr


class Softmax(NamedTuple):
    """One pass that sums the logits' exponentials, as opposed to a whole fused cross-entropy."""

    form: Form
    columns: bool = False  # whether it also sums down the columns
    labels: Expr | None = None  # the index of the entry that it picks
    is_trained: bool = False
    as_logsumexp: bool = True  # whether it returns a logsumexp, instead of an `ExpSum`


class Requests:
    def __init__(self, loss: Loss, evaluator: Evaluator) -> None:
        self._loss, self._evaluator = loss, evaluator
        self._rows: dict[tuple[Expr, Expr, bool], Row | None] = {}
        # The cross-entropies that one op computes whole.
        self.whole = {x: form for x in loss.results if (form := self._cross_entropy_form(x))}
        self._collect()
        self.symmetric = None if self._sums else symmetric_sum(loss, self.whole)
        if not self.symmetric:
            self.whole = {x: form for x, form in self.whole.items() if self._shares_no_pass(x)}
            self._collect()
        if not (self.whole or self._sums):
            raise NoKernel("no softmax is taken")
        # For each form whose exponentials are summed, the pass that sums them.
        self.softmaxes: dict[Form, Softmax] = {}
        for form in (x for x in self._sums.values() if x not in self.softmaxes):
            sides = self._sides(form)
            self.softmaxes |= dict.fromkeys(sides, self._softmax(sides))

    def row(self, columns: Expr, term: Expr, is_power: bool = False) -> Row | None:
        """`term` as a `Row`, or None. With `is_power`, it must be `exp` of logits with a form."""
        if (key := (columns, term, is_power)) not in self._rows:
            marked = one_column(term, columns, self._evaluator.device)
            others, own = (marked.others, marked.own) if marked else (term, MASKED)
            logits = others.args[0] if is_power and others.op == "exp" else others
            form = form_of(logits, self._evaluator) if is_power == (others.op == "exp") else None
            excluded = marked.column if marked else None
            self._rows[key] = (
                Row(replace(form, excluded=excluded), columns, others, own) if form else None
            )
        return self._rows[key]

    def row_of(self, reduction: Expr) -> Row:
        is_weighted = reduction.args[2:] not in ((), (const(1),))
        if reduction.op in (*WITH_SEVERAL_RESULTS, "row_amax") or is_weighted:
            raise NoKernel("they have no such reduction")
        row = self.row(reduction.args[0], reduction.args[1], reduction.op == "row_sum")
        if not row or row.form.needs_finite_scale:
            raise NoKernel("the logits have another form")
        return row

    def multiples(self, columns: Expr, term: Expr, form: Form) -> dict[Expr, tuple[Row, float]]:
        """The parts of `term` that are the logits `form` times a constant, with that constant."""
        rows = {x: self.row(columns, x) for x in outer_parts(term) if extent(x) & COLUMNS}
        return {x: (y, ratio) for x, y in rows.items() if y and (ratio := y.form.over(form))}

    def wants_argmax(self, form: Form) -> bool:
        """Whether the op over these logits must also return each row's argmax.

        A row maximum alone needs none if the exponentials are summed, since that pass finds it.
        """
        is_summed = form in self._sums.values()
        return any(x.op == "row_argmax" or not is_summed for x in self._maxima(form))

    def loss_with_argmax(self, form: Form) -> Value | None:
        """A whole cross-entropy over these logits whose op can also supply their argmax.

        Its labels must be available by the time the maximum is first needed.
        """
        at = self._first_use[self._maxima(form)[0]]
        losses = (x for x, own in self.whole.items() if own == form and not self.symmetric)
        return next((x for x in losses if self._loss.is_ready(self._labels(x), at)), None)

    def _collect(self) -> None:
        """Finds the reductions of scores outside the whole cross-entropies, and the first result
        that needs each.
        """
        self._first_use: dict[Expr, Value] = {}
        for value in self._loss.results:
            for part in walk(*self._terms(value)):
                if is_reduction(part) and own_scores(part):
                    self._first_use.setdefault(part, value)
        sums = (x for x in self._first_use if x.op not in MAXIMA and not as_pick(x))
        self._sums = {x: self.row_of(x).form for x in sums}

    def _terms(self, result: Value) -> list[Expr]:
        if form := self.whole.get(result):
            return [form.excluded] if form.excluded else []
        return self._loss.results[result].terms

    def _labels(self, result: Value) -> Expr:
        entropy = self._loss.cross_entropy(result)
        assert entropy
        return entropy.labels

    def _maxima(self, form: Form) -> list[Expr]:
        return [x for x in self._first_use if x.op in MAXIMA and self.row_of(x).form == form]

    def _cross_entropy_form(self, result: Value) -> Form | None:
        if not (entropy := self._loss.cross_entropy(result)) or has_reduction(entropy.labels):
            return None
        _, columns, logits = entropy.logits
        row = self.row(columns, with_the_same_softmax(columns, logits))
        return row.form if row and row.own is MASKED else None

    def _shares_no_pass(self, result: Value) -> bool:
        """Whether a cross-entropy shares no pass with another softmax."""
        form, forms = self.whole[result], [*self.whole.values(), *self._sums.values()]
        other, entropy = form.transposed(), self._loss.cross_entropy(result)
        labels = {self._labels(x) for x, own in self.whole.items() if own in (form, other)}
        is_mirrored = other != form and other in forms and labels == {form.diagonal}
        return bool(entropy and entropy.smoothing) or (forms.count(form) == 1 and not is_mirrored)

    def _picks(self, sides: list[Form]) -> dict[Expr, Expr]:
        """The picks that a pass over these logits could return, each with its column index."""
        picks = ((x, *pick) for x in self._first_use if (pick := as_pick(x)))
        return {
            pick: unchecked(index)
            for pick, term, index in picks
            if any(self.multiples(pick.args[0], term, form) for form in sides)
        }

    def _sides(self, form: Form) -> list[Form]:
        """The forms that share `form`'s pass: itself, and possibly its transpose.

        One pass sums both, if no entry other than their diagonal is picked.
        """
        other = form.transposed()
        if other is None or other == form or other not in self._sums.values():
            return [form]
        return (
            [form, other] if {*self._picks([form, other]).values()} <= {form.diagonal} else [form]
        )

    def _softmax(self, sides: list[Form]) -> Softmax:
        """Plans the pass over these logits. Only the entry that the op picks may be trained with
        it.

        The op combines that entry's gradient with the softmax's before rounding. Any other entry's
        gradient would cancel the softmax's after rounding, and leave noise in a confident row.
        """
        sums, trained = (
            [x for x, form in self._sums.items() if form in sides],
            self._loss.trained_parts,
        )
        is_trained, at = not trained.isdisjoint(sums), self._first_use[sums[0]]
        picks = self._picks(sides)
        indices = (x for pick, x in picks.items() if is_trained or pick not in trained)
        free = (x for x in indices if not has_reduction(x) and self._loss.is_ready(x, at))
        labels = next(free, None)
        others = [pick for pick, x in picks.items() if is_trained and x is not labels]
        if not trained.isdisjoint([*others, *(x for form in sides for x in self._maxima(form))]):
            raise NoKernel("they train one entry in each row beside the softmax")
        as_logsumexp = self._needs_only_logsumexp(sides, sums)
        return Softmax(sides[0], len(sides) > 1, labels, is_trained, as_logsumexp)

    def _needs_only_logsumexp(self, sides: list[Form], sums: list[Expr]) -> bool:
        """Whether the op may return one logsumexp per row, instead of a maximum and a sum.

        It may not with a bias, which can make a row so negative that eager's gradient is no longer
        its softmax.
        """
        has_own = any(self.row_of(x).own is not MASKED for x in sums)
        if sides[0].bias or sides[0].softcap_scale or has_own:
            return False
        whole = {ExpSum.of(*x.args).logsumexp() for x in sums if x.op == "row_finite_max"}
        terms = (term for value in self._loss.results for term in self._terms(value))
        tops = [x for form in sides for x in self._maxima(form) if x.op == "row_max"]
        return {*sums, *tops}.isdisjoint(walk(*terms, parts=lambda x: () if x in whole else x.args))
