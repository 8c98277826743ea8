"""Gives a softmax over logits of a known `Form` to the hand-written kernels.

They sum the exponentials along the rows and the columns, and pick one entry and the greatest from
each row. A column that has a formula of its own is left out of them, and is computed beside them.
"""

import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from fused_backend.formula.expr import Expr, call, const, leaf, walk
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import known
from fused_backend.graph.trace import Value
from fused_backend.graph.work import Cost
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.ops.pairs.reductions import LARGEST
from fused_backend.patterns.contrastive import cost
from fused_backend.patterns.contrastive.evaluate import Evaluator, Plan, may_be_missing, unchecked
from fused_backend.patterns.contrastive.forms import Form, apart_from_one_column, form_of
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.softmax import ExpSum
from fused_backend.patterns.contrastive.symmetric import symmetric_sum
from fused_backend.patterns.contrastive.terms import (
    Given,
    as_pick,
    extent,
    has_reduction,
    is_reduction,
    outer_parts,
    own_scores,
    row_index,
    scores_among,
    size_term,
)

_OPS = torch.ops.fused
_MASKED = const(-math.inf)
_MAXIMA = ("row_max", "row_argmax")


class _NoKernel(Exception):
    """One of the loss's reductions is not among the kernels', so that none of them is used."""


class _Row(NamedTuple):
    """The entries that a reduction takes: those of `form`, and `own` in its excluded column."""

    form: Form
    columns: Expr
    own: Expr = _MASKED


class _Softmax(NamedTuple):
    """The results of an op. It has either `logsumexp` or the two others, by rows and by columns."""

    logsumexp: list[Call]
    tops: list[Call]
    totals: list[Call]
    picked: Call
    argmax: Call


def tuned_plan(loss: Loss, returned_bytes: int) -> Plan | None:
    try:
        return _Planner(loss, returned_bytes).plan()
    except _NoKernel:
        return None


