"""Gives any reductions of scores to `fused::_reduce_pairs`, in as few passes as possible.

Reductions share a pass if they run along the same columns, read a score in common, and have their
tensors by the time the first of them is needed. One along other columns is an input of the pass.
"""

from dataclasses import dataclass, field

import torch

from fused_backend.formula.expr import MAX_OPERATIONS, Expr, Input, leaf, substituted, walk
from fused_backend.graph.call import Call
from fused_backend.graph.trace import Value
from fused_backend.graph.work import Cost
from fused_backend.ops.pairs import REDUCE_PAIRS
from fused_backend.ops.pairs.derive import Trained, differentiable_parts
from fused_backend.ops.pairs.job import COLUMN, FIRST_INPUT, Job
from fused_backend.patterns.contrastive.evaluate import Evaluator, Plan, may_be_missing
from fused_backend.patterns.contrastive.general_cost import PairsCall
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.terms import (
    Refused,
    Score,
    as_pick,
    column_index,
    detached,
    is_reduction,
    is_trained,
    outer_parts,
    own_scores,
    scores_among,
)
from fused_backend.patterns.contrastive.totals import as_one_total

_MOST_SCORES = 6  # of one pass


@dataclass(eq=False)
class _Pass:
    columns: Expr
    at: Value  # the first result that needs it
    outputs: list[Expr] = field(default_factory=list)

    def parts(self, *more: Expr) -> list[Expr]:
        """With the reductions along other columns, but without their parts."""
        return walk(*self.outputs, *more, parts=lambda x: () if self.is_foreign(x) else x.args)

    def is_foreign(self, part: Expr) -> bool:
        return is_reduction(part) and _columns_of(part) is not self.columns

    def scores(self, *more: Expr) -> list[Score]:
        return [z for z in scores_among(self.parts(*more)) if not z.per_query]


def general_plan(loss: Loss, policy: str, returned_bytes: int) -> Plan:
    whole = as_one_total(loss) if loss.trained else loss
    planner = _Planner(whole, policy, returned_bytes)
    if whole is not loss and not planner.total:
        planner = _Planner(loss, policy, returned_bytes)
    return planner.plan()


