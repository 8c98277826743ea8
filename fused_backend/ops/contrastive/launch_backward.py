"""Backward on a GPU: the terms of dz, its products with the operands, and their rounding."""

import torch
from torch import Tensor

from fused_backend.ops._launch import pointer
from fused_backend.ops.contrastive import kernels, reference
from fused_backend.ops.contrastive.arguments import WIDEST_TILE, Flat, Problem, matrix, sequence
from fused_backend.ops.contrastive.kernels import Variant, round_up
from fused_backend.ops.contrastive.logits import Logits, Needs, Saved, Upstream
from fused_backend.ops.contrastive.products import Unscaled, finish, multiply, rows_of


def backward(z: Logits, saved: Saved, upstream: Upstream, needs: Needs) -> list[Tensor]:
    if z.m == 0 or z.n == 0:
        return reference.backward(z, saved, upstream, needs)
    variant = Variant.of(z, columns=len(saved.columns) > 0, totals=upstream.totals is not None)
    work = _Backward(Problem(z, variant), saved, upstream, needs)
    if z.per_query:
        work.per_query()
    elif variant.stream_width:
        work.streamed()
    else:
        work.blocked()
    dscale = None if work.dots is None else work.dots.sum()
    return [z.new(0) if g is None else g for g in (work.da, work.db, dscale, work.dbias)]


class _Backward:
    """Each way fills `da`, `db`, `dbias`, and the `dots` that add up to the scale's gradient."""

    def __init__(self, problem: Problem, saved: Saved, upstream: Upstream, needs: Needs) -> None:
        z = problem.z
        self.problem, self.saved, self.upstream, self.needs = problem, saved, upstream, needs
        self.forms_a = kernels.sides(needs)[0] or (z.per_query and needs.scale)
        self.da = z.new(z.m, z.d, dtype=z.a.dtype) if needs.a else None
        self.dots = z.new(z.m if self.forms_a else z.n) if needs.scale else None
        self.db: Tensor | None = None
        self.dbias: Tensor | None = None

        padded = round_up(z.m, WIDEST_TILE), round_up(z.n, WIDEST_TILE) * problem.variant.columns
        self.at_label = z.new(z.m)
        self.unit = None if z.a.dtype == torch.bfloat16 or z.per_query else z.new()
        totals = z.new(z.m) if problem.variant.totals else None
        self._terms = *(z.new(size, 4) for size in padded), self.at_label, totals, self.unit
        self.terms: Flat = tuple(map(pointer, self._terms))
        problem.entry("terms", "prepare_terms")(
            *(*problem.flat, pointer(saved.rows), pointer(saved.columns)),
            *(number for gradient in upstream for number in sequence(gradient)),
            *(*self.terms, *padded),
        )

    def streamed(self) -> None:
        z, problem = self.problem.z, self.problem
        if self.forms_a and self.saved.expected.ndim == 2 and self.upstream.rows is not None:
            gradient = Unscaled(
                self.saved.expected[None],
                weights=self.upstream.rows,
                at_label=self.at_label,
                label_unit=self.unit,
            )
            finish(problem, gradient, z.a, self.da, self.dots)
        elif self.forms_a:
            gradient = Unscaled(self._stream(transposed=False)[0], self.unit, problem.b.unit)
            finish(problem, gradient, z.a, self.da, self.dots)
        if self.needs.b or self.needs.bias:
            self._finish_columns(*self._stream(transposed=True))

    def blocked(self) -> None:
        z, problem = self.problem.z, self.problem
        self._finish_columns(*self._blocks(kernels.gradient_rows(problem.variant, z.m, z.n, z.d)))

    def per_query(self) -> None:
        z, problem = self.problem.z, self.problem
        sums = z.new(1, z.m, z.d) if self.forms_a else None
        self.db = z.new(*z.b.shape, dtype=z.b.dtype) if self.needs.b else None
        dz = z.new(z.m, z.n) if self.needs.bias else None
        problem.entry("per_query", "per_query_backward")(
            *problem.flat, *problem.candidates, *self.terms, *map(pointer, (sums, self.db, dz))
        )
        if sums is not None:
            finish(problem, Unscaled(sums), z.a, self.da, self.dots)
        self.dbias = None if dz is None else dz.sum(0)

    def _stream(self, transposed: bool) -> tuple[Tensor, Tensor | None]:
        z, problem = self.problem.z, self.problem
        rows, others = (z.n, z.m) if transposed else (z.m, z.n)
        parts = kernels.stream_parts(problem.variant, rows, others, problem.device)
        sums = z.new(parts, rows, problem.width)
        bias_sums = z.new(parts, rows) if transposed and z.bias is not None else None
        kernel = kernels.streaming("stream_backward", problem.variant, TRANSPOSED=transposed)
        problem.entry(kernel, "stream_backward")(
            *problem.operands, *self.terms, parts, pointer(sums), pointer(bias_sums)
        )
        return sums, bias_sums

    def _blocks(self, step: int) -> tuple[Tensor | None, Tensor | None]:
        """The sums for b and for the bias. The block is freed before b's gradient is allocated."""
        z, problem = self.problem.z, self.problem
        store = problem.entry(kernels.tiled("logit_gradient", problem.variant), "logit_gradient")
        block, sums, bias_sums, ones = problem.new_block(step), None, None, None
        if self.needs.bias:
            ones = problem.new_planes(step, 8).zero_()
            ones[0].fill_(1)
        for first in range(0, z.m, step):
            rows, dz = slice(first, first + step), block[:, : z.m - first]
            store(*problem.operands, first, *self.terms, *matrix(dz))
            if self.forms_a:
                own = multiply(problem, dz, problem.b.planes, transposed=False)
                outputs = rows_of(self.da, rows), rows_of(self.dots, rows)
                finish(problem, Unscaled(own, self.unit, problem.b.unit), z.a[rows], *outputs)
                del own
            if self.needs.b:
                sums = multiply(problem, dz, problem.a.planes[:, rows], transposed=True, onto=sums)
            if ones is not None:
                own_ones = ones[:, : z.m - first]
                bias_sums = multiply(problem, dz, own_ones, transposed=True, onto=bias_sums)
        return sums, None if bias_sums is None else bias_sums[..., 0]

    def _finish_columns(self, sums: Tensor | None, bias_sums: Tensor | None) -> None:
        z, problem = self.problem.z, self.problem
        if self.needs.b and sums is not None:
            self.db = z.new(z.n, z.d, dtype=z.b.dtype)
            gradient = Unscaled(sums, self.unit, problem.a.unit)
            finish(problem, gradient, z.b, self.db, None if self.forms_a else self.dots)
        if self.needs.bias and bias_sums is not None:
            self.dbias = bias_sums.sum(0) if self.unit is None else bias_sums.sum(0) * self.unit
