"""Follows every product forward through the program, for as long as it need not be computed."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Contraction, contraction
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.ops._library import FLOATS
from fused_backend.patterns.contrastive.blocks import Product, Refused
from fused_backend.patterns.contrastive.matrix import Matrix
from fused_backend.patterns.contrastive.sinks import is_loss, sink
from fused_backend.patterns.contrastive.steps import step

_NEAR = 6


@dataclass
class Loss:
    """The matrices that come from some related products, and what the program takes from them."""

    matrices: dict[Value, Matrix] = field(default_factory=dict)
    results: dict[Value, Call] = field(default_factory=dict)
    ends: list[Value] = field(default_factory=list)  # the results that make it a loss
    escapes: list[tuple[Value, Value | Step]] = field(default_factory=list)  # and who needs them
    near_miss: tuple[Value, str] | None = None  # if it has no end: the loss, and what is in the way


def follow(trace: Trace) -> list[Loss]:
    matrices: dict[Value, Matrix] = {}
    results: dict[Value, Call] = {}
    followed: dict[Value, list[Value]] = {}  # the arguments that a value does not need in memory
    products: dict[Product, Product] = {}
    for value in trace.values:
        for source in (x for x in dict.fromkeys(value.inputs) if x in matrices):
            detached = matrices[source].detached or any(map(value.cuts, value.inputs))
            if detached and value.tracked:
                continue
            with suppress(Refused):
                matrices[value] = replace(step(value, source, matrices), detached=detached)
            with suppress(Refused):
                if value not in matrices and source is value.inputs[0]:
                    results[value] = sink(value, matrices[source])
            if value in matrices or value in results:
                followed[value] = value.inputs if value.name == "cat" else [source]
                break
        if value not in followed and value.dtype in FLOATS and (found := contraction(value)):
            with suppress(Refused):
                matrices[value] = _product(value, found, products)
    return _grouped(matrices, results, followed)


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
    for loss in losses.values():
        if not loss.ends:
            blocked = (
                _near_miss(logits, user) for logits, user in loss.escapes if isinstance(user, Value)
            )
            loss.near_miss = next(filter(None, blocked), None)
    return list(losses.values())


def _near_miss(logits: Value, user: Value) -> tuple[Value, str] | None:
    """A cross-entropy that comes a few steps after an op that could not be followed."""
    if user.name == "cross_entropy" and user["self"] is logits:
        return user, "the loss has soft labels, or smooths labels beside class weights or a mask"
    value = user
    for _ in range(_NEAR):
        same_size = value.numel_hint == logits.numel_hint and contraction(value) is None
        if not same_size or not value.users:
            return None
        if end := next(
            (x for x in value.users if x.name == "cross_entropy" and x["self"] is value), None
        ):
            what = user.name.strip("_") or "a write"
            return (
                end,
                f"the logits go through {what} at {user.step.source}, which the op cannot do",
            )
        value = value.users[0]
    return None
