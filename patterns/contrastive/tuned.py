"""Plans a loss on the hand-written kernels, if they support all that requests.py finds in it."""

import math
from typing import Any

import torch

from fused_backend.formula.expr import Expr, call, leaf
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.formula.simplify import TRUE, simplified
from fused_backend.graph.call import Call
from fused_backend.graph.trace import Value
from fused_backend.graph.work import Cost
from fused_backend.ops.pairs.reductions import LARGEST
from fused_backend.patterns.contrastive import cost
from fused_backend.patterns.contrastive.evaluate import Evaluator, Plan, may_be_missing, unchecked
from fused_backend.patterns.contrastive.forms import Form
from fused_backend.patterns.contrastive.linear_sums import with_all_candidates
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.one_column import is_a_column
from fused_backend.patterns.contrastive.requests import MASKED, NoKernel, Requests, Row, Softmax
from fused_backend.patterns.contrastive.rules import with_rules_applied
from fused_backend.patterns.contrastive.softmax import ExpSum
from fused_backend.patterns.contrastive.terms import (
    Given,
    as_pick,
    is_reduction,
    own_scores,
    scores_among,
    trained_only_where,
    values_behind,
)

_OPS = torch.ops.fused
_PRIVATE = (_OPS._similarity_exp_sums, _OPS._cross_entropy_with_changing_cap)
_LOSS, _PICKED, _ARGMAX = 0, -2, -1  # positions among an op's results


def tuned_plan(loss: Loss, returned_bytes: int) -> Plan | None:
    try:
        if _gradients_may_cancel(ruled := with_rules_applied(loss)):
            return None
        plan = _Planner(ruled, returned_bytes).plan()._replace(loss=loss)
    except NoKernel:
        return None
    # A tensor whose entries are all masked drops out of the plan and would get no gradient, whereas
    # eager gives it zeros. Such a plan is not used.
    trained = (x.payload.tensor for x in loss.trained_parts if isinstance(x.payload, Given))
    dropped = {*values_behind(trained)} - {*values_behind(plan.replacements.values())}
    return None if any(x.trained for x in dropped) else plan


def _gradients_may_cancel(loss: Loss) -> bool:
    """Whether a softmax's gradient may cancel with that of a row's sum, after both are rounded.

    The two are equal for a uniform softmax. With a label, as in label smoothing, the error is small
    beside that of the logits' own rounding.
    """
    parts = loss.trained_parts
    narrow = (z for z in scores_among([*parts]) if z.dtype.itemsize == 2)
    has_label = any(is_reduction(x) and as_pick(x) for x in parts)
    return not has_label and any(with_all_candidates(z) in parts for z in narrow)


