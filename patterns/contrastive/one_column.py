"""Splits a formula that treats one column per row specially, as a one-hot label or `eye` does."""

import math
from typing import NamedTuple

import torch

from fused_backend.formula.expr import Expr, call
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.formula.simplify import FALSE, TRUE, simplified
from fused_backend.graph.sizes import Size
from fused_backend.ops.pairs.job import COLUMNS
from fused_backend.patterns.contrastive.frames import Side
from fused_backend.patterns.contrastive.pieces import Piece, pick
from fused_backend.patterns.contrastive.structure import is_position_below, tests_of_one_column
from fused_backend.patterns.contrastive.terms import assuming, extent, is_checked_against, size_term


class OneColumn(NamedTuple):
    """`own` is the formula in the column where `test` holds, and `others` in all other columns."""

    test: Expr
    own: Expr
    others: Expr
    device: torch.device

    @property
    def columns(self) -> Expr:
        return self.test.args[0]

    @property
    def column(self) -> Expr:
        return self.test.args[1]

    def masked(self, term: Expr) -> Expr:
        return call("where", self.test, -math.inf, term)

    def entry(self, term: Expr, if_none: float = 0) -> Expr:
        """The value of `term` in the special column, or `if_none` in a row that has none."""
        width = self.columns.payload.width
        is_inside = is_a_column(self.column, width, self.device)
        if extent(term) & COLUMNS:
            index = simplified(call("int_where", is_inside, self.column, NO_INDEX))
            term = pick([Piece(Side(width), self.columns, term)], index, self.device)
        return simplified(call("where", is_inside, term, if_none))


def one_column(term: Expr, columns: Expr, device: torch.device) -> OneColumn | None:
    if len(tests := tests_of_one_column(term, columns)) != 1:
        return None
    own, others = (assuming(term, tests[0], truth) for truth in (TRUE, FALSE))
    return OneColumn(tests[0], own, others, device)


def is_a_column(index: Expr, width: Size, device: torch.device) -> Expr:
    """The formula that tests whether a row's index lies in `[0, width)`."""
    end = size_term(width, device)
    if is_checked_against(index, end) or is_position_below(index, width):
        return TRUE
    return call("logical_and", call("int_lt", -1, index), call("int_lt", index, end))
