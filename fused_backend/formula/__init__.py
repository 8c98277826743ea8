"""Pointwise formulas.

A formula is extracted from the user's program, passed to an op as text, and compiled into the op's
kernel.
"""

from fused_backend.formula.derive import gradients
from fused_backend.formula.emit import functor
from fused_backend.formula.expr import UPSTREAM, Expr, FormulaError, Input, evaluate
from fused_backend.formula.text import parse, unparse

__all__ = [
    "UPSTREAM",
    "Expr",
    "FormulaError",
    "Input",
    "evaluate",
    "functor",
    "gradients",
    "parse",
    "unparse",
]
