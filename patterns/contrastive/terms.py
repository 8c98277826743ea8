"""The formula of one entry of a matrix that is never stored: its leaves, and helpers for it.

Such a formula, also called a term, is an `Expr`, and its subexpressions are called its parts.
Besides the pointwise functions of the grammar, it may contain reductions along its row
(ops/pairs/reductions.py), whose arguments are again such formulas.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fused_backend.formula.expr import Expr, call, const, leaf, leaves, substituted, walk
from fused_backend.formula.simplify import simplified as simplified_formula
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, same, simplified
from fused_backend.graph.trace import Value
from fused_backend.ops.pairs.derive import differentiable_parts
from fused_backend.ops.pairs.job import COLUMNS, EXTENTS, ROWS
from fused_backend.ops.pairs.reductions import REDUCTIONS

# The reductions that give several results per row.
WITH_SEVERAL_RESULTS = ("gathered", "top", "tied_best", "chosen")
NO_SUCH_STEP = "the fused losses have no such step"
# Reducing columns uses the transposed product, which may round a score differently. A huge score
# would then no longer cancel against its row's maximum.
NORMALISED_ACROSS = "once their rows are normalised, their columns cannot be reduced"


class Refused(Exception):
    """The program does something with the logits that needs them in memory.

    In a report, the message follows "the logits go through <op> at <line>: ". `value` is the result
    of that op.
    """

    value: Value | None = None


@dataclass(frozen=True)
class Score:
    """The leaf for `<a[i], b[j]>`, where `a` is [m, d] and `b` is [n, d].

    `source` is the product in the program that it comes from.
    """

    a: Call
    b: Call
    m: Size = field(compare=False)
    n: Size = field(compare=False)
    d: Size = field(compare=False)
    dtype: torch.dtype
    source: Value
    trains: tuple[bool, bool] = field(compare=False)  # whether a and b require grad
    per_query: bool = False  # each row has its own candidates, so b is [M, N, D]
    role = "z"

    @property
    def trained(self) -> bool:
        return any(self.trains)

    @property
    def tensors(self) -> tuple[Call, ...]:
        return self.a, self.b


@dataclass(frozen=True)
class Given:
    """The leaf for a tensor that the program holds. ops/pairs/job.py lists the `role` letters."""

    role: str
    tensor: Call
    dtype: torch.dtype = torch.float32
    trained: bool = field(default=False, compare=False)
    is_number: bool = False  # a Python number that varies between calls; assumed to be finite

    @property
    def tensors(self) -> tuple[Call, ...]:
        return (self.tensor,)


@dataclass(frozen=True)
class Columns:
    """The leaf for an entry's column index. `width` is the number of columns."""

    tensor: Call
    width: Size = field(compare=False)
    width_term: Expr = field(compare=False)
    role, dtype, trained, tensors = "c", torch.int64, False, ()


def concatenated(parts: list[Call], dim: int = 0) -> Call:
    return Call(torch.cat, parts, dim) if len(parts) > 1 else parts[0]


class Outcome(NamedTuple):
    """How to compute the result of one of the program's reductions.

    `parts` has a formula and a row count for each block of rows that `cat` has stacked. `join`
    combines the parts' results, and `finish` turns that into the program's value.
    """

    parts: tuple[tuple[Expr, Size], ...]
    is_total: bool = False  # the joined rows are summed before `finish`
    finish: Callable[[Call], Call] = lambda rows: rows
    # A search overrides this, because its parts may also lie side by side.
    join: Callable[[list[Call]], Call] = concatenated

    @property
    def terms(self) -> list[Expr]:
        return [term for term, _ in self.parts]


def positions(count: Size, device: torch.device) -> Call:
    """The tensor `0, 1, 2, ...`. However the program spelled it, it becomes this one call."""
    return Call(torch.arange, count, device=device)


def ranking(entries: Call, largest: bool) -> Call:
    """Each row's column indices, sorted from the best entry to the worst.

    All NaNs are first replaced by the same NaN, because CUDA's sort orders them by their sign.
    """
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
    """The axes along which a formula varies, as a bit mask of `ROWS` and `COLUMNS`."""
    for x in walk(root, parts=lambda x: () if x in _extents else x.args):
        if x.op == "leaf":
            _extents[x] = EXTENTS.get(x.payload.role, ROWS | COLUMNS)
        elif x not in _extents:
            inherited = functools.reduce(int.__or__, (_extents[y] for y in x.args), 0)
            _extents[x] = ROWS if x.op in REDUCTIONS else inherited
    return _extents[root]


_trained: "weakref.WeakKeyDictionary[Expr, bool]" = weakref.WeakKeyDictionary()


