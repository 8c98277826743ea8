"""Emits formulas as plain torch ops, for the parts of a loss that the fused ops do not compute."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fused_backend.formula.expr import Expr, const, walk
from fused_backend.formula.grammar import NO_INDEX, POINTWISE
from fused_backend.graph.call import Call, checked_index
from fused_backend.graph.sizes import is_one, known
from fused_backend.graph.trace import Value
from fused_backend.graph.values import rounded
from fused_backend.graph.work import Cost
from fused_backend.ops.pairs.job import COLUMNS, ROWS
from fused_backend.ops.pairs.reductions import LARGEST
from fused_backend.ops.search import CHOSEN_SCORES
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.terms import (
    WITH_SEVERAL_RESULTS,
    Given,
    Outcome,
    Score,
    extent,
    is_reduction,
    is_trained,
    own_scores,
    ranking,
    row_index,
)

_DTYPES = {"b": torch.bool, "i": torch.int64}


class Plan(NamedTuple):
    """The calls that compute a loss's results, and the cost of each fused op among them."""

    loss: Loss  # as planned; its results may be later values than those first matched
    replacements: dict[Value, Call]
    costs: list[Cost]
    is_whole: bool = False  # whether each trained op is a whole hand-written cross-entropy


class Evaluator:
    """Turns formulas into `Call`s.

    `answer` returns the call for a formula that a fused op computes, and None for any other. It
    must handle every reduction of all-pairs scores.
    """

    def __init__(
        self, device: torch.device, answer: Callable[[Expr], Call | None] = lambda _: None
    ) -> None:
        self.device, self._answer = device, answer
        self._vectors: dict[Expr, Call] = {}

    def outcome(self, outcome: Outcome) -> Call:
        parts = [
            self.vector(term) if term.op in WITH_SEVERAL_RESULTS else self.vector(term).expand(rows)
            for term, rows in outcome.parts
        ]
        rows = outcome.join(parts)
        return outcome.finish(rows.sum() if outcome.is_total else rows)

    def vector(self, term: Expr) -> Call:
        """The call for a formula that varies only by row, only by column, or not at all."""
        if term not in self._vectors:
            self._vectors[term] = self._answer(term) or self._computed(term)
        return self._vectors[term]

    def indices(self, term: Expr) -> Call:
        return self._constant(term, torch.int64) if term.op == "const" else self.vector(term).long()

    def entry(
        self,
        term: Expr,
        columns: Expr,
        index: Expr,
        given: Mapping[Expr, Call] = {},
        trained_rows: Call | None = None,
    ) -> Call:
        """Each row's entry at column `index`, computed directly from rows of the operands.

        The result is arbitrary in a row whose index is `NO_INDEX`. An infinite derivative in such a
        row would turn its zero gradient into NaN, unless the mask `trained_rows` detaches the row.
        """
        index = unchecked(index)
        at = self.indices(index)
        at = at.where(at.ne(NO_INDEX), 0) if may_be_missing(index) else at

        def read(x: Expr) -> Call:
            if isinstance(z := x.payload, Score):
                return self._scores_at(z, index, at)
            if x is columns:
                return at
            if z.role == "c":
                return _widened(z).index_select(0, at.reshape(-1))
            return z.tensor.gather(1, at.expand(Call("size", z.tensor, 0)).unsqueeze(1)).squeeze(1)

        def stopped(x: Expr, value: Call) -> Call:
            is_stopped = trained_rows and is_trained(x)
            return value.where(trained_rows, value.detach()) if is_stopped else value

        return self._by_column(
            term,
            lambda x: stopped(x, read(x)),
            lambda x: stopped(x, self.vector(x)),
            {x: stopped(x, value) for x, value in given.items()},
        )

    def _scores_at(self, z: Score, index: Expr, at: Call) -> Call:
        """Each row's score in the column `at`, which is the value of `index`."""

        def dotted(rows_of_b: Call) -> Call:
            return (z.a.float() * rows_of_b.float()).sum(1)

        if z.per_query:
            return dotted(z.b.gather(1, at.reshape(-1, 1, 1).expand(z.m, 1, z.d)).squeeze(1))
        if index is row_index(z.m, self.device) and known(z.m <= z.n):
            return dotted(z.b.narrow(0, 0, z.m))
        if not (z.trains[1] and z.dtype.itemsize == 2 and extent(index) & ROWS):
            return dotted(z.b.index_select(0, at.reshape(-1)))
        # The backward of `index_select` would add up b's gradient in 16 bits, and a float32 copy of
        # b may be larger than the scores. So a term that is zero carries that gradient instead.
        scores = dotted(z.b.detach().index_select(0, at.reshape(-1)))
        zeros, columns = scores.new_zeros((z.m, 1)), at.expand(z.m).unsqueeze(1)
        return scores + Call(CHOSEN_SCORES, zeros, columns, z.a.detach(), z.b, False).squeeze(1)

    def _computed(self, term: Expr) -> Call:
        if term.op == "const":
            return self._constant(term, torch.float32)
        if term.op == "leaf":
            return term.payload.tensor
        return self._reduced(term) if is_reduction(term) else self._applied(term, self.vector)

    def _reduced(self, reduction: Expr) -> Call:
        """A reduction without all-pairs scores, such as one over InfoNCE's positive logit."""
        assert all(z.per_query for z in own_scores(reduction))
        if reduction.op == "gathered":
            term, columns = reduction.args
            if columns.op == "top":
                return self._all_entries(columns).gather(1, self.vector(columns))
            return self.matrix(term).gather(1, columns.payload.tensor)
        if reduction.op == "top":
            _, largest, _, _, like = reduction.args
            entries, k = self._all_entries(reduction), Call("size", like.payload.tensor, 1)
            return ranking(entries, bool(largest.payload)).narrow(1, 0, k)
        columns, term, *weights = reduction.args
        is_single = is_one(columns.payload.width)
        entries = self.matrix(term).float()
        if not extent(term) & COLUMNS:
            entries = entries.expand(-1, columns.payload.width)
        if reduction.op in ("row_finite_max", "row_exp_sum"):
            row_max = entries.detach().nan_to_num(-LARGEST)
            row_max = row_max if is_single else row_max.amax(1, keepdim=True)
            if not weights:
                return row_max.squeeze(1)
            entries = (entries - row_max).exp()
            entries = entries if weights[0] is const(1) else entries * self.matrix(weights[0])
        if reduction.op in ("row_max", "row_argmax"):
            values, indices = entries.max(1).unpacked(2)
            return values if reduction.op == "row_max" else indices
        return entries.amax(1) if reduction.op == "row_amax" else entries.sum(1)

    def _all_entries(self, top: Expr) -> Call:
        term, _, _, columns, like = top.args
        rows = Call("size", like.payload.tensor, 0)
        return self.matrix(term).float().expand(rows, columns.payload.width)

    def matrix(self, term: Expr) -> Call:
        """The call for all entries of a formula, as a matrix. Either dimension may have size 1."""

        def read(x: Expr) -> Call:
            if isinstance(z := x.payload, Score):
                return (z.a.float().unsqueeze(1) * z.b.float()).sum(2)
            return self.vector(x).unsqueeze(0) if extent(x) == COLUMNS else z.tensor

        return self._by_column(term, read, self._as_column, {})

    def at_columns(
        self, term: Expr, columns: Expr, chosen: Call, scores: Mapping[Score, Call]
    ) -> Call:
        """The entries in the `chosen` columns of each row, given each product's `scores` there."""

        def read(x: Expr) -> Call:
            if isinstance(x.payload, Score) or x is columns:
                return chosen if x is columns else scores[x.payload]
            if x.payload.role == "c":
                return _widened(x.payload).take(chosen)
            return x.payload.tensor.gather(1, chosen)

        return self._by_column(term, read, self._as_column, {})

    def _as_column(self, term: Expr) -> Call:
        vector = self.vector(term)
        return vector.unsqueeze(1) if extent(term) & ROWS else vector.reshape(1, 1)

    def _by_column(
        self,
        term: Expr,
        read: Callable[[Expr], Call],
        of_rows: Callable[[Expr], Call],
        given: Mapping[Expr, Call],
    ) -> Call:
        """Emits `term`, using `read` for the leaves that vary along a row, and `of_rows` for the
        subexpressions that are constant within a row.
        """
        values = dict(given)

        def value_of(x: Expr) -> Call:
            return values[x] if extent(x) & COLUMNS else of_rows(x)

        for x in walk(
            term, parts=lambda x: x.args if extent(x) & COLUMNS and x not in given else ()
        ):
            if x not in values and extent(x) & COLUMNS:
                values[x] = read(x) if x.op == "leaf" else self._applied(x, value_of)
        return value_of(term)

    def _applied(self, term: Expr, value_of: Callable[[Expr], Call]) -> Call:
        function = POINTWISE[term.op]
        are_numbers = all(x.op == "const" for x, y in zip(term.args, function.takes) if y == "s")  # noqa: B905

        def argument(x: Expr, kind: str) -> Any:
            dtype = _DTYPES.get(kind, torch.float32)
            if x.op != "const":
                return value_of(x).to(dtype)
            return (
                x.payload
                if kind == "c" or (kind == "s" and are_numbers)
                else self._constant(x, dtype)
            )

        return _IN_A_GRAPH.get(term.op, function.torch)(*map(argument, term.args, function.takes))

    def _constant(self, number: Expr, dtype: torch.dtype) -> Call:
        is_integer = dtype == torch.int64
        value = int(number.payload) if is_integer else rounded(number.payload, torch.float32)
        return Call(torch.full, (), value, dtype=dtype, device=self.device)


