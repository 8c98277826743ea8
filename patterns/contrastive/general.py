"""Plans arbitrary reductions of scores on `fused::_reduce_pairs`, in as few passes as possible.

Reductions share a pass if they run along the same columns, read a score in common, and have their
inputs available by the time the first of them is needed. A nested reduction along other columns is
"foreign" to the pass: it is computed beforehand, and becomes an input.
"""

from dataclasses import dataclass, field

import torch

from fused_backend.formula.expr import MAX_OPERATIONS, Expr, Input, leaf, substituted, walk
from fused_backend.formula.simplify import simplified
from fused_backend.graph.call import Call
from fused_backend.graph.trace import Value
from fused_backend.graph.work import Cost
from fused_backend.ops.pairs import REDUCE_PAIRS
from fused_backend.ops.pairs.derive import Trained, differentiable_parts
from fused_backend.ops.pairs.job import COLUMN, FIRST_INPUT, Job
from fused_backend.ops.search import CHOSEN_SCORES
from fused_backend.patterns.contrastive.cost import PER_QUERY
from fused_backend.patterns.contrastive.evaluate import Evaluator, Plan
from fused_backend.patterns.contrastive.general_cost import PairsCall
from fused_backend.patterns.contrastive.gradient_order import refuse_split_gradients
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.single_entries import (
    chosen_scores,
    column_of,
    is_sparse,
    needs_no_sweep,
    swept_for,
)
from fused_backend.patterns.contrastive.terms import (
    WITH_SEVERAL_RESULTS,
    Refused,
    Score,
    as_pick,
    column_index,
    detached,
    is_reduction,
    is_trained,
    over_all_pairs,
    own_scores,
    scores_among,
)
from fused_backend.patterns.contrastive.totals import with_one_trained_result

_MOST_SCORES = 6  # the most products that one pass may read


@dataclass(eq=False)
class _Pass:
    columns: Expr
    at: Value  # the first result that needs it
    outputs: list[Expr] = field(default_factory=list)

    def parts(self, *more: Expr) -> list[Expr]:
        """The outputs' subexpressions, including foreign reductions but nothing inside those."""
        return walk(*self.outputs, *more, parts=lambda x: () if self.is_foreign(x) else x.args)

    def is_foreign(self, part: Expr) -> bool:
        return is_reduction(part) and _columns_of(part) is not self.columns

    def scores(self, *more: Expr) -> list[Score]:
        return [z for z in scores_among(self.parts(*more)) if not z.per_query]

    def differentiated(self) -> list[Expr]:
        """The parts that this pass would differentiate, if all of its outputs were trained."""
        parts = walk(
            *self.outputs, parts=lambda x: () if self.is_foreign(x) else differentiable_parts(x)
        )
        return [x for x in parts if not self.is_foreign(x)]


def general_plan(loss: Loss, policy: str, returned_bytes: int) -> Plan:
    folded = with_one_trained_result(loss) if loss.trained and not is_sparse(loss) else ()
    planners = (_Planner(x, policy, returned_bytes) for x in folded)
    planner = next((x for x in planners if x.sole), None)
    return (planner or _Planner(loss, policy, returned_bytes)).plan()


