"""The backward pass of a job, as one more job.

It is reverse-mode differentiation. Each function's own derivative is autograd's, and where a
formula of a pair meets one of a whole row, their gradient passes through a sum along the row.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from fused_backend.formula import UPSTREAM, Expr, Input, gradients
from fused_backend.formula.expr import as_number, call, const, depending_on, leaf, substituted, walk
from fused_backend.formula.grammar import POINTWISE
from fused_backend.formula.simplify import simplified
from fused_backend.ops.pairs.job import COLUMN, COLUMNS, FIRST_INPUT, WIDTH, Job, extents
from fused_backend.ops.pairs.masks import unmasked_rows
from fused_backend.ops.pairs.reductions import REDUCTIONS, before_softmax, reduce

# An input, and which of its tensors: a score has a gradient for a and one for b.
Trained = tuple[Expr, int]
StoringJob = tuple[Job, dict[Trained, tuple[int, int]]]  # see `before_the_products`
# The upstream gradient for which a gradient is kept. That of a mean is about as small, and at 1 the
# gradient at a mask of float32's least number could overflow where eager's does not.
NOMINAL_UPSTREAM = 2.0**-24
_UPSTREAM_ROLES = dict(gathered="g", tied_best="ee")  # each tie's share, and then the best entry


class Passes(NamedTuple):
    """Forward gives the job's own results first, and then what backward takes beside the inputs.

    Backward takes the inputs, the upstream gradients, and those. It gives the gradients of
    `trained`; that of a single number is yet to be summed over the rows.
    """

    forward: Job
    backward: Job
    trained: list[Trained]


def differentiable_parts(expr: Expr) -> Sequence[Expr]:
    """Those that its gradient goes to."""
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
    """The parts of `roots` from which a gradient reaches one of `inputs`, each after its own."""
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
    """The job's results, and then the gradients of the sum of that one.

    If the first score's `a_is_b`, a gets the gradient of both.
    """
    found = _gradients(job, {result: const(1)}, trained)
    a, b = ((job.scores[0], side) for side in range(2))
    if a_is_b and a in found and b in found:
        found[a] = Expr("times_both", found.pop(b).args)
    return Job(job.roles, (*job.results, *found.values())), [*found]


@functools.lru_cache(maxsize=1024)
def before_the_products(job: Job, trained: tuple[Trained, ...], result: Expr) -> StoringJob | None:
    """The job's results, and then that one's gradients for `NOMINAL_UPSTREAM`. Those of the scores
    are stored, and not multiplied by the operands. None if a row's may be masked in part.

    It also says where two further results are for each gradient: the gradient or that of its
    score, and a number for each row that is zero if the row is masked.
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
    """The gradient of each entry, as in `amax`. A best entry of NaN has an infinite share."""
    return as_number(call("eq", entries, best)) * contribution


def entry_gradient(job: Job, x: Expr, upstream: Expr) -> Expr | None:
    """Each pair's share in an input's gradient, if the only result is a formula of each pair."""
    stand_in = leaf(Input(FIRST_INPUT + len(job.roles)))
    as_matrices = Job("t" * (len(job.roles) + 1), job.results)
    found = _gradients(as_matrices, {job.results[0]: stand_in}, [(x, 0)]).get((x, 0))
    return found and substituted([found.args[0]], {stand_in: upstream})[0]


def _gradients(
    job: Job, seeds: dict[Expr, Expr], trained: Sequence[Trained]
) -> dict[Trained, Expr]:
    order = reaching([*seeds], {x for x, _ in trained})
    # The shares in each part's gradient: those for each pair, and those for each row.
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
            # In one step, as in eager. Huge weights of the probabilities then cancel before they
            # meet the gradient of anything else that reads the row's sum, such as a cross-entropy.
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
    # A truth value is given as a comparison with zero, and then put back in its place.
    for n in (n for n, kind in enumerate(kinds) if kind == "b"):
        stand_ins[n] = Expr("ne", (stand_ins[n], const(0)))
        arguments[stand_ins[n]] = expr.args[n]
    for name, contribution in gradients(Expr(expr.op, tuple(stand_ins)), numbers).items():
        yield expr.args[name.operand], substituted([contribution], arguments)[0]


def _added(contributions: Sequence[Expr]) -> Expr:
    return functools.reduce(Expr.__add__, contributions)


def _along_row(contribution: Expr, job: Job) -> Expr:
    contribution = simplified(contribution)
    varies = extents([contribution], job.inputs)[contribution] & COLUMNS
    return reduce("row_sum", COLUMN, contribution) if varies else contribution * WIDTH
