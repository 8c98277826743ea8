"""Gives the searches among a loss's results to `fused::_search_pairs`."""

from fused_backend.formula.expr import Input, leaf, substituted, walk
from fused_backend.graph.call import Call
from fused_backend.graph.trace import Value
from fused_backend.graph.work import Cost
from fused_backend.ops.pairs.job import COLUMN, FIRST_INPUT, Job
from fused_backend.ops.search import SEARCH_PAIRS
from fused_backend.ops.search.query import Query
from fused_backend.patterns.contrastive.evaluate import Evaluator, Plan
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.search_cost import SearchCall
from fused_backend.patterns.contrastive.searches import OTHER_BITS
from fused_backend.patterns.contrastive.terms import Refused, before_increasing, is_trained


def search_plan(loss: Loss) -> Plan:
    """The values and the indices of a search come from one op."""
    searches = {value: loss.results[value].terms[0] for value in loss.searches}
    found = (x for x in loss.results if x in searches or loss.reducer.may_search(x))
    if _reach_the_scores([x for x in found if x.dtype.is_floating_point], loss):
        raise Refused(OTHER_BITS)
    evaluator, costs, replacements = Evaluator(loss.reach.device), dict[Call, Cost](), {}
    trained = {x.args for value, x in searches.items() if value in loss.trained}
    for value, chosen in searches.items():
        (columns, term), search = chosen.args, chosen.payload
        needs_gradient = chosen.args in trained and is_trained(term)
        is_shared = needs_gradient and search.is_shared
        function, entries = (not is_shared and before_increasing(term)) or (None, term)
        leaves = [x for x in walk(entries) if x.op == "leaf" and x is not columns]
        names = {x: leaf(Input(number)) for number, x in enumerate(leaves, FIRST_INPUT)}
        roles = "".join(x.payload.role for x in leaves)
        job = Job(roles, (*substituted([entries], names | {columns: COLUMN}),))
        tensors = [y for x in leaves for y in x.payload.tensors or [x.payload.tensor]]
        gives_scores = needs_gradient and not is_shared
        query = Query(search.k, search.by_segments, search.largest, gives_scores, is_shared)
        op = Call(SEARCH_PAIRS, tensors, roles, job.formula, *query)
        z = leaves[roles.index("z")].payload
        costs[op] = SearchCall(loss.reach, job, z, query, search.ranking).cost()
        best = op.item_at(search.is_index)
        if gives_scores and not search.is_index:
            best = evaluator.at_columns(term, columns, op.item_at(1), best)
        elif function and not search.is_index:
            best = Call(function, best)
        replacements[value] = loss.results[value].finish(best)
    return Plan(loss, replacements, [*costs.values()])


def _reach_the_scores(found: list[Value], loss: Loss) -> bool:
    """As in `z >= z.topk(k).values[:, -1:]`, which needs the k-th score to equal itself."""
    last = max((x.step.position for x in loss.matrices), default=0)
    seen, layer = set[Value](), set(found)
    while layer:
        seen |= layer
        layer = {x for value in layer for x in value.users if x.step.position <= last} - seen
    return not seen.isdisjoint(loss.matrices)