class _Planner:
    def __init__(self, loss: Loss, policy: str, returned_bytes: int) -> None:
        self._loss, self._policy, self._returned_bytes = loss, policy, returned_bytes
        self._evaluator = Evaluator(loss.reach.device, self._answer)
        self._passes: list[_Pass] = []
        self._homes: dict[Expr, _Pass] = {}
        self._ops: dict[_Pass, Call] = {}
        self._costs: list[Cost] = []
        self.total = self._only_trained_total()
        self._trained = self._trained_outputs()

    def plan(self) -> Plan:
        results, replacements = self._loss.results, dict[Value, Call]()
        for value, outcome in results.items():
            is_total = self.total and value in self._loss.trained
            for output in [self.total] if self.total and is_total else _scored(*outcome.terms):
                self._place(output, value)
        for value, outcome in results.items():
            is_total = self.total and value in self._loss.trained
            made = self._answer(self.total) if self.total and is_total else None
            replacements[value] = made or self._evaluator.outcome(outcome)
        return Plan(self._loss, replacements, self._costs)

    def _only_trained_total(self) -> Expr | None:
        """If all its reductions run along the same columns."""
        outcomes = [self._loss.results[value] for value in self._loss.trained]
        if len(outcomes) != 1 or not outcomes[0].is_total or len(outcomes[0].terms) != 1:
            return None
        reductions = _scored(*outcomes[0].terms)
        total = Expr("total", (outcomes[0].terms[0],))
        is_one_pass = len({_columns_of(x) for x in reductions}) == 1 and not all(
            map(as_pick, reductions)
        )
        if not is_one_pass:
            return None
        own = _Pass(_columns_of(total), next(iter(self._loss.trained)), [total])
        return total if len(own.scores()) <= _MOST_SCORES else None

    def _trained_outputs(self) -> set[Expr]:
        """Beside a total, what else is taken from its pass has no gradient."""
        if not self.total:
            return self._loss.trained_parts
        own = _Pass(_columns_of(self.total), next(iter(self._loss.trained)), [self.total])
        foreign = (x for x in own.parts() if own.is_foreign(x) and x in self._loss.trained_parts)
        return {self.total, *walk(*foreign, parts=differentiable_parts)}

    def _place(self, output: Expr, at: Value) -> None:
        if output in self._homes:
            return
        own = _Pass(_columns_of(output), at, [output])
        inputs = _scored(*filter(own.is_foreign, own.parts()))
        for other in inputs:
            self._place(other, at)
        if len(own.scores()) > _MOST_SCORES:
            raise Refused(f"their formula has more than {_MOST_SCORES} products")
        first = max((self._passes.index(self._homes[x]) + 1 for x in inputs), default=0)
        home = next((x for x in self._passes[first:] if self._may_join(x, own)), own)
        (self._passes.append(own) if home is own else home.outputs.append(output))
        self._homes[output] = home

    def _may_join(self, earlier: _Pass, own: _Pass) -> bool:
        if earlier.columns is not own.columns or {*earlier.scores()}.isdisjoint(own.scores()):
            return False
        is_small = len(earlier.parts(*own.outputs)) <= MAX_OPERATIONS
        is_small &= len(earlier.scores(*own.outputs)) <= _MOST_SCORES
        return is_small and (
            earlier.at is own.at or self._loss.is_ready(own.outputs[0], earlier.at)
        )

    def _answer(self, term: Expr) -> Call | None:
        if not (home := self._homes.get(term)):
            return None
        if (pick := as_pick(term)) and all(map(_needs_no_sweep, home.outputs)):
            return self._evaluator.entry(pick[0], home.columns, pick[1])
        if home not in self._ops:
            self._ops[home] = self._op(home)
        return self._ops[home].item_at(home.outputs.index(term))

    def _op(self, own: _Pass) -> Call:
        scores, inputs, roles = own.scores(), {own.columns: COLUMN}, ""
        dtype = scores[0].dtype if len({z.dtype for z in scores}) == 1 else torch.float32
        outputs = [
            detached(x) if is_trained(x) and x not in self._trained and x.op != "gathered" else x
            for x in own.outputs
        ]
        trained, tensors = set(walk(*outputs, parts=differentiable_parts)), list[Call]()
        needs: list[Trained] = []
        for part in own.parts():
            if part is own.columns or not (part.op == "leaf" or own.is_foreign(part)):
                continue
            role, given = self._input(part, dtype)
            inputs[part], roles = leaf(Input(FIRST_INPUT + len(roles))), roles + role
            is_reached = part in trained and part in self._loss.trained_parts
            tensors += (
                given
                if is_reached or not (is_trained(part) and self._loss.trained)
                else [x.detach() for x in given]
            )
            flags = part.payload.trains if role == "z" else [True]
            needs += [
                (inputs[part], number) for number, flag in enumerate(flags) if flag and is_reached
            ]
        job = Job(roles, tuple(substituted(outputs, inputs)))
        work = PairsCall(job, scores, dtype, tuple(needs), self._returned_bytes)
        keeps = self._policy == "auto" and work.gains_from_keeping
        self._costs.append(work.cost(keeps))
        return Call(REDUCE_PAIRS, tensors, roles, job.formula, keeps)

    def _input(self, part: Expr, dtype: torch.dtype) -> tuple[str, list[Call]]:
        """Its role and its tensors."""
        if part.op != "leaf":
            return "r", [self._evaluator.vector(part)]
        if not isinstance(z := part.payload, Score):
            return z.role, [self._evaluator.vector(part)]
        return (
            ("t", [self._evaluator.matrix(part)])
            if z.per_query
            else ("z", [z.a.to(dtype), z.b.to(dtype)])
        )


def _scored(*terms: Expr) -> list[Expr]:
    """The outermost reductions that take a product of all pairs."""
    found = []
    for part in filter(is_reduction, outer_parts(*terms)):
        found += [part] if any(not z.per_query for z in own_scores(part)) else _scored(*part.args)
    return [*dict.fromkeys(found)]


def _needs_no_sweep(output: Expr) -> bool:
    """Whether it is a pick that a row of each operand gives."""
    pick = as_pick(output)
    return bool(pick and not may_be_missing(pick[1]) and not _scored(*pick))


def _columns_of(output: Expr) -> Expr:
    if output.op == "total":
        return _columns_of(_scored(*output.args)[0])
    if output.op != "gathered":
        return output.args[0]
    z = own_scores(output)[0]
    return column_index(z.n, z.source.device)
