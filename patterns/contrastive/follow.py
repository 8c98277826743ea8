"""Follows every product forward through the program, for as long as it need not be computed."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Contraction, contraction
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.patterns.contrastive.blocks import Product
from fused_backend.patterns.contrastive.matrix import Matrix
from fused_backend.patterns.contrastive.refusals import Refused
from fused_backend.patterns.contrastive.sinks import SINKS, is_loss, sink
from fused_backend.patterns.contrastive.steps import is_step, step


@dataclass
class Loss:
    """The matrices that come from some related products, and what the program takes from them."""

    matrices: dict[Value, Matrix] = field(default_factory=dict)
    results: dict[Value, Call] = field(default_factory=dict)
    ends: list[Value] = field(default_factory=list)  # the results that make it a loss
    escapes: list[tuple[Value, Value | Step]] = field(default_factory=list)  # and who needs them

    @property
    def first_product(self) -> Product:
        return next(iter(self.matrices.values())).products[0]

    @property
    def has_softmax(self) -> bool:
        """Without one, an entry of shifted logits is no log-probability."""
        takes_exp = any(x.exponential or x.normalised for x in self.matrices.values())
        return takes_exp or any(x.name in ("cross_entropy", "logsumexp") for x in self.results)

    def bare_match(self, root: Value, obstacle: str | None = None) -> Match:
        """A match that replaces nothing yet."""
        z = self.first_product
        shapes = describe((z.m, z.d), (z.m, z.n, z.d)[not z.per_query :])
        sources = {source for matrix in self.matrices.values() for source in matrix.sources}
        stored = sum(source.bytes_hint for source in sources)
        covers = {*self.matrices, *self.results}
        return Match(root, covers, shapes, obstacle=obstacle, saved_bytes=stored)


class Followed(NamedTuple):
    losses: list[Loss]
    refusals: dict[Value, str]  # for each op that logits reach, and each product that is none


def follow(trace: Trace) -> Followed:
    matrices: dict[Value, Matrix] = {}
    results: dict[Value, Call] = {}
    followed: dict[Value, list[Value]] = {}  # the arguments that a value does not need in memory
    products: dict[Product, Product] = {}
    refusals: dict[Value, str] = {}
    for value in trace.values:
        for source in (x for x in dict.fromkeys(value.inputs) if x in matrices):
            try:
                made = _through(value, source, matrices)
            except Refused as reason:
                refusals.setdefault(value, str(reason))
                continue
            if isinstance(made, Matrix):
                matrices[value] = made
            else:
                results[value] = made
            followed[value] = value.inputs if value.name == "cat" else [source]
            refusals.pop(value, None)
            break
        if value not in followed and (found := contraction(value)):
            try:
                matrices[value] = _product(value, found, products)
            except Refused as reason:
                refusals.setdefault(value, str(reason))
    return Followed(_grouped(matrices, results, followed), refusals)


def _through(value: Value, source: Value, matrices: dict[Value, Matrix]) -> Matrix | Call:
    """What an op makes of the logits `source`: other logits, or a number or two for each row."""
    detached = matrices[source].detached or any(map(value.cuts, value.inputs))
    if detached and value.tracked:
        raise Refused("they are detached, and meet a tensor that is trained")
    try:
        return replace(step(value, source, matrices), detached=detached)
    except Refused as refusal:
        reason = str(refusal) if is_step(value) else "the fused losses have no such step"
    if value.name in SINKS and source is value.inputs[0]:
        return sink(value, matrices[source])
    raise Refused(reason)


def _product(value: Value, found: Contraction, earlier: dict[Product, Product]) -> Matrix:
    """`(s * b) @ a.T` after `(s * a) @ b.T` is taken from the earlier product, as its transpose.

    That needs `s * a` to be finite wherever `s * b` is; otherwise eager's first product is not.
    `earlier` has the products so far, by their form with all factors behind them.
    """
    matrix, key = Matrix.of(value, found), Matrix.of(value, found.factored()).only
    with suppress(Refused):
        if key not in earlier and key.transposed() in earlier:
            return replace(matrix, blocks=(earlier[key.transposed()].transposed(),))
    return replace(matrix, blocks=(earlier.setdefault(key, matrix.only),))


def _grouped(
    matrices: dict[Value, Matrix], results: dict[Value, Call], followed: dict[Value, list[Value]]
) -> list[Loss]:
    """Products belong together if they are joined, or if they have the same operands."""
    parents: dict[object, object] = {}

    def group(key: object) -> object:
        while key in parents:
            key = parents[key]
        return key

    for matrix in matrices.values():
        operands = [frozenset((logits.a, logits.b)) for logits in matrix.products]
        first, *others = dict.fromkeys(map(group, (*matrix.sources, *operands)))
        parents |= dict.fromkeys(others, first)
    losses: dict[object, Loss] = defaultdict(Loss)
    for value, matrix in matrices.items():
        loss = losses[group(next(iter(matrix.sources)))]
        loss.matrices[value] = matrix
        if value.kept_by:
            loss.escapes.append((value, value.kept_by))
        for user in value.users:
            if value not in followed.get(user, ()):
                loss.escapes.append((value, user))
            elif user in results:
                loss.results[user] = results[user]
            if user in results and is_loss(user, matrix):
                loss.ends.append(user)
    return [x if x.has_softmax else replace(x, ends=[]) for x in losses.values()]