class _Planner:
    def __init__(self, loss: Loss, policy: str, returned_bytes: int) -> None:
        self._loss, self._policy, self._returned_bytes = loss, policy, returned_bytes
        self._evaluator = Evaluator(loss.reach.device, self._answer)
        self._passes: list[_Pass] = []
        self._homes: dict[Expr, _Pass] = {}
        self._ops: dict[_Pass, Call] = {}
        self._costs: list[Cost] = []
        self._is_sparse = is_sparse(loss)
        self.sole = None if self._is_sparse else self._only_trained_output()
        self._trained = self._trained_outputs()

    def plan(self) -> Plan:
        results = self._loss.results
        whole = dict.fromkeys(self._loss.trained, self.sole) if self.sole else {}
        for value, outcome in results.items():
            for output in [whole[value]] if value in whole else over_all_pairs(*outcome.terms):
                for swept in swept_for(output) if self._is_sparse else [output]:
                    self._place(swept, value)
        refuse_split_gradients(
            [self._loss.trained_parts.intersection(x.differentiated()) for x in self._passes]
        )
        replacements = {
            value: outcome.finish(self._evaluator.vector(whole[value]))
            if value in whole
            else self._evaluator.outcome(outcome)
            for value, outcome in results.items()
        }
        return Plan(self._loss, replacements, self._costs or [PER_QUERY])

    def _only_trained_output(self) -> Expr | None:
        """The whole formula of the only trained result, if one pass can do all its reductions."""
        if len(self._loss.trained) != 1:
            return None
        (result,) = self._loss.trained
        outcome = self._loss.results[result]
        reductions = over_all_pairs(*outcome.terms)
        columns = [*{_columns_of(x) for x in reductions}]
        if len(outcome.terms) > 1 or len(columns) != 1 or all(map(as_pick, reductions)):
            return None
        output = Expr("total", (*outcome.terms,)) if outcome.is_total else outcome.terms[0]
        others = (
            x for value, own in self._loss.results.items() if value is not result for x in own.terms
        )
        fits = 0 < len(_Pass(columns[0], result, [output]).scores()) <= _MOST_SCORES
        return output if fits and output not in walk(*others) else None

    def _trained_outputs(self) -> set[Expr]:
        """The formulas that keep their gradient when a pass outputs them.

        If there is a `sole` trained output, the other outputs of its pass have none.
        """
        if not self.sole:
            return self._loss.trained_parts
        own = _Pass(_columns_of(self.sole), next(iter(self._loss.trained)), [self.sole])
        foreign = (x for x in own.parts() if own.is_foreign(x) and x in self._loss.trained_parts)
        return {self.sole, *walk(*foreign, parts=differentiable_parts)}

    def _place(self, output: Expr, at: Value) -> None:
        if output in self._homes:
            return
        if output.op == "gathered" and (columns := output.args[1]).op == "top":
            self._place(columns, at)
            self._homes[output] = self._homes[columns]
            self._homes[output].outputs.append(output)
            return
        own = _Pass(_columns_of(output), at, [output])
        inputs = over_all_pairs(*filter(own.is_foreign, own.parts()))
        for other in inputs:
            self._place(other, at)
        if len(own.scores()) > _MOST_SCORES:
            raise Refused(f"their formula has more than {_MOST_SCORES} products")
        first = max((self._passes.index(self._homes[x]) + 1 for x in inputs), default=0)
        home = next((x for x in self._passes[first:] if self._may_join(x, own)), own)
        if home is own:
            self._passes.append(own)
        else:
            home.outputs.append(output)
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
        if self._is_sparse and term.op in ("row_sum", "row_max") and over_all_pairs(term) == [term]:
            entries, index = as_pick(term) or (term.args[1], column_of(term))
            return self._evaluator.entry(entries, term.args[0], index)
        if not (home := self._homes.get(term)) and self._is_sparse and term.op == "gathered":
            return self._chosen_entries(term)
        if not home:
            return None
        if (pick := as_pick(term)) and all(map(needs_no_sweep, home.outputs)):
            return self._evaluator.entry(pick[0], home.columns, pick[1])
        if home not in self._ops:
            self._ops[home] = self._op(home)
        return self._ops[home].item_at(home.outputs.index(term))

    def _chosen_entries(self, gathered: Expr) -> Call:
        """The entries that a search has selected, recomputed by Inductor from the selected scores.

        Backward then touches only those scores.
        """
        term, top = gathered.args
        _, _, by_segments, columns, _ = top.args
        chosen, scores = self._evaluator.vector(top), dict[Score, Call]()
        for z, own in chosen_scores(gathered).items():
            found = self._evaluator.vector(own)
            arguments = found, chosen, z.a, z.b, bool(by_segments.payload)
            scores[z] = Call(CHOSEN_SCORES, *arguments) if z.trained else found
        return self._evaluator.at_columns(term, columns, chosen, scores)

    def _op(self, own: _Pass) -> Call:
        scores, outputs = own.scores(), [*map(self._output, own.outputs)]
        dtype = scores[0].dtype if len({z.dtype for z in scores}) == 1 else torch.float32
        parts = (x for x in own.parts() if x.op == "leaf" or own.is_foreign(x))
        others = (x for x in parts if x is not own.columns)
        inputs = {x: leaf(Input(number)) for number, x in enumerate(others, FIRST_INPUT)}
        reached = self._loss.trained_parts.intersection(walk(*outputs, parts=differentiable_parts))
        roles, tensors, trained = "", list[Call](), list[Trained]()
        for part, name in inputs.items():
            role, given = self._input(part, dtype)
            if part in reached:
                flags = part.payload.trains if role == "z" else [True]
                trained += [(name, number) for number, flag in enumerate(flags) if flag]
            elif is_trained(part) and self._loss.trained:
                given = [x.detach() for x in given]
            roles, tensors = roles + role, tensors + given
        # A formula that is spelled in two ways would be computed and differentiated twice.
        results = substituted(outputs, inputs | {own.columns: COLUMN})
        job = Job(roles, tuple(simplified(x, evaluated=()) for x in results))
        tops = (x for x in own.outputs if x.op == "top" and not x.args[2].payload)
        ks = [x.args[-1].payload.tensor.args[-1] for x in tops]
        work = PairsCall(job, scores, dtype, tuple(trained), self._returned_bytes, ks)
        saves_scores = self._policy != "memory" and work.gains_from_saving_scores
        self._costs.append(work.cost(saves_scores))
        return Call(REDUCE_PAIRS, tensors, roles, job.formula, saves_scores, work.a_is_b)

    def _output(self, output: Expr) -> Expr:
        """The output, detached if nothing needs its gradient."""
        if not is_trained(output) or output in self._trained:
            return output
        if output.op in ("gathered", "tied_best"):
            return Expr(output.op, (detached(output.args[0]), *output.args[1:]))
        return detached(output)

    def _input(self, part: Expr, dtype: torch.dtype) -> tuple[str, list[Call]]:
        """The role letter and the tensors with which `part` is passed to the op."""
        if not isinstance(z := part.payload, Score):
            return z.role if z else "r", [self._evaluator.vector(part)]
        if z.per_query:
            return "t", [self._evaluator.matrix(part)]
        return "z", [z.a.to(dtype), z.b.to(dtype)]


def _columns_of(output: Expr) -> Expr:
    if not is_reduction(output):
        return _columns_of(over_all_pairs(output)[0])
    if output.op not in WITH_SEVERAL_RESULTS:
        return output.args[0]
    z = own_scores(output)[0]
    return column_index(z.n, z.source.device)