class _Planner:
    def __init__(self, loss: Loss, returned_bytes: int) -> None:
        self._loss, self._returned_bytes = loss, returned_bytes
        self._evaluator = Evaluator(loss.reach.device, self._answer)
        self._costs: dict[Call, Cost] = {}
        self._row, self._softmax = cache(self._row), cache(self._softmax)  # type: ignore[method-assign]
        self._first_use: dict[Expr, Value] = {}  # for each reduction that is not in a whole loss
        self._whole: dict[Value, Form] = {}  # the cross-entropies that one op computes
        self._logsumexps: dict[Expr, Form] = {}

    def plan(self) -> Plan:
        results = self._loss.results
        losses = {value: form for value in results if (form := self._cross_entropy_form(value))}
        self._collect(without=losses)
        both = symmetric_sum(self._loss, losses) if not self._summed() else None
        self._whole = {x: y for x, y in losses.items() if both or self._is_alone(x, losses)}
        self._collect(without=self._whole)
        if not (self._whole or self._summed()):
            raise _NoKernel("no softmax is taken")
        self._symmetric = both
        replacements = {both.total: both.weight.times(self._both_sides().item_at(0))} if both else {}
        for value, outcome in results.items():
            if value not in self._whole:
                replacements[value] = self._evaluator.outcome(outcome)
            elif not both:
                replacements[value] = self._cross_entropy(value).item_at(0)
        return Plan(replacements, [*self._costs.values()])

    # What is asked for

    def _collect(self, without: dict[Value, Form]) -> None:
        self._first_use.clear()
        for value, outcome in self._loss.results.items():
            roots = outcome.terms
            if value in without:
                entropy = self._loss.reducer.losses[roots[0]]
                roots = [entropy.labels, without[value].excluded or _MASKED]
            for part in walk(*roots):
                if is_reduction(part) and own_scores(part):
                    self._first_use.setdefault(part, value)

    def _summed(self) -> dict[Expr, Form]:
        """The sums of exponentials, with the form of their exponents."""
        sums = (x for x in self._first_use if x.op in ("row_top", "row_exp_sum", "row_sum"))
        return {x: self._row_of(x).form for x in sums if not as_pick(x)}

    def _row_of(self, reduction: Expr) -> _Row:
        if reduction.op == "gathered" or reduction.args[2:] not in ((), (const(1),)):
            raise _NoKernel("several entries, or weighted exponentials")
        row = self._row(*reduction.args[:2], is_power=reduction.op == "row_sum")
        if not row or row.form.needs_finite_scale:
            raise _NoKernel("the logits have another form")
        return row

    def _row(self, columns: Expr, term: Expr, is_power: bool = False) -> _Row | None:
        """With `is_power`, the form is that of the exponents."""
        others, index, own = apart_from_one_column(term, columns)
        if is_power and others.op != "exp":
            return None
        form = form_of(others.args[0] if is_power else others, self._evaluator)
        return form and _Row(replace(form, excluded=index), columns, own if index else _MASKED)

    def _cross_entropy_form(self, value: Value) -> Form | None:
        first, *others = self._loss.results[value].terms
        entropy = None if others else self._loss.reducer.losses.get(first)
        row = entropy and self._row(entropy.logits.columns, entropy.logits.term)
        is_whole = entropy and row and row.own is _MASKED and not has_reduction(entropy.labels)
        return row.form if row and is_whole else None

    def _is_alone(self, value: Value, losses: dict[Value, Form]) -> bool:
        """Whether a cross-entropy shares no pass with another softmax."""
        form, forms = losses[value], [*losses.values(), *self._summed().values()]
        entropies = [self._loss.reducer.losses[self._loss.results[x].terms[0]] for x in losses]
        entropy = entropies[[*losses].index(value)]
        pair = (form, form.transposed())
        labels = {x.labels for x, y in zip(entropies, losses.values(), strict=True) if y in pair}
        is_mirrored = pair[1] != form and pair[1] in forms and labels == {form.diagonal}
        return bool(entropy.smoothing) or (forms.count(form) == 1 and not is_mirrored)

    def _picks_of(self, form: Form) -> dict[Expr, Expr]:
        """The picks that an op over `form` could serve, with their indices."""
        picks = ((x, pick) for x in self._first_use if (pick := as_pick(x)))
        return {x: index for x, (term, index) in picks if self._multiples(x.args[0], term, form)}

    def _multiples(self, columns: Expr, term: Expr, form: Form) -> dict[Expr, tuple[_Row, float]]:
        """The parts of a formula that are a constant times the logits."""
        rows = {x: self._row(columns, x) for x in outer_parts(term) if extent(x) & COLUMNS}
        return {x: (row, ratio) for x, row in rows.items() if row and (ratio := row.form.over(form))}

    def _leader(self, form: Form) -> tuple[Form, bool]:
        """The form whose op has this one's softmax, and whether that also takes the columns'.

        One pass serves a transposed pair if nothing but their diagonal is picked.
        """
        forms, other = [*self._summed().values()], form.transposed()
        if other is None or other == form or other not in forms or form not in forms:
            return form, False
        indices = {unchecked(x) for side in (form, other) for x in self._picks_of(side).values()}
        if not indices <= {form.diagonal}:
            return form, False
        return min(form, other, key=forms.index), True

    def _kernel_index(self, form: Form) -> Expr | None:
        """That of the pick which the op makes. Its gradient cancels the softmax's before rounding."""
        sides = (form, form.transposed()) if self._leader(form)[1] else (form,)
        sums = [x for x, own in self._summed().items() if own in sides]
        trained, at = self._loss.trained_parts, self._first_use[sums[0]]
        for pick, index in (x for side in sides if side for x in self._picks_of(side).items()):
            is_free = not has_reduction(index) and self._loss.is_ready(index, at)
            if is_free and (pick not in trained or not trained.isdisjoint(sums)):
                return unchecked(index)
        return None

    def _wants_argmax(self, form: Form) -> bool:
        maxima = (x for x in self._first_use if x.op in _MAXIMA and self._row_of(x).form == form)
        return any(not self._is_top(x) or x in self._loss.trained_parts for x in maxima)

    def _is_top(self, maximum: Expr) -> bool:
        """Whether a maximum takes the op's own bits, so that it cancels beside their sum."""
        return maximum.op == "row_max" and self._row_of(maximum).form in self._summed().values()

    # The answers

    def _answer(self, term: Expr) -> Call | None:
        if form := self._logsumexp_form(term):
            leader = self._leader(form)[0]
            return self._softmax(leader).logsumexp[leader != form]
        if not is_reduction(term) or not own_scores(term):
            return None
        if pick := as_pick(term):
            return self._pick(term.args[0], *pick)
        if term.op == "row_amax":
            raise _NoKernel("a gradient is shared among ties")
        row = self._row_of(term)
        if term.op in _MAXIMA:
            return self._maximum(term, row)
        top, total = self._exp_sum(row.form)
        if term.op == "row_sum":
            # If it overflows, its whole row of the gradient is NaN, and not just some entries.
            total = total * top.exp()
            return total + self._own_entry(row, 0) if row.form.excluded else total
        if row.own is not _MASKED:
            own = self._own_entry(row, -math.inf)
            joint = top.maximum(own.detach().nan_to_num(-LARGEST))
            top, total = joint, total * (top - joint).exp() + (own - joint).exp()
        return top if term.op == "row_top" else total

    def _logsumexp_form(self, term: Expr) -> Form | None:
        """If it is a logsumexp that the op gives directly."""
        if term.op != "add" or (top := term.args[0].args[:1]) == () or top[0] not in self._first_use:
            return None
        if top[0].op != "row_top" or term is not ExpSum.of(*top[0].args).logsumexp():
            return None
        form = self._row_of(top[0]).form
        return form if self._needs_only_logsumexp(self._leader(form)[0]) else None

    def _needs_only_logsumexp(self, form: Form) -> bool:
        """With a bias, a row can be so low that eager's gradient is not its softmax."""
        sides = (form, form.transposed()) if self._leader(form)[1] else (form,)
        sums = {x for x, own in self._summed().items() if own in sides}
        if form.bias or form.softcap_scale or any(self._row_of(x).own is not _MASKED for x in sums):
            return False
        whole = {ExpSum.of(*x.args[:2]).logsumexp() for x in sums if x.op == "row_top"}
        roots = (y for x, outcome in self._loss.results.items() if x not in self._whole for y in outcome.terms)
        parts = walk(*roots, parts=lambda x: () if x in whole else x.args)
        tops = (x for x in parts if x.op == "row_max" and x in self._first_use and self._row_of(x).form in sides)
        return sums.isdisjoint(parts) and not any(tops)

    def _exp_sum(self, form: Form) -> tuple[Call, Call]:
        leader = self._leader(form)[0]
        results = self._softmax(leader)
        return results.tops[leader != form], results.totals[leader != form]

    def _own_entry(self, row: _Row, if_none: float) -> Call:
        index, z = row.form.excluded, row.form.score
        assert index
        if index is row_index(z.m, self._evaluator.device) and known(z.m <= z.n):
            return self._evaluator.entry(row.own, row.columns, index).float().expand(z.m)
        inside = self._inside(row.form)
        entry = self._evaluator.entry(row.own, row.columns, call("int_where", inside, index, 0))
        return entry.float().where(self._evaluator.vector(inside), if_none).expand(z.m)

    def _inside(self, form: Form) -> Expr:
        """Whether a row has an excluded column at all."""
        assert form.excluded
        width = size_term(form.score.n, self._evaluator.device)
        return call("logical_and", call("int_lt", -1, form.excluded), call("int_lt", form.excluded, width))

    def _pick(self, columns: Expr, term: Expr, index: Expr) -> Call:
        given, evaluator = dict[Expr, Call](), self._evaluator
        for form in dict.fromkeys(self._summed().values()):
            leader = self._leader(form)[0]
            if self._kernel_index(leader) is not unchecked(index):
                continue
            for part, (row, ratio) in self._multiples(columns, term, form).items():
                given[part] = self._softmax(leader).picked * ratio
                if row.own is not _MASKED and row.form.excluded:
                    is_own = evaluator.vector(call("int_eq", row.form.excluded, unchecked(index)))
                    given[part] = self._own_entry(row, 0).where(is_own, given[part])
        entry = evaluator.entry(term, columns, index, given)
        if not may_be_missing(index):
            return entry
        if not self._row(columns, term):
            raise _NoKernel("a row without a label could make NaN of its zero gradient")
        return entry.where(evaluator.vector(unchecked(index)).ne(NO_INDEX), 0)

    def _maximum(self, reduction: Expr, row: _Row) -> Call:
        """The greatest entry is computed again for its gradient."""
        columns, term = reduction.args
        if reduction.op == "row_argmax":
            return self._argmax(row)

        def again() -> Call:
            index = leaf(Given("r", self._argmax(row), torch.int64))
            return self._evaluator.entry(term, columns, index).float()

        if not self._is_top(reduction):
            return again()
        top, total = self._exp_sum(row.form)
        log_total = total.detach().log()
        top = top.where(log_total.isfinite(), log_total)
        top = top if row.own is _MASKED else top.maximum(self._own_entry(row, -math.inf).detach())
        if reduction not in self._loss.trained_parts:
            return top
        return (top + (again() - again().detach())).where(top.isfinite(), again())

    def _argmax(self, row: _Row) -> Call:
        """It comes from the op of a loss over the same logits, if there is one."""
        form = row.form
        if self._symmetric and self._symmetric.form == form:
            column = self._both_sides().item_at(1)
        elif not self._symmetric and (loss := next((x for x, y in self._whole.items() if y == form and self._is_free(x)), None)):
            column = self._cross_entropy(loss).item_at(1)
        else:
            column = self._softmax(form if self._leader(form)[0] == form else replace(form), self._leader(form)[0] != form).argmax
        if row.own is _MASKED or not form.excluded:
            return column
        index = self._evaluator.vector(form.excluded).long()
        others = apart_from_one_column(next(x for x in self._first_use if x.op in _MAXIMA and self._row_of(x) == row).args[1], row.columns)[0]
        best = self._evaluator.entry(others, row.columns, leaf(Given("r", column, torch.int64))).float()
        best, own = best.where(column.ne(index), -math.inf), self._own_entry(row, -math.inf)
        ties = own.eq(best).logical_or(own.isnan().logical_and(best.isnan()))
        wins = index.lt(column).where(ties, own.gt(best).logical_or(own.isnan()))
        return index.where(wins.logical_and(self._evaluator.vector(self._inside(form))), column)

    def _is_free(self, value: Value) -> bool:
        """Whether a whole loss can be computed where the first maximum is needed."""
        first = next(y for x, y in self._first_use.items() if x.op in _MAXIMA)
        labels = self._loss.reducer.losses[self._loss.results[value].terms[0]].labels
        return self._loss.is_ready(labels, first)

    # The ops

    def _softmax(self, form: Form, only_argmax: bool = False) -> _Softmax:
        sums = [] if only_argmax else [x for x, y in self._summed().items() if self._leader(y)[0] == form]
        index, columns = self._kernel_index(form) if sums else None, bool(sums) and self._leader(form)[1]
        is_trained = not self._loss.trained_parts.isdisjoint(sums)
        if (not sums or self._needs_only_logsumexp(form)) and not form.softcap_scale:
            options = {"ignore_index": NO_INDEX, "columns": columns}
            op = self._op(_OPS.similarity_logsumexp, form, index, is_trained, options, columns)
            return _Softmax([op.item_at(0), op.item_at(1)], [], [], op.item_at(2), op.item_at(3))
        op = self._op(_OPS._similarity_exp_sums, form, index, is_trained, {"ignore_index": NO_INDEX, "columns": columns}, columns)
        row_top, row_total, column_top, column_total, picked, argmax = map(op.item_at, range(6))
        return _Softmax([], [row_top, column_top], [row_total, column_total], picked, argmax)

    def _cross_entropy(self, value: Value) -> Call:
        form, entropy = self._whole[value], self._loss.reducer.losses[self._loss.results[value].terms[0]]
        op = _OPS._cross_entropy_with_changing_cap if form.softcap_scale else _OPS.similarity_cross_entropy
        options = dict(ignore_index=entropy.ignore_index, label_smoothing=entropy.smoothing, reduction=entropy.reduction)
        is_reduced = entropy.reduction != "none" and not entropy.smoothing
        return self._op(op, form, entropy.labels, value in self._loss.trained, options, is_reduced=is_reduced)

    def _both_sides(self) -> Call:
        assert self._symmetric
        form, z = self._symmetric.form, self._symmetric.form.score
        options = dict(factor=form.scalar.number, argmax=self._wants_argmax(form), reduction=self._symmetric.reduction)
        op = Call(_OPS.symmetric_cross_entropy.default, z.a, z.b, form.scalar.tensor, **options)
        self._costs[op] = cost.of_softmax(z, bool(self._loss.trained), True, True, self._returned_bytes)
        return op

    def _op(
        self, op: Any, form: Form, index: Expr | None, is_trained: bool, options: dict[str, Any],
        columns: bool = False, is_reduced: bool = False,
    ) -> Call:
        """The logsumexp and the cross-entropy begin with the same parameters."""
        z, vector = form.score, self._evaluator.vector
        excluded = form.excluded
        if excluded and not (excluded is row_index(z.m, self._evaluator.device) and known(z.m <= z.n)):
            excluded = call("int_where", self._inside(form), excluded, -1)
        labels, left_out = (x and vector(x).to(torch.int64).expand(z.m) for x in (index, excluded))
        tensors = [z.a, z.b, labels, form.scalar.tensor, form.bias and form.bias.expand(z.n), left_out]
        if not is_trained and self._loss.trained:
            tensors = [x and x.detach() for x in tensors]
        numbers = dict(factor=form.scalar.number, softcap=form.softcap, argmax=self._wants_argmax(form))
        if op in (_OPS._similarity_exp_sums, _OPS._cross_entropy_with_changing_cap):
            rest = form.scalar.number, form.softcap, *options.values(), numbers["argmax"]
            made = Call(op.default, *tensors, None, form.softcap_scale, *rest)
        else:
            made = Call(op.default, *tensors, **numbers, **options)
        self._costs[made] = cost.of_softmax(z, is_trained, columns, is_reduced, self._returned_bytes)
        return made
