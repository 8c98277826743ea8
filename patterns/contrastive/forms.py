"""The logits that the hand-written kernels support: a scaled, biased and soft-capped product."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from fused_backend.formula.expr import Expr, leaves
from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Scalar
from fused_backend.graph.sizes import same
from fused_backend.ops.pairs.job import COLUMNS, ROWS
from fused_backend.patterns.contrastive.evaluate import Evaluator
from fused_backend.patterns.contrastive.slopes import huge_parts
from fused_backend.patterns.contrastive.terms import Score, extent, is_trained, row_index

_SMALLEST = torch.finfo(torch.float32).tiny
# Replaces a soft cap's bound of zero, because the bound is used as a divisor.
_BOUND_FOR_ZERO = 2.0**-100


@dataclass(frozen=True)
class Form:
    """Logits of the form `cap(scalar * score + bias)`, with -inf in column `excluded` of each row.

    The cap is a scaled `tanh`, whose bound is `softcap * softcap_scale`. The bias has one number
    per column or, with `is_uniform`, one number for all.
    """

    score: Score
    scalar: Scalar = field(default_factory=Scalar)
    bias: Call | None = None
    is_uniform: bool = True
    softcap: float | None = None
    softcap_scale: Call | None = None
    excluded: Expr | None = None
    # Whether the bias was multiplied by a tensor. If that tensor is infinite, this form gives NaN
    # where eager gives an infinity.
    needs_finite_scale: bool = field(default=False, compare=False)

    @property
    def is_plain(self) -> bool:
        return not (self.score.per_query or self.bias or self.softcap or self.excluded)

    @property
    def diagonal(self) -> Expr | None:
        """The per-row index that picks the diagonal, or None if the scores are not square."""
        z = self.score
        return row_index(z.m, z.source.device) if same(z.m, z.n) else None

    def transposed(self) -> "Form | None":
        z = self.score
        if z.per_query or not self.is_uniform or self.excluded not in (None, self.diagonal):
            return None
        return replace(self, score=replace(z, a=z.b, b=z.a, m=z.n, n=z.m, trains=z.trains[::-1]))

    def over(self, other: "Form") -> float | None:
        """The constant by which `other` is multiplied to give this form."""
        if self == other:
            return 1.0
        rescaled = replace(self, scalar=replace(self.scalar, number=other.scalar.number))
        is_multiple = rescaled == other and not (self.bias or self.softcap or self.excluded)
        return self.scalar.number / other.scalar.number if is_multiple else None

    def times(self, scalar: Scalar | None) -> "Form | None":
        """This form times `scalar`, or None if that has no such form.

        The constant factors are multiplied together first, so their product must fit in float32.
        """
        if not scalar or not _SMALLEST <= abs(self.scalar.number * scalar.number) <= 1 / _SMALLEST:
            return None
        cap_scale = self.softcap_scale
        if self.softcap and scalar.tensor:
            if scalar.may_be_infinite:
                return None
            bound = scalar.tensor.masked_fill(scalar.tensor.eq(0), _BOUND_FOR_ZERO)
            scalar, cap_scale = (
                replace(scalar, tensor=bound),
                cap_scale * bound if cap_scale else bound,
            )
        return replace(
            self,
            scalar=self.scalar * scalar,
            bias=self.bias and scalar.times(self.bias.float()),
            softcap=self.softcap and self.softcap * abs(scalar.number),
            softcap_scale=cap_scale,
            needs_finite_scale=self.needs_finite_scale
            or bool(self.bias and scalar.may_be_infinite),
        )

    def plus(self, bias: Call, is_uniform: bool) -> "Form | None":
        total = self.bias.float() + bias if self.bias else bias
        is_uniform &= self.is_uniform
        return None if self.softcap else replace(self, bias=total, is_uniform=is_uniform)


Join = Callable[[Form, Form], Form | None]


def form_of(term: Expr, evaluator: Evaluator, join: Join = lambda *_: None) -> Form | None:
    """The `Form` of `term`, or None. For a sum of two forms, `join` may return a single one."""
    if isinstance(term.payload, Score):
        return Form(term.payload)
    if term.op not in ("neg", "tanh", "mul", "div", "add", "sub"):
        return None
    pairs = [x for x in term.args if extent(x) == ROWS | COLUMNS]
    others = [x for x in term.args if not extent(x) & ROWS]
    if not pairs or not (form := form_of(pairs[0], evaluator, join)):
        return None
    if len(pairs) == 2 and term.op == "add":
        second = form_of(pairs[1], evaluator, join)
        return second and join(form, second)
    if len(others) != len(term.args) - 1:
        return None
    if term.op == "neg":
        return form.times(Scalar(-1.0))
    if term.op == "tanh":
        return None if form.softcap or form.needs_finite_scale else replace(form, softcap=1.0)
    (other,), is_first = others, term.args[0] is pairs[0]
    if term.op in ("add", "sub"):
        # Two masks could cancel in one bias, whereas in eager the first absorbs the scores.
        if form.bias and huge_parts(term).issuperset(term.args):
            return None
        bias = evaluator.vector(other)
        bias = (
            bias if getattr(other.payload, "dtype", torch.int64).is_floating_point else bias.float()
        )
        signed = form.times(Scalar(-1.0)) if term.op == "sub" and not is_first else form
        return signed and signed.plus(
            -bias if term.op == "sub" and is_first else bias, not extent(other)
        )
    if extent(other) or (term.op == "div" and not is_first):
        return None
    scalar = _scalar(other, evaluator)
    return form.times(scalar if term.op == "mul" else scalar.inverse())


def _scalar(number: Expr, evaluator: Evaluator) -> Scalar:
    if number.op == "const":
        return Scalar(number.payload)
    is_finite = number.op == "leaf" and all(x.is_number for x in leaves(number))
    return Scalar(1.0, evaluator.vector(number).float(), is_trained(number), not is_finite)