class _Planner:
    def __init__(self, loss: Loss, returned_bytes: int) -> None:
        self._loss, self._returned_bytes = loss, returned_bytes
        self._device, self._costs = loss.reach.device, dict[Call, Cost]()
        self._evaluator = Evaluator(self._device, self._answer)
        self._asked = Requests(loss, Evaluator(self._device))

    def plan(self) -> Plan:
        replacements = {}
        if both := self._asked.symmetric:
            replacements[both.total] = both.weight.times(self._both_sides().item_at(_LOSS))
        for value, outcome in self._loss.results.items():
            if value not in self._asked.whole:
                replacements[value] = self._evaluator.outcome(outcome)
            elif not both:
                replacements[value] = self._cross_entropy(value).item_at(_LOSS)
        is_whole = not any(x.is_trained for x in self._asked.softmaxes.values())
        return Plan(self._loss, replacements, [*self._costs.values()], is_whole)

    def _answer(self, term: Expr) -> Call | None:
        if not is_reduction(term):
            return self._logsumexp(term)
        if not own_scores(term):
            return None
        if pick := as_pick(term):
            return self._pick(term.args[0], *pick, term in self._loss.trained_parts)
        row = self._asked.row_of(term)
        if term.op == "row_argmax":
            return self._argmax(row)
        if term.op == "row_max":
            return self._maximum(term, row)
        largest, total = self._exp_sum(row.form)
        if term.op == "row_sum":
            # If this overflows, the row's whole gradient is NaN, and not just some of its entries.
            total = total * largest.exp()
            return total + self._own_entry(row, 0) if row.form.excluded else total
        if row.own is not MASKED:
            own = self._own_entry(row, -math.inf)
            joint = largest.maximum(own.detach().nan_to_num(-LARGEST))
            largest, total = joint, total * (largest - joint).exp() + (own - joint).exp()
        return largest if term.op == "row_finite_max" else total

    def _logsumexp(self, term: Expr) -> Call | None:
        """The op's result for `term`, if `term` is a logsumexp that the op returns directly."""
        if not ((largest := ExpSum.row_max_of_logsumexp(term)) and own_scores(largest)):
            return None
        softmax = self._asked.softmaxes[form := self._asked.row_of(largest).form]
        if not softmax.as_logsumexp:
            return None
        of_rows, of_columns = self._softmax(softmax).unpacked(2)
        return of_rows if form == softmax.form else of_columns

    def _exp_sum(self, form: Form) -> tuple[Call, Call]:
        softmax = self._asked.softmaxes[form]
        row_max, row_sum, column_max, column_sum = self._softmax(softmax).unpacked(4)
        return (row_max, row_sum) if form == softmax.form else (column_max, column_sum)

    def _own_entry(self, row: Row, if_none: float) -> Call:
        """Each row's entry in the excluded column, or `if_none` in a row that has none.

        Such a row reads column 0 in its place, and must pass it no gradient.
        """
        inside, evaluator = self._has_excluded(row.form), self._evaluator
        own = row.own if inside is TRUE else trained_only_where(inside, row.own)
        entry = evaluator.entry(own, row.columns, self._excluded(row.form, if_none=0)).float()
        entry = entry if inside is TRUE else entry.where(evaluator.vector(inside), if_none)
        return entry.expand(row.form.score.m)

    def _has_excluded(self, form: Form) -> Expr:
        assert form.excluded
        return is_a_column(form.excluded, form.score.n, self._device)

    def _excluded(self, form: Form, if_none: int) -> Expr:
        assert form.excluded
        return simplified(call("int_where", self._has_excluded(form), form.excluded, if_none))

    def _pick(self, columns: Expr, term: Expr, index: Expr, is_trained: bool) -> Call:
        given, evaluator, at = dict[Expr, Call](), self._evaluator, unchecked(index)
        for form, softmax in self._asked.softmaxes.items():
            # The op of an untrained softmax has detached operands.
            if softmax.labels is not at or (is_trained and not softmax.is_trained):
                continue
            for part, (row, ratio) in self._asked.multiples(columns, term, form).items():
                given[part] = self._softmax(softmax).item_at(_PICKED) * ratio
                if row.own is not MASKED and row.form.excluded:
                    is_own = evaluator.vector(call("int_eq", row.form.excluded, at))
                    given[part] = self._own_entry(row, 0).where(is_own, given[part])
        if not may_be_missing(index):
            return evaluator.entry(term, columns, index, given)
        has_one = evaluator.indices(at).ne(NO_INDEX)
        trained_rows = None if self._asked.row(columns, term) else has_one
        return evaluator.entry(term, columns, index, given, trained_rows).where(has_one, 0)

    def _at(self, term: Expr, row: Row, columns: Call) -> Call:
        index = leaf(Given("r", columns, torch.int64))
        return self._evaluator.entry(term, row.columns, index).float()

    def _maximum(self, reduction: Expr, row: Row) -> Call:
        """Each row's maximum.

        If the same logits' exponentials are summed, this is exactly the maximum that the op used,
        and it has no gradient. Recomputing a huge logit could round it differently, which would
        make that sum overflow.
        """
        if row.form not in self._asked.softmaxes:
            return self._at(reduction.args[1], row, self._argmax(row))
        largest, total = self._exp_sum(row.form)
        log_total = total.detach().log()
        largest = largest.where(log_total.isfinite(), log_total)
        if row.own is MASKED:
            return largest
        return largest.maximum(self._own_entry(row, -math.inf).detach())

    def _argmax(self, row: Row) -> Call:
        """Each row's argmax, taken from the op of a loss over the same logits if there is one."""
        form, asked = row.form, self._asked
        if asked.symmetric and asked.symmetric.form == form:
            op = self._both_sides()
        elif loss := asked.loss_with_argmax(form):
            op = self._cross_entropy(loss)
        else:
            softmax = asked.softmaxes.get(form)
            op = self._softmax(softmax if softmax and softmax.form == form else Softmax(form))
        column = op.item_at(_ARGMAX)
        if row.own is MASKED:
            return column
        index, own = (
            self._evaluator.indices(self._excluded(form, -1)),
            self._own_entry(row, -math.inf),
        )
        best = self._at(row.others, row, column).where(column.ne(index), -math.inf)
        ties = own.eq(best).logical_or(own.isnan().logical_and(best.isnan()))
        wins = index.lt(column).where(ties, own.gt(best).logical_or(own.isnan()))
        return index.where(wins.logical_and(index.ge(0)), column)

    def _softmax(self, softmax: Softmax) -> Call:
        form, columns, index, is_trained, as_logsumexp = softmax
        is_public = as_logsumexp and not form.softcap_scale
        op = _OPS.similarity_logsumexp if is_public else _OPS._similarity_exp_sums
        made = self._labelled(op, form, index, is_trained, ignore_index=NO_INDEX, columns=columns)
        return self._planned(made, form, is_trained, columns, is_reduced=False)

    def _cross_entropy(self, result: Value) -> Call:
        form, entropy = self._asked.whole[result], self._loss.cross_entropy(result)
        assert entropy
        _, labels, ignored, smoothing, reduction = entropy
        is_trained = result in self._loss.trained
        op = (
            _OPS._cross_entropy_with_changing_cap
            if form.softcap_scale
            else _OPS.similarity_cross_entropy
        )
        options = dict(ignore_index=ignored, label_smoothing=smoothing, reduction=reduction)
        made = self._labelled(op, form, labels, is_trained, **options)
        return self._planned(made, form, is_trained, False, reduction != "none" and not smoothing)

    def _both_sides(self) -> Call:
        assert self._asked.symmetric
        total, _, form, reduction = self._asked.symmetric
        tensors, argmax = (*form.score.tensors, form.scalar.tensor), self._asked.wants_argmax(form)
        options = dict(factor=form.scalar.number, argmax=argmax, reduction=reduction)
        made = Call(_OPS.symmetric_cross_entropy.default, *tensors, **options)
        return self._planned(made, form, total.requires_grad, columns=True, is_reduced=True)

    def _labelled(
        self, op: Any, form: Form, index: Expr | None, is_trained: bool, **options: Any
    ) -> Call:
        """Calls a logsumexp op or a cross-entropy op, which have the same leading parameters."""
        z, argmax = form.score, self._asked.wants_argmax(form)
        indices = index, form.excluded and self._excluded(form, -1)
        labels, excluded = (x and self._evaluator.indices(x).expand(z.m) for x in indices)
        tensors = [
            z.a,
            z.b,
            labels,
            form.scalar.tensor,
            form.bias and form.bias.expand(z.n),
            excluded,
        ]
        if not is_trained:
            tensors = [x and x.detach() for x in tensors] if self._loss.trained else tensors
        if op in _PRIVATE:
            numbers = form.scalar.number, form.softcap, *options.values(), argmax
            return Call(op.default, *tensors, form.softcap_scale, *numbers)
        shared = dict(factor=form.scalar.number, softcap=form.softcap, argmax=argmax)
        return Call(op.default, *tensors, **shared, **options)

    def _planned(
        self, op: Call, form: Form, is_trained: bool, columns: bool, is_reduced: bool
    ) -> Call:
        self._costs[op] = cost.of_softmax(
            form.score, is_trained, columns, is_reduced, self._returned_bytes
        )
        return op