def is_trained(root: Expr) -> bool:
    """Whether the formula passes a gradient to a leaf that requires grad."""
    for x in walk(root, parts=lambda x: () if x in _trained else differentiable_parts(x)):
        if x.op == "leaf":
            _trained[x] = x.payload.trained
        elif x not in _trained:
            _trained[x] = any(map(is_trained, differentiable_parts(x)))
    return _trained[root]


def differentiated_leaves(*roots: Expr) -> list[Expr]:
    """The leaves that the formulas' gradient reaches, whether or not they require grad."""
    return [x for x in walk(*roots, parts=differentiable_parts) if x.op == "leaf"]


def is_reduction(expr: Expr) -> bool:
    return expr.op in REDUCTIONS or expr.op in WITH_SEVERAL_RESULTS


def outer_parts(*roots: Expr) -> list[Expr]:
    """All subexpressions, except those inside a reduction."""
    return walk(*roots, parts=lambda x: () if is_reduction(x) else x.args)


def scores_among(parts: Sequence[Expr]) -> list[Score]:
    return [x.payload for x in parts if isinstance(x.payload, Score)]


def own_scores(reduction: Expr) -> list[Score]:
    """The scores that a reduction reads directly, and not through a nested reduction.

    Scores with no rows do not count: programs write `logits[:0].sum()` to get a zero that requires
    grad.
    """
    return [z for z in scores_among(outer_parts(*reduction.args)) if not same(z.m, 0)]


def over_all_pairs(*terms: Expr) -> list[Expr]:
    """The outermost reductions that read an all-pairs product, as opposed to a per-query one."""
    found = []
    for part in filter(is_reduction, outer_parts(*terms)):
        found += (
            [part] if any(not z.per_query for z in own_scores(part)) else over_all_pairs(*part.args)
        )
    return [*dict.fromkeys(found)]


def has_reduction(expr: Expr) -> bool:
    return any(map(is_reduction, outer_parts(expr)))


def as_pick(reduction: Expr) -> tuple[Expr, Expr] | None:
    """The entries' formula and the column index, if the reduction is a pick.

    A pick is written as the sum of a row that is zero in all columns but one.
    """
    if reduction.op != "row_sum" or (term := reduction.args[1]).op != "where":
        return None
    test, entries, others = term.args
    is_pick = test.op == "int_eq" and test.args[0] is reduction.args[0] and others is const(0)
    is_checked = is_pick and is_checked_against(test.args[1], test.args[0].payload.width_term)
    return (entries, test.args[1]) if is_checked else None


def is_checked_against(index: Expr, width: Expr) -> bool:
    """Whether the index is bounds-checked against exactly this width.

    An index that was checked against a whole row may still lie outside a piece of that row.
    """
    return index.op == "checked_index" and index.args[1] is width


def assuming(term: Expr, test: Expr, truth: Expr) -> Expr:
    """Simplifies `term` for the entries at which `test` equals `truth`.

    Reductions inside the term are left as they are, since they still see the whole row.
    """
    return simplified_formula(
        term, {x: x for x in outer_parts(term) if is_reduction(x)} | {test: truth}
    )


def values_read_by(*terms: Expr) -> list[Value]:
    """The program's values from which the formulas' leaves are computed."""
    return values_behind(x for payload in leaves(*terms) for x in payload.tensors)


def values_behind(tensors: Iterable[Call]) -> list[Value]:
    return [*dict.fromkeys(x.value for tensor in tensors for x in tensor.parts() if x.value)]


def is_scaled(term: Expr) -> bool:
    """Whether the term is a multiplication or a division by a finite, non-zero constant."""
    factor = term.args[1] if term.op in ("mul", "div") else term
    return factor is not term and factor.op == "const" and 0 < abs(factor.payload) < math.inf


def is_mask(term: Expr) -> bool:
    """Whether the term is a bool converted to 0 or 1."""
    return term.op == "where" and term.args[1:] == (const(1), const(0))


def is_finite(term: Expr) -> Expr:
    return call("lt", call("abs", term), math.inf)


def before_increasing(term: Expr) -> tuple[str, Expr] | None:
    """The function's name and its argument, if the term is `sqrt` or `log1p` of a value that is
    clamped at zero.

    Both functions are increasing, so a search can rank the argument instead. The order differs only
    where rounding makes ties. Both also map zero, infinity and NaN to themselves, so a factor of 0
    or 1 may move inside.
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


def trained_only_where(test: Expr, term: Expr) -> Expr:
    """`term`, whose leaves outside reductions get no gradient unless `test` holds.

    A zero gradient of the whole term would not do, since an infinite derivative makes it NaN.
    """
    parts = outer_parts(term)
    stops = {
        x: call("where", test, x, detached(x)) for x in parts if x.op == "leaf" and is_trained(x)
    }
    return substituted([term], stops | {x: x for x in parts if is_reduction(x)})[0]


def undetached(expr: Expr) -> Expr:
    return expr.args[0] if expr.op == "detach" else expr
