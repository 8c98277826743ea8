"""A job: the inputs and the results of one forward or backward pass over all pairs.

A pair (i, j) is row i of a with row j of b, and so row i and column j of an M x N matrix.

A job's formula is `results(...)`. In it, x0 is the column's index and x1 the number of columns.
Each further input has a letter for its role, and takes one or more of the op's tensors:

    z  a[M, D], b[N, D]     the score <a[i], b[j]>
    y  a, b, [M, >= N]      a score that an earlier job has saved with the output `stored`
    r  [M]                  a number for each row
    c  [N]                  a number for each column
    s  []                   a scalar
    t  [M, N]               a matrix
    k  [M, K]               the column indices for `gathered`; other outputs use only its shape
    g  [M, K], [M, K]       a sparse matrix: column indices, and values that are added there
    e  [M, K]               a matrix that is constant within each of a row's K equal segments

A result is either a formula that is constant along each row, which gives a tensor [M], or a call of
one of `OUTPUTS`.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from fused_backend.formula.expr import Expr, Input, call, leaf, walk
from fused_backend.formula.grammar import POINTWISE
from fused_backend.formula.text import parse_with, unparse
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._grid import round_up
from fused_backend.ops.pairs.reductions import REDUCTIONS

COLUMN, WIDTH = leaf(Input(0)), leaf(Input(1))
FIRST_INPUT = 2
TENSORS = dict(z=2, y=3, r=1, c=1, s=1, t=1, k=1, g=2, e=1)
ROWS, COLUMNS = 1, 2  # an extent is a mask of these bits: the indices that a value depends on
EXTENTS = dict(r=ROWS, c=COLUMNS, s=0)

# The kinds of result other than one number per row. The first argument of each is a per-pair
# formula f, and the last is an input x.
OUTPUTS = (
    "times_b",  # f @ b [M, D], for the score x
    "times_a",  # f.T @ a [N, D]
    "times_both",  # the sum of those two, when a and b are the same tensor
    "column_sum",  # f.sum(0) [N]
    "matrix",  # f [M, N], in the dtype of x
    # top(f, largest, by_segments, x0, x) is f.topk(K, largest=largest).indices [M, K], where x has
    # that shape. The lowest column wins a tie. With `by_segments`, it is instead the best column in
    # each of K equal segments.
    "top",
    "gathered",  # f.gather(1, x) [M, K], where x may also be a `top` among the earlier results
    # [M, K, 2]: f.amax() or f.amin() in each of K equal segments, and how many entries equal it.
    # The other arguments are those of `top`.
    "tied_best",
    "stored",  # f [M, >= N], in the dtype of the score x, which it overwrites
    "total",  # f.sum(), where f does not vary along a row. Only the public op takes this.
)
TIMES_B, TIMES_A = ("times_b", "times_both"), ("times_a", "times_both")  # those with that product


@dataclass(frozen=True, eq=False)
class Job:
    roles: str
    results: tuple[Expr, ...]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(roles: str, formula: str) -> "Job":
        return Job(roles, parse_with(_make, formula).args)

    @functools.cached_property
    def formula(self) -> str:
        return unparse(Expr("results", self.results))

    @functools.cached_property
    def inputs(self) -> dict[Expr, str]:
        """Maps each input's leaf to its role."""
        return {leaf(Input(n)): role for n, role in enumerate(self.roles, FIRST_INPUT)}

    @functools.cached_property
    def extents(self) -> dict[Expr, int]:
        return extents(self.results, self.inputs)

    @functools.cached_property
    def by_rows(self) -> "Job":
        """This job without its final sums: each `total(f)` becomes f, with one number per row."""
        return Job(self.roles, tuple(x.args[0] if x.op == "total" else x for x in self.results))

    @property
    def scores(self) -> list[Expr]:
        return [x for x, role in self.inputs.items() if role in "zy"]

    @property
    def has_one_score(self) -> bool:
        """Whether the inputs are one score of role z, and otherwise only scalars and vectors."""
        return self.roles.count("z") == 1 and set(self.roles) <= set("zrcs")

    @property
    def expanded(self) -> list[Expr]:
        """The inputs that are expanded into dense matrices, a few rows at a time."""
        return [x for x, role in self.inputs.items() if role in "ge"]

    def named(self, *outputs: str) -> list[Expr]:
        return [x for x in self.results if x.op in outputs]

    def bind(self, tensors: Sequence[Tensor]) -> "Operands":
        ends = [0, *accumulate(TENSORS[role] for role in self.roles)]
        groups = (tuple(tensors[a:b]) for a, b in pairwise(ends))
        return Operands(self, dict(zip(self.inputs, groups, strict=True)))


@dataclass(frozen=True, eq=False)
class Operands:
    """A job with its tensors."""

    job: Job
    tensors: dict[Expr, tuple[Tensor, ...]]

    @property
    def a(self) -> Tensor:
        """The operand a of the first score. That of any other score has as many rows."""
        return self.tensors[self.job.scores[0]][0]

    @property
    def shape(self) -> tuple[int, int]:
        a, b, *_ = self.tensors[self.job.scores[0]]
        return a.shape[0], b.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the formula is computed."""
        return arithmetic_dtype(self.a.dtype)

    def empty_results(self) -> list[Tensor]:
        return [self._empty(x) for x in self.job.results]

    def _empty(self, result: Expr) -> Tensor:
        (m, n), new = self.shape, self.a.new_empty
        if result.op not in OUTPUTS:
            return new(m, dtype=torch.int64 if is_integer(result) else self.dtype)
        if result.op == "column_sum":
            return new(n, dtype=self.dtype)
        x = result.args[-1]
        first, *others = self.tensors[x.args[-1] if x.op == "top" else x]
        if result.op in ("top", "gathered"):
            return new(first.shape, dtype=torch.int64 if result.op == "top" else self.dtype)
        if result.op == "tied_best":
            return new((*first.shape, 2), dtype=self.dtype)
        if result.op == "stored":
            return first.new_empty((m, padded_width(n)))
        like = others[0] if result.op == "times_a" else first
        return like.new_empty(like.shape)


def padded_width(n: int) -> int:
    """The row stride of stored scores, in elements, which starts every row on a cache line."""
    return round_up(n, 64)


def is_integer(expr: Expr) -> bool:
    function = REDUCTIONS.get(expr.op) or POINTWISE.get(expr.op)
    return function is not None and function.is_integer


def extents(roots: Iterable[Expr], roles: dict[Expr, str]) -> dict[Expr, int]:
    """The extent of each subexpression: a mask of the indices that it depends on.

    `ROWS` is set if it differs from row to row, and `COLUMNS` if it differs from column to column.
    """
    found = {x: EXTENTS.get(role, ROWS | COLUMNS) for x, role in roles.items()}
    found |= {COLUMN: COLUMNS, WIDTH: 0}
    for expr in walk(*roots):
        if expr not in found:
            inherited = functools.reduce(int.__or__, (found[x] for x in expr.args), 0)
            found[expr] = ROWS if expr.op in REDUCTIONS else inherited
    return found


def _make(name: str, *args: Expr) -> Expr:
    return Expr(name, args) if name in (*REDUCTIONS, *OUTPUTS, "results") else call(name, *args)
