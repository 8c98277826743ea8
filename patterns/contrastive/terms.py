"""The formula of one entry of a matrix that is never computed: its leaves, and how it is built.

Such a formula is an `Expr`. Beside the grammar's functions it may hold reductions along its row
(ops/pairs/reductions.py), whose own arguments are such formulas again.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fused_backend.formula.expr import Expr, call, const, leaf, leaves, walk
from fused_backend.formula.simplify import simplified as simplified_formula
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, same, simplified
from fused_backend.graph.trace import Value
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.ops.pairs.job import COLUMNS, EXTENTS, ROWS
from fused_backend.ops.pairs.reductions import REDUCTIONS

WITH_SEVERAL_RESULTS = ("gathered", "top", "tied_best", "chosen")  # in each row
NO_SUCH_STEP = "the fused losses have no such step"
# The transposed product may round a score differently, and a huge one would then no longer cancel
# against its row's maximum.
NORMALISED_ACROSS = "once their rows are normalised, their columns cannot be reduced"


class Refused(Exception):
    """The program does something with the logits that needs them in memory.

    The reason follows "the logits go through <op> at <line>: ", and `value` is that op's.
    """

    value: Value | None = None


@dataclass(frozen=True)
class Score:
    """`<a[i], b[j]>`, from the program's product `source`."""

    a: Call
    b: Call
    m: Size = field(compare=False)
    n: Size = field(compare=False)
    d: Size = field(compare=False)
    dtype: torch.dtype
    source: Value
    trains: tuple[bool, bool] = field(compare=False)  # a and b
    per_query: bool = False  # b is [M, N, D]
    role = "z"

    @property
    def trained(self) -> bool:
        return any(self.trains)

    @property
    def tensors(self) -> tuple[Call, ...]:
        return self.a, self.b


@dataclass(frozen=True)
class Given:
    """A tensor of the program's, in one of the roles of ops/pairs/job.py."""

    role: str
    tensor: Call
    dtype: torch.dtype = torch.float32
    trained: bool = field(default=False, compare=False)
    is_number: bool = False  # a Python number that changes, which is taken to be finite

    @property
    def tensors(self) -> tuple[Call, ...]:
        return (self.tensor,)


@dataclass(frozen=True)
class Columns:
    """The index of the column."""

    tensor: Call
    width: Size = field(compare=False)
    width_term: Expr = field(compare=False)
    role, dtype, trained, tensors = "c", torch.int64, False, ()


def concatenated(parts: list[Call], dim: int = 0) -> Call:
    return Call(torch.cat, parts, dim) if len(parts) > 1 else parts[0]


class Outcome(NamedTuple):
    """A reduction's result: a formula for the rows of each piece that lies above the next."""

    parts: tuple[tuple[Expr, Size], ...]
    is_total: bool = False  # it is the sum over all rows
    finish: Callable[[Call], Call] = lambda rows: rows
    join: Callable[[list[Call]], Call] = concatenated  # A search also has pieces side by side.

    @property
    def terms(self) -> list[Expr]:
        return [term for term, _ in self.parts]


def positions(count: Size, device: torch.device) -> Call:
    """`0, 1, 2, ...`. However the program has spelled them, they are this one call."""
    return Call(torch.arange, count, device=device)


def ranking(entries: Call, largest: bool) -> Call:
    """Each row's columns, the best first. CUDA's sort would go by the sign of a NaN."""
    entries = entries.where(entries.eq(entries), math.nan)
    return entries.argsort(dim=1, stable=True, descending=largest)


def column_index(width: Size, device: torch.device) -> Expr:
    return leaf(Columns(positions(width, device), width, size_term(width, device)))


def row_index(rows: Size, device: torch.device) -> Expr:
    return leaf(Given("r", positions(rows, device), torch.int64))


def size_term(size: Size, device: torch.device) -> Expr:
    if isinstance(size := simplified(size), int):
        return const(size)
    tensor = Call(torch.full, (), size, dtype=torch.int64, device=device)
    return leaf(Given("s", tensor, torch.int64, is_number=True))


_extents: "weakref.WeakKeyDictionary[Expr, int]" = weakref.WeakKeyDictionary()


def extent(root: Expr) -> int:
    """Whether it varies along the `ROWS` and along the `COLUMNS`."""
    for x in walk(root, parts=lambda x: () if x in _extents else x.args):
        if x.op == "leaf":
            _extents[x] = EXTENTS.get(x.payload.role, ROWS | COLUMNS)
        elif x not in _extents:
            inherited = functools.reduce(int.__or__, (_extents[y] for y in x.args), 0)
            _extents[x] = ROWS if x.op in REDUCTIONS else inherited
    return _extents[root]


