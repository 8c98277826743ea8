"""Plans the searches among a loss's results on `fused::_search_pairs`."""

from fused_backend.formula.expr import Expr, Input, leaf, substituted, walk
from fused_backend.graph.call import Call
from fused_backend.graph.trace import Value
from fused_backend.graph.work import Cost
from fused_backend.ops.pairs.job import COLUMN, FIRST_INPUT, Job
from fused_backend.ops.search import SEARCH_PAIRS
from fused_backend.ops.search.query import Query
from fused_backend.patterns.contrastive.evaluate import Evaluator, Plan
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.search_cost import SearchCall
from fused_backend.patterns.contrastive.terms import (
    Refused,
    before_increasing,
    differentiated_leaves,
    is_trained,
)

# A search computes its own scores, and any other pass may round the same scores differently.
_OTHER_BITS = "a search cannot meet another reduction of the same scores"


def search_plan(loss: Loss) -> Plan:
    """Plans every search of the loss. A search's values and indices come from the same op."""
    searches, costs = loss.searches, dict[Call, Cost]()
    found = (x for x in loss.results if _ranks(loss, x))
    if _reach_the_scores([x for x in found if x.dtype.is_floating_point], loss):
        raise Refused(_OTHER_BITS)
    trained = {
        x.args for value in searches if value in loss.trained for x in loss.results[value].terms
    }

    def answer(chosen: Expr) -> Call | None:
        if chosen.op != "chosen":
            return None
        (columns, term), search = chosen.args, chosen.payload
        needs_gradient = chosen.args in trained and is_trained(term)
        splits_gradient = needs_gradient and search.splits_gradient
        function, entries = (not splits_gradient and before_increasing(term)) or (None, term)
        leaves = [x for x in walk(entries) if x.op == "leaf" and x is not columns]
        names = {x: leaf(Input(number)) for number, x in enumerate(leaves, FIRST_INPUT)}
        roles = "".join(x.payload.role for x in leaves)
        job = Job(roles, (*substituted([entries], names | {columns: COLUMN}),))
        # Where ties split the gradient, the op gives one to each of its inputs that requires it.
        reached = differentiated_leaves(entries) if splits_gradient else leaves
        tensors = [
            y if x in reached else y.detach()
            for x in leaves
            for y in x.payload.tensors or [x.payload.tensor]
        ]
        query = Query(search.k, search.by_segments, search.largest, needs_gradient, splits_gradient)
        op = Call(SEARCH_PAIRS, tensors, roles, job.formula, *query)
        z = leaves[roles.index("z")].payload
        costs[op] = SearchCall(loss.reach, job, z, query, search.ranking).cost()
        best, indices, ties = op.unpacked(3)
        if search.is_index:
            return indices
        if not needs_gradient:
            return Call(function, best) if function else best
        best = evaluator.at_columns(term, columns, indices, {z: best})
        if not splits_gradient:
            return best
        tied, count = (ties.select(2, x) for x in range(2))
        return best.where(count.eq(1), tied)

    evaluator = Evaluator(loss.reach.device, answer)
    replacements = {value: evaluator.outcome(loss.results[value]) for value in searches}
    return Plan(loss, replacements, [*costs.values()])


def _ranks(loss: Loss, result: Value) -> bool:
    return any(x.op in ("chosen", "top", "tied_best") for x in walk(*loss.results[result].terms))


def _reach_the_scores(found: list[Value], loss: Loss) -> bool:
    """Whether the values that a search has found are combined with the scores again.

    An example is `z >= z.topk(k).values[:, -1:]`, which needs the k-th score to equal itself.
    """
    last = max((x.step.position for x in loss.matrices), default=0)
    seen, layer = set[Value](), set(found)
    while layer:
        seen |= layer
        layer = {x for value in layer for x in value.users if x.step.position <= last} - seen
    return not seen.isdisjoint(loss.matrices)
