"""Computes a's gradient during the softmax's own sweep, which saves a streamed job one GEMM.

In all but the marked columns, the scores' gradient must have the form

    factor[i] * weights[i, j] * exp(entries[i, j] - finite_max[i])

where `finite_max` is the row maximum and the weights are known before that sweep. The sweep
multiplies `weights * exp(...)` by b using the running maximum, as flash attention does. A small
kernel then applies each row's factor and adds the marked columns. If that gives an infinity or a
NaN, the GPU runs the gradient's own sweep after all. So the result differs from that sweep's only
if the factor or the sum underflows on its own.
"""

from collections.abc import Collection
from typing import NamedTuple

from fused_backend.formula.expr import Expr, call, const, depending_on, walk
from fused_backend.formula.simplify import simplified
from fused_backend.ops.pairs.job import COLUMN, COLUMNS, Job, extents
from fused_backend.ops.pairs.reductions import reduce
from fused_backend.ops.pairs.sweeps import Correction, Sweep, sweep_of

_ONE, _ZERO = const(1), const(0)


class _Product(NamedTuple):
    """`factor * weights * exponential ** power`."""

    factor: Expr
    weights: Expr
    power: int = 0


def with_online_product(job: Job, first: Sweep, last: Sweep) -> Sweep:
    """Returns `first`, extended to do the GEMM of the following sweep `last` if it can."""
    if last.states or not last.matrices:
        return first
    found = [x for x, _ in first.reductions]
    marks = last.marks(job)
    for finite_max in (x for x in found if x.op == "row_finite_max"):
        entries = finite_max.args[1]
        gradient, unmarked = Sweep(matrices=(*last.matrices, entries)).unmarked_terms(job)
        late = depending_on([gradient, *marks.values()], found)
        product = _factorised(job, gradient, call("exp", unmarked - finite_max), late)
        if product and product.power == 1 and late.isdisjoint(marks.values()):
            (score,), weights = job.scores, simplified(product.weights, evaluated=())
            for test in marks:
                weights = call("where", test, 0, weights)
            picks = [reduce("row_sum", COLUMN, call("where", test, score, 0)) for test in marks]
            whole = sweep_of([*dict.fromkeys([*found, *picks])])
            correction = Correction(finite_max, product.factor, tuple(marks.values()), tuple(picks))
            return whole._replace(matrices=(weights, entries), correction=correction)
    return first


def _factorised(job: Job, root: Expr, exponential: Expr, late: Collection[Expr]) -> _Product | None:
    """Writes `root` as a `_Product` with a per-row factor, or returns None if it cannot.

    `late` has the subexpressions that need the first sweep's results. The weights contain none.
    """
    spans, done = extents([root], job.inputs), dict[Expr, _Product]()
    for x in walk(root):
        parts = [done[y] for y in x.args if y in done]
        if x is exponential:
            done[x] = _Product(_ONE, _ONE, 1)
        elif not spans[x] & COLUMNS:
            done[x] = _Product(x, _ONE)
        elif x not in late:
            done[x] = _Product(_ONE, x)
        elif len(parts) < len(x.args):
            continue
        elif x.op == "neg":
            done[x] = parts[0]._replace(factor=call("neg", parts[0].factor))
        elif x.op == "mul" or (x.op == "div" and not parts[1].power):
            factors, weights, powers = zip(*parts, strict=True)
            done[x] = _Product(call(x.op, *factors), call(x.op, *weights), sum(powers))
        elif x.op == "where" and x.args[0] not in late and _ZERO in x.args[1:]:
            own = parts[2 if x.args[1] is _ZERO else 1]
            branches = (y if y is _ZERO else own.weights for y in x.args[1:])
            done[x] = own._replace(weights=call("where", x.args[0], *branches))
    return done.get(root)