_trained: "weakref.WeakKeyDictionary[Expr, bool]" = weakref.WeakKeyDictionary()


def is_trained(root: Expr) -> bool:
    """Whether a gradient reaches one of its leaves."""
    for x in walk(root, parts=lambda x: () if x in _trained else differentiable_parts(x)):
        if x.op == "leaf":
            _trained[x] = x.payload.trained
        elif x not in _trained:
            _trained[x] = any(map(is_trained, differentiable_parts(x)))
    return _trained[root]


def is_reduction(expr: Expr) -> bool:
    return expr.op in REDUCTIONS or expr.op in WITH_SEVERAL_RESULTS


def outer_parts(*roots: Expr) -> list[Expr]:
    """All parts but those inside a reduction."""
    return walk(*roots, parts=lambda x: () if is_reduction(x) else x.args)


def scores_among(parts: Sequence[Expr]) -> list[Score]:
    return [x.payload for x in parts if isinstance(x.payload, Score)]


def own_scores(reduction: Expr) -> list[Score]:
    """Those whose entries it reduces, without those of the reductions that it uses.

    Scores of no rows do not count. `logits[:0].sum()` is how programs make a zero with a gradient.
    """
    return [z for z in scores_among(outer_parts(*reduction.args)) if not same(z.m, 0)]


def over_all_pairs(*terms: Expr) -> list[Expr]:
    """The outermost reductions that take a product of all pairs."""
    found = []
    for part in filter(is_reduction, outer_parts(*terms)):
        found += (
            [part] if any(not z.per_query for z in own_scores(part)) else over_all_pairs(*part.args)
        )
    return [*dict.fromkeys(found)]


def has_reduction(expr: Expr) -> bool:
    return any(map(is_reduction, outer_parts(expr)))


def as_pick(reduction: Expr) -> tuple[Expr, Expr] | None:
    """The formula and the index, if it is the sum of a row that has only one entry."""
    if reduction.op != "row_sum" or (term := reduction.args[1]).op != "where":
        return None
    test, entries, others = term.args
    is_pick = test.op == "int_eq" and test.args[0] is reduction.args[0] and others is const(0)
    is_checked = is_pick and is_checked_against(test.args[1], test.args[0].payload.width_term)
    return (entries, test.args[1]) if is_checked else None


def is_checked_against(index: Expr, width: Expr) -> bool:
    """An index that was checked against a whole row may lie outside a piece of that row."""
    return index.op == "checked_index" and index.args[1] is width


def assuming(term: Expr, test: Expr, truth: Expr) -> Expr:
    """For the entries at which `test` has this truth. Its row's reductions still see all others."""
    return simplified_formula(
        term, {x: x for x in outer_parts(term) if is_reduction(x)} | {test: truth}
    )


def values_read_by(*terms: Expr) -> list[Value]:
    """The program's values behind the leaves."""
    return values_behind(x for payload in leaves(*terms) for x in payload.tensors)


def values_behind(tensors: Iterable[Call]) -> list[Value]:
    return [*dict.fromkeys(x.value for tensor in tensors for x in tensor.parts() if x.value)]


def is_scaled(term: Expr) -> bool:
    """Whether it multiplies or divides by a constant that is neither zero nor infinite."""
    factor = term.args[1] if term.op in ("mul", "div") else term
    return factor is not term and factor.op == "const" and 0 < abs(factor.payload) < math.inf


def is_mask(term: Expr) -> bool:
    """Whether it is a truth value, as 0 or 1."""
    return term.op == "where" and term.args[1:] == (const(1), const(0))


def is_finite(term: Expr) -> Expr:
    return call("lt", call("abs", term), math.inf)


def before_increasing(term: Expr) -> tuple[str, Expr] | None:
    """The function's name and argument, if the entries are a root or a `log1p` of what is not
    negative. That has the same order, but for ties by rounding.

    Both keep zero, infinity and NaN as they are, so a factor of 0 or 1 may move inside.
    """
    for entries, mask in (term.args, term.args[::-1]) if term.op == "mul" else ():
        if is_mask(mask) and entries.op != "mul" and (inner := before_increasing(entries)):
            return inner[0], inner[1] * mask
    if term.op not in ("sqrt", "log1p"):
        return None
    (x,) = term.args
    has_floor = x.op == "relu" or (x.op == "clamp_min" and x.args[1] is const(0))
    return (term.op, x) if has_floor else None


def detached(expr: Expr) -> Expr:
    has_none = expr.op in ("detach", "const") or expr.is_bool
    return expr if has_none else call("detach", expr)


def undetached(expr: Expr) -> Expr:
    return expr.args[0] if expr.op == "detach" else expr
