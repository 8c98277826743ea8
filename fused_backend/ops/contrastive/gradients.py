"""The gradients of a pass on a GPU, and how blocks of dz add up to them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import Problem
from fused_backend.ops.contrastive.logits import Needs, Results
from fused_backend.ops.contrastive.products import (
    UNSCALED,
    LiveRows,
    Scaling,
    Unscaled,
    add_dots,
    add_up,
    finish,
    multiply,
    rows_of,
)


class Gradients:
    """`da` and `db` in `dtype`, `dbias`, and the `dots` that add up to the scale's gradient.

    dz is what the kernels store, times `unit` if there is one.
    """

    def __init__(self, problem: Problem, needs: Needs, dtype: torch.dtype) -> None:
        z = problem.z
        self.problem, self.needs, self.dtype = problem, needs, dtype
        self.forms_a = kernels.sides(needs)[0] or (z.per_query and needs.scale)
        self.unit = None if z.a.dtype == torch.bfloat16 or z.per_query else z.new()
        self.da = z.new(z.m, z.d, dtype=dtype) if needs.a else None
        self.dots = z.new(z.m if self.forms_a else z.n) if needs.scale else None
        self.db: Tensor | None = None
        self.dbias: Tensor | None = None

    def results(self) -> Results:
        return self.da, self.db, add_dots(self.problem, self.dots), self.dbias

    def add_blocks(self, blocks: Iterable[tuple[LiveRows, Tensor]], most_rows: int) -> None:
        z, problem = self.problem.z, self.problem
        sums, bias_sums, twos = None, None, None
        scaling = UNSCALED
        if self._products_finish_b():
            scaling = Scaling(self.unit, problem.a.unit, problem.scale, float(z.factor))
        if self.needs.bias:
            problem.plan.call(_fill_with_twos, twos := problem.new_planes(most_rows, 8))
        for live, dz in blocks:
            rows = slice(live["first"], live["first"] + dz.shape[1])
            if self.forms_a:
                own = multiply(problem, dz, problem.b.planes, transposed=False, live=live)
                gradient = Unscaled(own, self.unit, problem.b.unit, live=live)
                outputs = rows_of(self.da, rows), rows_of(self.dots, rows)
                finish(problem, gradient, z.a[rows], *outputs)
            if self.needs.b:
                own_a = problem.a.planes[:, rows]
                sums = multiply(
                    problem, dz, own_a, transposed=True, onto=sums, live=live, scaling=scaling
                )
            if twos is not None:
                own_twos = twos[:, : dz.shape[1]]
                bias_sums = multiply(
                    problem, dz, own_twos, transposed=True, onto=bias_sums, live=live
                )
        if bias_sums is not None:
            problem.plan.call(_halve, bias_sums)
        if sums is not None and scaling is not UNSCALED:
            self.db, sums = add_up(problem, sums), None
        self.finish_columns(sums, None if bias_sums is None else bias_sums[..., 0])

    def finish_columns(self, sums: Tensor | None, bias_sums: Tensor | None) -> None:
        """Takes the sums for b and for the bias, each in parts."""
        z, problem = self.problem.z, self.problem
        if self.needs.b and sums is not None:
            fits_in_place = sums.shape == (1, z.n, z.d) and sums.dtype == self.dtype
            self.db = sums[0] if fits_in_place else z.new(z.n, z.d, dtype=self.dtype)
            gradient = Unscaled(sums, self.unit, problem.a.unit)
            finish(problem, gradient, z.b, self.db, None if self.forms_a else self.dots)
        if self.needs.bias and bias_sums is not None:
            self.dbias = add_up(problem, bias_sums)
            if self.unit is not None:
                problem.plan.call(Tensor.mul_, self.dbias, self.unit)

    def _products_finish_b(self) -> bool:
        """Whether the sums for b can be scaled as they are formed, which saves a pass over them."""
        problem = self.problem
        are_the_result = self.dtype == torch.float32 and problem.width == problem.z.d
        give_dots = self.needs.scale and not self.forms_a
        return problem.variant.has_own_products and are_the_result and not give_dots


def _fill_with_twos(planes: Tensor) -> None:
    """2 has the same bits in float16 and atop a float32, so this suits both formats of planes."""
    planes.zero_()[0].fill_(2)


def _halve(sums: Tensor) -> None:
    sums.mul_(0.5)
