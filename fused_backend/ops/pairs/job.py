"""What one pass over all pairs is given, and what it is asked for.

A job's formula is `results(...)`. In it, x0 is the column's index and x1 the number of columns.
Each further input has a letter for its role, and takes one or more of the op's tensors:

    z  a[M, D], b[N, D]     the score <a[i], b[j]>
    y  a, b, [M, >= N]      the same, as `stored` has stored it
    r  [M]                  a number for each row
    c  [N]                  a number for each column
    s  []                   one number
    t  [M, N]               a matrix
    k  [M, K]               the columns that `gathered` takes, or only a result's shape
    g  [M, K], [M, K]       a matrix of zeros, to which the second is added at the first's columns
    e  [M, K]               a matrix with one number in each of a row's K equal segments

A result is a formula that does not vary along a row, which gives [M], or a call of an output.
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
from fused_backend.ops._grid import round_up
from fused_backend.ops._library import arithmetic_dtype
from fused_backend.ops.pairs.reductions import REDUCTIONS

COLUMN, WIDTH = leaf(Input(0)), leaf(Input(1))
FIRST_INPUT = 2
TENSORS = dict(z=2, y=3, r=1, c=1, s=1, t=1, k=1, g=2, e=1)
ROWS, COLUMNS = 1, 2  # the bits of an extent
EXTENTS = dict(r=ROWS, c=COLUMNS, s=0)

# The first argument of each is a formula f of a pair, and the last an input x.
OUTPUTS = (
    "times_b",  # f @ b [M, D], for the score x
    "times_a",  # f.T @ a [N, D]
    "times_both",  # the sum of those two, where a is b
    "column_sum",  # f.sum(0) [N]
    "matrix",  # f [M, N], in the dtype of x
    # f.topk(K, largest=the second argument).indices [M, K]. Ties go by their columns. If the third
    # is true, they are the columns of the best in each of K equal segments. The fourth is x0.
    "top",
    "gathered",  # f.gather(1, x) [M, K], where x may also be a `top` among the earlier results
    # [M, K, 2]: f.amax() or f.amin() in each of K equal segments, and how many entries equal it.
    # The other arguments are those of `top`.
    "tied_best",
    "stored",  # f [M, >= N], in the dtype of the score x, whose place it takes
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
        """With their roles."""
        return {leaf(Input(n)): role for n, role in enumerate(self.roles, FIRST_INPUT)}

    @functools.cached_property
    def extents(self) -> dict[Expr, int]:
        return extents(self.results, self.inputs)

    @functools.cached_property
    def by_rows(self) -> "Job":
        """With each `total` left as a number for each row."""
        return Job(self.roles, tuple(x.args[0] if x.op == "total" else x for x in self.results))

    @property
    def scores(self) -> list[Expr]:
        return [x for x, role in self.inputs.items() if role in "zy"]

    @property
    def has_one_score(self) -> bool:
        """Beside which it reads only numbers and vectors."""
        return self.roles.count("z") == 1 and set(self.roles) <= set("zrcs")

    @property
    def expanded(self) -> list[Expr]:
        """The inputs whose matrices are written out, a few rows at a time."""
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
        """That of the first score. The others have as many rows."""
        return self.tensors[self.job.scores[0]][0]

    @property
    def shape(self) -> tuple[int, int]:
        a, b, *_ = self.tensors[self.job.scores[0]]
        return a.shape[0], b.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        """That of the arithmetic."""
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
    """Rows of scores start on cache lines."""
    return round_up(n, 64)


def is_integer(expr: Expr) -> bool:
    function = REDUCTIONS.get(expr.op) or POINTWISE.get(expr.op)
    return function is not None and function.is_integer


def extents(roots: Iterable[Expr], roles: dict[Expr, str]) -> dict[Expr, int]:
    """For each part, whether it varies along the `ROWS` and along the `COLUMNS`."""
    found = {x: EXTENTS.get(role, ROWS | COLUMNS) for x, role in roles.items()}
    found |= {COLUMN: COLUMNS, WIDTH: 0}
    for expr in walk(*roots):
        if expr not in found:
            inherited = functools.reduce(int.__or__, (found[x] for x in expr.args), 0)
            found[expr] = ROWS if expr.op in REDUCTIONS else inherited
    return found


def _make(name: str, *args: Expr) -> Expr:
    return Expr(name, args) if name in (*REDUCTIONS, *OUTPUTS, "results") else call(name, *args)
