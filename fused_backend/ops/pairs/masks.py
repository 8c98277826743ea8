"""Finds the rows in which a mask blocks the upstream gradient.

A `where` that masks the upstream gradient drops even a NaN, as in eager, whereas a multiplication
by zero does not. So a gradient can be computed first and scaled by the upstream gradient later only
if each row is masked either entirely or not at all.
"""

import functools
from collections.abc import Iterable

from fused_backend.formula.expr import Expr, call, walk
from fused_backend.formula.simplify import FALSE, TRUE, simplified
from fused_backend.ops.pairs.job import COLUMN, COLUMNS, Job, extents
from fused_backend.ops.pairs.reductions import reduce

# The conditions of the `where`s on one path from the upstream gradient. All must hold for it to
# pass.
_Path = tuple[Expr, ...]
_MOST_PATHS = 16


def unmasked_rows(job: Job, gradient: Expr, upstream: Expr) -> Expr | None:
    """A per-row condition that holds where `gradient` depends on `upstream`.

    Returns None if a row may be masked only in part, or if there are too many paths to tell.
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
