"""Splits a job into sweeps.

A sweep is one traversal of every row of the scores. csrc/pairs/sweeps.cuh defines states, matrices
and marked columns.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fused_backend.formula.expr import Expr, const, walk
from fused_backend.formula.simplify import FALSE, simplified
from fused_backend.ops.pairs.job import (
    COLUMN,
    COLUMNS,
    ROWS,
    Job,
    extents,
)
from fused_backend.ops.pairs.reductions import REDUCTIONS, terms_of

# The functions that are safe to constant-fold, because a kernel rounds them exactly as torch does.
_EXACT = ("add", "sub", "mul", "neg", "where")


class State(NamedTuple):
    kind: str  # a struct of states.cuh
    terms: tuple[Expr, Expr]  # each column's entry and weight


class Correction(NamedTuple):
    """The per-row values that complete a GEMM which ran in the softmax's sweep: see online.py."""

    finite_max: Expr  # the row maximum
    factor: Expr
    columns: tuple[Expr, ...]  # the indices of the marked columns
    scores: tuple[Expr, ...]  # the scores in those columns


class Sweep(NamedTuple):
    """One sweep. `reductions` pairs each reduction with the index of its state in `states`."""

    states: tuple[State, ...] = ()
    reductions: tuple[tuple[Expr, int], ...] = ()
    matrices: tuple[Expr, ...] = ()
    is_transposed: bool = False
    correction: Correction | None = None

    @property
    def terms(self) -> list[Expr]:
        return [*(term for state in self.states for term in state.terms), *self.matrices]

    def marks(self, job: Job) -> dict[Expr, Expr]:
        """Maps each test for one column of a row, such as `x0 == label`, to that column's index."""
        spans = extents(self.terms, job.inputs)
        tests = (x for x in parts_of_a_pair(self.terms, spans) if x.op == "int_eq")
        others = {x: x.args[x.args[0] is COLUMN] for x in tests if COLUMN in x.args}
        return {test: column for test, column in others.items() if spans[column] == ROWS}

    def unmarked_terms(self, job: Job) -> list[Expr]:
        """`terms`, simplified for a column that is not marked. The values are bitwise the same."""
        spans = extents(self.terms, job.inputs)
        known = {x: x for x, span in spans.items() if span != ROWS | COLUMNS}
        known |= dict.fromkeys(self.marks(job), FALSE)
        return [simplified(x, known, _EXACT) for x in self.terms]

    def takes_only_marks(self, job: Job) -> bool:
        are_sums = not self.matrices and all(x.kind == "Sum" for x in self.states)
        return are_sums and all(x is const(0) for x in self.unmarked_terms(job)[::2])


def parts_of_a_pair(terms: Sequence[Expr], spans: Mapping[Expr, int]) -> list[Expr]:
    """The subexpressions of `terms`, without descending into those that a record can hold.

    Those are the ones whose extent in `spans` is the row alone, the column alone, or neither.
    """
    return walk(*terms, parts=lambda x: () if spans.get(x) in (0, ROWS, COLUMNS) else x.args)


def sweeps_of(job: Job, matrices: Sequence[Expr]) -> tuple[Sweep, ...]:
    """Each reduction is in the first sweep that can take it, and the `matrices` are in the last."""
    levels: dict[Expr, int] = {}
    for expr in walk(*job.results):
        levels[expr] = max((levels[x] for x in expr.args), default=0) + (expr.op in REDUCTIONS)
    count = max([*levels.values(), *(levels[x] + 1 for x in matrices)])
    sweeps = [
        sweep_of([x for x, own in levels.items() if x.op in REDUCTIONS and own == level + 1])
        for level in range(count)
    ]
    return (*sweeps[:-1], *(x._replace(matrices=tuple(matrices)) for x in sweeps[-1:]))


def sweep_of(reductions: list[Expr]) -> Sweep:
    """A sweep that computes `reductions`, which share a state where they can.

    For example, `row_finite_max` has no weights, and uses the state of its entries' `row_exp_sum`.
    """
    states: list[State] = []
    numbers: dict[Expr, int] = {}
    for expr in sorted(reductions, key=lambda x: -len(x.args)):
        own, count = State(REDUCTIONS[expr.op].state, terms_of(expr)), len(expr.args) - 1
        alike = (x for x in states if x.kind == own.kind and x.terms[:count] == own.terms[:count])
        if (state := next(alike, own)) is own:
            states.append(own)
        numbers[expr] = states.index(state)
    return Sweep(tuple(states), tuple(numbers.items()))
