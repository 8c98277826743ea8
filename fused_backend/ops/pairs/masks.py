"""Where an upstream gradient arrives.

A `where` that masks it drops even a NaN, as in eager, which a product with zero does not. So a
gradient may be scaled afterwards only if each of its rows is masked as a whole, or not at all.
"""

import functools
from collections.abc import Iterable

from fused_backend.formula.expr import Expr, call, walk
from fused_backend.formula.simplify import FALSE, TRUE, simplified
from fused_backend.ops.pairs.job import COLUMN, COLUMNS, Job, extents
from fused_backend.ops.pairs.reductions import reduce

_Path = tuple[Expr, ...]  # the tests that must all hold on one way from the upstream gradient
_MOST_PATHS = 16


def unmasked_rows(job: Job, gradient: Expr, upstream: Expr) -> Expr | None:
    """A test for the rows in which `gradient` depends on `upstream`, unless a row may be masked in
    part.
    """
    paths: dict[Expr, list[_Path]] = {}
    for x in walk(gradient):
        found = [()] if x is upstream else [path for y in x.args for path in paths[y]]
        if x.op == "where":
            branches = zip((x.args[0], call("logical_not", x.args[0])), x.args[1:], strict=True)
            found = [(*path, simplified(test)) for test, y in branches for path in paths[y]]
        elif x.op == "row_sum":
            found = [_anywhere_in_the_row(job, path) for path in found]
        paths[x] = [*dict.fromkeys(y for y in found if not any({*z} < {*y} for z in found))]
        if len(paths[x]) > _MOST_PATHS:
            return None
    widened = {path: _anywhere_in_the_row(job, path) for path in paths[gradient]}
    of_whole_rows = [path for path, wide in widened.items() if path == wide]
    if not all(any({*path} <= {*wide} for path in of_whole_rows) for wide in widened.values()):
        return None
    return simplified(_joined("logical_or", map(_all_of, of_whole_rows), FALSE))


def _anywhere_in_the_row(job: Job, path: _Path) -> _Path:
    spans = extents(path, job.inputs)
    if not (of_pairs := [test for test in path if spans[test] & COLUMNS]):
        return path
    count = reduce("row_sum", COLUMN, _all_of(of_pairs))
    return *(test for test in path if test not in of_pairs), call("gt", count, 0)


def _all_of(tests: Iterable[Expr]) -> Expr:
    return simplified(_joined("logical_and", tests, TRUE))


def _joined(op: str, tests: Iterable[Expr], neutral: Expr) -> Expr:
    return functools.reduce(functools.partial(call, op), tests, neutral)
