"""Finds the reductions that a program takes of its products, and who else needs the matrices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from fused_backend.formula.expr import Expr, walk
from fused_backend.graph.fates import is_layer
from fused_backend.graph.insert import is_replayable
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.patterns.contrastive.cross_entropy import CrossEntropy
from fused_backend.patterns.contrastive.products import Reach, add_statistics, reaches
from fused_backend.patterns.contrastive.reducer import Reducer
from fused_backend.patterns.contrastive.terms import (
    Outcome,
    Refused,
    Score,
    as_pick,
    differentiated_leaves,
    extent,
    is_reduction,
    is_trained,
    own_scores,
    scores_among,
    values_read_by,
)

# `is_ready` lets about this many ops be recomputed earlier in the graph, so that a pass can read
# their result.
_MOST_REPEATED = 64


@dataclass
class Loss:
    """Everything that the program takes from one `Reach`.

    `results` maps each reduction that the program needs to its formula, in program order. `trained`
    holds the results through which a gradient flows.
    """

    reach: Reach
    reducer: Reducer
    results: dict[Value, Outcome] = field(default_factory=dict)
    trained: set[Value] = field(default_factory=set)
    superseded: set[Value] = field(default_factory=set)  # values inside the results' formulas
    # Pairs of a matrix and a user that needs it in memory.
    needs: list[tuple[Value, Value | Step]] = field(default_factory=list)
    refusals: dict[Value, Refused] = field(default_factory=dict)

    @cached_property
    def parts(self) -> list[Expr]:
        return walk(*(term for x in self.results.values() for term in x.terms))

    @cached_property
    def trained_parts(self) -> set[Expr]:
        """The parts that receive a gradient from a trained result, and pass it on to a leaf."""
        roots = (term for value in self.trained for term in self.results[value].terms)
        return set(filter(is_trained, walk(*roots, parts=differentiable_parts)))

    @cached_property
    def scores(self) -> list[Score]:
        return scores_among(self.parts)

    @cached_property
    def matrices(self) -> set[Value]:
        """The matrices computed from the loss's scores, without a product that is only a bias."""
        sources = {score.source for score in self.scores} or {*self.reach.products}
        sources |= {twin for twin, (first, _) in self.reach.twins.items() if first in sources}
        found = set[Value]()
        for value in self.reach.in_order:
            if value in self.reach.matrices and (value in sources or found & {*value.inputs}):
                found.add(value)
        return found

    @property
    def escapes(self) -> list[tuple[Value, Value | Step]]:
        """The `needs` that concern this loss's matrices, which would have to be stored for them."""
        return [(value, user) for value, user in self.needs if value in self.matrices]

    @property
    def has_unread_gradient(self) -> bool:
        """Whether eager gives some logits a gradient of zeros, where our formulas would give none.

        Such logits are either a product, or a tensor that is concatenated with one.
        """
        read = {z.source for z in scores_among([*self.trained_parts])}
        read |= {twin for twin, (first, _) in self.reach.twins.items() if first in read}
        unread = (x for x in self.reach.products if x in self.matrices and x not in read)
        joined = (x for x in self.matrices if x.name == "cat" and x.trained)
        pieces = {x for cat in joined for x in cat.inputs if x.trained} - self.matrices
        given = {*values_read_by(*(x for x in self.trained_parts if x.op == "leaf"))}
        misses_a_piece = bool(pieces) and not _origins(pieces) <= _origins(given)
        return not self.escapes and (misses_a_piece or any(x.trained for x in unread))

    @cached_property
    def root(self) -> Value | None:
        """The first result that makes this a loss or a search, or None.

        Picks alone do not count, and neither do the statistics of a layer's activations.
        """
        parts = {value: walk(*outcome.terms) for value, outcome in self.results.items()}
        with_softmax = (value for value in parts if any(map(_is_softmax, parts[value])))
        others = (value for value in parts if any(map(_takes_whole_rows, parts[value])))
        is_match = not self.escapes and self.reach.looks_like_scores
        return next(with_softmax, None) or (next(others, None) if is_match else None)

    @property
    def searches(self) -> list[Value]:
        results = self.results.items()
        return [value for value, own in results if any(x.op == "chosen" for x in own.terms)]

    def without_searches(self) -> "Loss":
        if not (searches := set(self.searches)):
            return self
        others = {value: x for value, x in self.results.items() if value not in searches}
        return replace(self, results=others, trained=self.trained - searches)

    def cross_entropy(self, result: Value) -> CrossEntropy | None:
        first, *others = self.results[result].terms
        found = None if others else self.reducer.losses.get(first)
        # "sum" and "none" have the same formula, so only the outcome tells them apart.
        if not found or found.reduction == "mean":
            return found
        return found._replace(reduction="sum" if self.results[result].is_total else "none")

    def bare_match(self, root: Value, obstacle: str | None = None) -> Match:
        """A match that replaces nothing yet."""
        products = [value for value in self.reach.products if value in self.matrices]
        z = self.reach.whole_score(products[0])
        shapes = describe((z.m, z.d), (z.m, z.n, z.d)[not z.per_query :])
        entered = self.reducer.entries.entered
        covers = {*self.matrices, *self.results, *(x for x in entered if x.trained)}
        covers |= self.superseded
        stored = sum(value.bytes_hint for value in products)
        return Match(root, covers, shapes, obstacle=obstacle, saved_bytes=stored)

    def is_ready(self, term: Expr, at: Value) -> bool:
        """Whether the tensors that `term` reads are available where the result `at` is computed.

        A tensor that the program computes later counts if a few cheap ops can recompute it there.
        """
        waiting, repeated = values_read_by(term), set[Value]()
        for value in waiting:
            if value.step.position < at.step.position or value in repeated:
                continue
            if not value.step.node.op.startswith("call"):  # an input of the graph
                continue
            if value in self.reach or is_layer(value) or len(repeated) > _MOST_REPEATED:
                return False
            if value.name != "literal" and not is_replayable(value):
                return False
            repeated.add(value)
            waiting += value.inputs
        return True


