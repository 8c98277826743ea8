"""Derives the backward pass of a job, as another job.

This is reverse-mode differentiation. The derivative of each pointwise function comes from autograd.
Where a per-row value is broadcast into a per-pair formula, its gradient is summed along the row.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from fused_backend.formula import UPSTREAM, Expr, Input, gradients
from fused_backend.formula.expr import as_number, call, const, depending_on, leaf, substituted, walk
from fused_backend.formula.grammar import POINTWISE
from fused_backend.formula.simplify import simplified
from fused_backend.ops.pairs.job import COLUMN, COLUMNS, FIRST_INPUT, WIDTH, Job, extents
from fused_backend.ops.pairs.masks import unmasked_rows
from fused_backend.ops.pairs.reductions import (
    REDUCTIONS,
    before_softmax,
    reduce,
    sum_of_probabilities,
)

# Names a tensor that requires grad: an input of the formula, and an index into that input's
# tensors. For a score, 0 is a and 1 is b.
Trained = tuple[Expr, int]
StoringJob = tuple[Job, dict[Trained, tuple[int, int]]]  # see `with_stored_score_gradients`
# The upstream gradient that forward assumes when it saves the scores' gradient. Backward rescales
# to the real one. A mean's upstream gradient is about this small. With 1, the gradient at an entry
# that is masked with float32's most negative number could overflow where eager's does not.
NOMINAL_UPSTREAM = 2.0**-24
# The roles of the inputs that bring a result's upstream gradient to backward, where that is not
# "r". `tied_best` has two: the gradient of each tied entry, and then the best entry.
_UPSTREAM_ROLES = dict(gathered="g", tied_best="ee")


class Passes(NamedTuple):
    """The forward job and the backward job.

    `forward` returns the original job's results, and then the tensors to save for backward.
    `backward` takes the inputs, the upstream gradients and those saved tensors, and returns the
    gradients of `trained`. A scalar's gradient comes per row, and the caller must sum it.
    """

    forward: Job
    backward: Job
    trained: list[Trained]


def differentiable_parts(expr: Expr) -> Sequence[Expr]:
    """The expressions to which the gradient of `expr` is propagated."""
    if expr.op in REDUCTIONS:
        summand = REDUCTIONS[expr.op].summand
        return [summand(*expr.args)] if summand else []
    if expr.op in ("gathered", "tied_best", "total"):
        return expr.args[:1]
    if expr.op == "chosen":
        return expr.args[1:]
    function = POINTWISE.get(expr.op)
    if function is None or function.is_bool or function.is_integer or expr.op == "detach":
        return []
    return [x for x, kind in zip(expr.args, function.takes, strict=True) if kind in "ns"]


def reaching(roots: Sequence[Expr], inputs: Collection[Expr]) -> list[Expr]:
    """The subexpressions of `roots` whose gradient reaches one of `inputs`, children first."""
    found: dict[Expr, None] = {}
    for expr in walk(*roots, parts=differentiable_parts):
        if expr in inputs or any(x in found for x in differentiable_parts(expr)):
            found[expr] = None
    return list(found)


@functools.lru_cache(maxsize=1024)
def in_two_passes(job: Job, trained: tuple[Trained, ...], saves_scores: bool) -> Passes:
    """With `saves_scores`, forward stores the scores, and backward does not compute them again."""
    roles, seeds = job.roles, dict[Expr, Expr]()
    reached = reaching(job.results, {x for x, _ in trained})
    for result in (x for x in job.results if x in reached):
        upstream = leaf(Input(FIRST_INPUT + len(roles)))
        roles += _UPSTREAM_ROLES.get(result.op, "r")
        if result.op == "tied_best":
            best = leaf(Input(FIRST_INPUT + len(roles) - 1))
            upstream = shared_among_ties(result.args[0], best, upstream)
        seeds[result] = seeds[result] + upstream if result in seeds else upstream
    results = _gradients(Job(roles, job.results), seeds, trained)
    upstreams = Job(roles, ()).inputs.keys() - job.inputs.keys()
    later = depending_on(results.values(), upstreams)
    saved = [x for x in walk(*results.values()) if x.op in REDUCTIONS and x not in later]
    known = {x: leaf(Input(n)) for n, x in enumerate(saved, FIRST_INPUT + len(roles))}
    stored = [Expr("stored", (score, score)) for score in job.scores if saves_scores]
    roles = (roles.replace("z", "y") if saves_scores else roles) + "r" * len(saved)
    backward = Job(roles, tuple(substituted([*results.values()], known)))
    return Passes(Job(job.roles, (*job.results, *saved, *stored)), backward, [*results])


@functools.lru_cache(maxsize=1024)
def in_one_pass(
    job: Job, trained: tuple[Trained, ...], result: Expr, a_is_b: bool
) -> tuple[Job, list[Trained]]:
    """A job that returns the results of `job`, and then the gradients of `result.sum()`.

    The list says whose gradients those are. With `a_is_b`, the first score's two operands are one
    tensor, and a receives the sum of both gradients.
    """
    found = _gradients(job, {result: const(1)}, trained)
    a, b = ((job.scores[0], side) for side in range(2))
    if a_is_b and a in found and b in found:
        found[a] = Expr("times_both", found.pop(b).args)
    return Job(job.roles, (*job.results, *found.values())), [*found]


@functools.lru_cache(maxsize=1024)
def with_stored_score_gradients(
    job: Job, trained: tuple[Trained, ...], result: Expr
) -> StoringJob | None:
    """A job that also computes the gradients of `result`, for `NOMINAL_UPSTREAM` in every row.

    For a score, it stores the score's gradient, and leaves the GEMMs with a and b to backward.
    Returns None if a mask may hide only part of a row from the upstream gradient (see masks.py).

    The job comes with a dict that gives each trained tensor two indices into the added results:
    that of its gradient (for a or b, the score's), and that of a vector that is zero in masked
    rows.
    """
    upstream, found = leaf(Input(FIRST_INPUT + len(job.roles))), {}
    with_upstream = Job(job.roles + "r", job.results)
    for x, y in _gradients(with_upstream, {result: upstream}, trained).items():
        is_product = y.op in ("times_a", "times_b")
        entries = y.args[0] if is_product else y
        if (counts := unmasked_rows(with_upstream, entries, upstream)) is None:
            return None
        entries = simplified(entries, {upstream: const(NOMINAL_UPSTREAM)})
        found[x] = Expr("stored", (entries, x[0])) if is_product else entries, as_number(counts)
    more = [*dict.fromkeys(chain(*found.values()))]
    places = {x: (more.index(gradient), more.index(mask)) for x, (gradient, mask) in found.items()}
    return Job(job.roles, (*job.results, *more)), places


def shared_among_ties(entries: Expr, best: Expr, contribution: Expr) -> Expr:
    """The gradient of `amax`: `contribution` for each entry that equals `best`, and else zero.

    If `best` is NaN, no entry equals it, so `contribution` has been divided by a count of zero.
    """
    return as_number(call("eq", entries, best)) * contribution


def entry_gradient(job: Job, x: Expr, upstream: Expr) -> Expr | None:
    """Each pair's contribution to the gradient of the input `x`, or None if it has no gradient.

    The job's only result must be a per-pair formula, with the upstream gradient `upstream`.
    """
    stand_in = leaf(Input(FIRST_INPUT + len(job.roles)))
    as_matrices = Job("t" * (len(job.roles) + 1), job.results)
    found = _gradients(as_matrices, {job.results[0]: stand_in}, [(x, 0)]).get((x, 0))
    return found and substituted([found.args[0]], {stand_in: upstream})[0]


def _gradients(
    job: Job, seeds: dict[Expr, Expr], trained: Sequence[Trained]
) -> dict[Trained, Expr]:
    order = reaching([*seeds], {x for x, _ in trained})
    # The contributions to each subexpression's gradient, kept apart as per-pair and per-row ones.
    by_pair: dict[Expr, list[Expr]] = {x: [] for x in order}
    by_row: dict[Expr, list[Expr]] = {x: [seeds[x]] if x in seeds else [] for x in order}
    spans, whole = extents(order, job.inputs), dict[Expr, Expr]()
    for expr in reversed(order):
        contributions, varies = by_pair[expr], spans[expr] & COLUMNS
        if contributions and not varies:
            contributions = [_along_row(_added(contributions), job)]
        if not (contributions := contributions + by_row[expr]):
            continue
        whole[expr] = _added(contributions)
        if varies and (logits := before_softmax(COLUMN, expr)):
            # Differentiate a softmax in one step, as eager does. Huge upstream gradients of the
            # probabilities then cancel before they are added to the gradient from any other user of
            # the row's sum, such as a cross-entropy.
            by_pair[logits].append(expr * (whole[expr] - _along_row(expr * whole[expr], job)))
            continue
        for part, contribution in _contributions(expr, whole[expr], by_pair.keys()):
            (by_pair if varies or expr.op in REDUCTIONS else by_row)[part].append(contribution)
    outputs = {"z": ("times_b", "times_a"), "c": ("column_sum",), "t": ("matrix",)}
    found: dict[Trained, Expr] = {}
    for x, number in (x for x in trained if x[0] in whole):
        names, gradient = outputs.get(job.inputs[x]), simplified(whole[x])
        found[x, number] = Expr(names[number], (gradient, x)) if names else gradient
    return found


def _contributions(
    expr: Expr, gradient: Expr, wanted: Collection[Expr]
) -> Iterator[tuple[Expr, Expr]]:
    if expr.op not in POINTWISE:
        yield from ((part, gradient) for part in differentiable_parts(expr))
        return
    stand_ins = [x if x.op == "const" else leaf(Input(n)) for n, x in enumerate(expr.args)]
    arguments = dict(zip(stand_ins, expr.args, strict=True)) | {leaf(UPSTREAM): gradient}
    kinds = POINTWISE[expr.op].takes
    numbers = tuple(n for n, x in enumerate(expr.args) if x in wanted and kinds[n] in "ns")
    # A boolean argument is differentiated as `stand_in != 0`, and substituted back afterwards.
    for n in (n for n, kind in enumerate(kinds) if kind == "b"):
        stand_ins[n] = Expr("ne", (stand_ins[n], const(0)))
        arguments[stand_ins[n]] = expr.args[n]
    for name, contribution in gradients(Expr(expr.op, tuple(stand_ins)), numbers).items():
        yield expr.args[name.operand], substituted([contribution], arguments)[0]


def _added(contributions: Sequence[Expr]) -> Expr:
    return functools.reduce(Expr.__add__, contributions)


def _along_row(contribution: Expr, job: Job) -> Expr:
    contribution = simplified(contribution)
    spans = extents([contribution], job.inputs)
    if not spans[contribution] & COLUMNS:
        return contribution * WIDTH
    if known := _scaled_probabilities_sum(contribution, spans):
        return call("where", call("gt", WIDTH, 0), known, 0)
    return reduce("row_sum", COLUMN, contribution)


def _scaled_probabilities_sum(term: Expr, spans: Mapping[Expr, int]) -> Expr | None:
    """The sum along a row of a softmax times factors that are the same throughout the row.

    The gradient of a loss with soft labels has such a sum, and knowing it saves a sweep. For
    distillation over 152,000 classes on an H100, that takes a quarter off the time of the portable
    kernel, which reads most of a row again in each sweep, and nothing off the Hopper kernel's.

    If a factor is infinite and a probability is zero, the result is infinite where eager has a NaN.
    """
    if found := sum_of_probabilities(COLUMN, term):
        return found
    varying = [x for x in term.args if spans[x] & COLUMNS]
    is_linear = term.op in ("neg", "mul") or (term.op == "div" and varying == [term.args[0]])
    if not is_linear or len(varying) != 1:
        return None
    found = _scaled_probabilities_sum(varying[0], spans)
    return found and Expr(term.op, tuple(found if x is varying[0] else x for x in term.args))