def unchecked(index: Expr) -> Expr:
    """The index without its bounds check, for a use that checks it anyway."""
    return unchecked(index.args[0]) if index.op == "checked_index" else index


def may_be_missing(index: Expr) -> bool:
    return const(NO_INDEX) in walk(index, parts=lambda x: () if is_reduction(x) else x.args)


def _widened(vector: Given) -> Call:
    """A vector with a number for each column, ready to be indexed by every row.

    Backward adds up the rows' gradients in the vector's dtype, one at a time. In bfloat16 a sum of
    ones would stop growing at 256, so a trained vector is converted to float32 first.
    """
    return vector.tensor.float() if vector.trained else vector.tensor


def _logistic_loss(*tensors: Call) -> Call:
    x, target, pos_weight = map(Call(torch.broadcast_tensors, *tensors).item_at, range(3))
    return Call(
        F.binary_cross_entropy_with_logits, x, target, reduction="none", pos_weight=pos_weight
    )


# Replacements for the grammar's torch functions that cannot be put into an FX graph as they are.
_IN_A_GRAPH: dict[str, Callable[..., Any]] = {
    "clamp": torch.clamp,
    "gelu": F.gelu,
    "logsigmoid": F.logsigmoid,
    "logistic_loss": _logistic_loss,
    "round_float16": lambda x: x.half().float(),
    "round_bfloat16": lambda x: x.bfloat16().float(),
    "checked_index": checked_index,
}