class Found(NamedTuple):
    losses: list[Loss]
    refusals: dict[Value, str]  # why each rejected product is in no loss


def find_losses(trace: Trace) -> Found:
    found, refusals = reaches(trace)
    places = {value: number for number, value in enumerate(trace.values)}
    return Found([_loss(x, places) for x in found if not x.is_part_of_a_network], refusals)


def _loss(reach: Reach, places: Mapping[Value, int]) -> Loss:
    reducer = Reducer(reach)
    users = {user for value in reach.matrices for user in value.users} - reach.matrices
    if reach.has_softmax or reach.looks_like_scores:
        add_statistics(reach, sorted(filter(reducer.may_reduce, users), key=places.__getitem__))
    reach.in_order = sorted(reach.matrices | reach.statistics, key=places.__getitem__)
    return what_is_needed(reach, reducer)


def what_is_needed(reach: Reach, reducer: Reducer, given: Mapping[Value, Outcome] = {}) -> Loss:
    """Builds the `Loss`, by walking backwards from the ops outside `reach` that use its values.

    `given` supplies ready-made formulas for some of the statistics.
    """
    loss, users = Loss(reach, reducer), dict[Value, list[Value | Step]]()
    # The values that the program's own ops must still compute, because a matrix is needed.
    computed = set[Value]()
    # The values that get a gradient from a trained value's formula, which may only compare others.
    differentiated = set[Value]()
    for value in reversed(reach.in_order):
        outside = [*_outside_users(reach, value)]
        own = [*outside, *users.get(value, ())]
        remaining = [user for user in value.users if user in computed]
        if value in reach.matrices:
            loss.needs[:0] = [(value, user) for user in own]
        if value in reach.matrices or not own:
            (computed if own or remaining else loss.superseded).add(value)
            continue
        is_reached = value in differentiated or any(
            isinstance(x, Step) or x.trained for x in outside
        )
        if value.requires_grad and (is_reached or any(user.trained for user in remaining)):
            loss.trained.add(value)
        arguments = value.inputs
        if value in given or reducer.may_reduce(value):
            try:
                loss.results[value] = outcome = given.get(value) or reducer.outcome(value)
                arguments = values_read_by(*outcome.terms)
            except Refused as refusal:
                loss.refusals[value] = refusal
        if value in loss.trained:
            differentiated.update(_differentiated_by(value, loss.results.get(value)))
        for argument in arguments:
            users.setdefault(argument, []).append(value)
    loss.results = dict(reversed(loss.results.items()))
    loss.trained &= loss.results.keys()
    return loss


def _outside_users(reach: Reach, value: Value) -> Iterator[Value | Step]:
    yield from [value.escapes_at] if value.escapes_at else ()
    yield from (user for user in value.users if user not in reach)


def _differentiated_by(value: Value, outcome: Outcome | None) -> Sequence[Value]:
    """The values to which `value` passes its gradient, through its formula if it has one."""
    return values_read_by(*differentiated_leaves(*outcome.terms)) if outcome else value.inputs


def _takes_whole_rows(part: Expr) -> bool:
    return is_reduction(part) and not as_pick(part) and bool(own_scores(part))


def _origins(values: set[Value]) -> set[Value]:
    """The opaque values, such as the graph's inputs, that the gradients of `values` reach."""
    seen, layer = set[Value](), values
    while layer:
        seen |= layer
        layer = {x for later in layer for x in later.inputs if x.trained} - seen
    return {x for x in seen if not x.name}


def _is_softmax(part: Expr) -> bool:
    if not _takes_whole_rows(part):
        return False
    exponentials = (x for x in walk(part) if x.op == "exp" and extent(x) & COLUMNS)
    return part.op == "row_exp_sum" or any(exponentials)
