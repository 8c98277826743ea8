"""Accumulates blocks of dz into the gradients of a, b, the scale and the bias, on a GPU."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.ops.contrastive import kernels, partition
from fused_backend.ops.contrastive.arguments import LogitsPass
from fused_backend.ops.contrastive.logits import Needs, Results
from fused_backend.ops.contrastive.products import (
    UNSCALED,
    LiveRows,
    Scaling,
    Unscaled,
    add_up,
    finish,
    multiply,
)


class Block(NamedTuple):
    """A block of consecutive rows of dz, in planes.

    With `weights`, row i of the true dz is `weights[i]` times the stored row (see exponentials.cu).
    `weighed_a` and `weighed_twos` are then the right-hand operands of the GEMMs for the gradients
    of b and of the bias, already multiplied by those weights.
    """

    live: LiveRows
    dz: Tensor
    weights: Tensor | None = None
    weighed_a: Tensor | None = None
    weighed_twos: Tensor | None = None


class Gradients:
    """Allocates the gradients of one pass, and plans the launches that fill them.

    `da` and `db` have the given `dtype`, except that with a `b_scale`, `db` is multiplied by it and
    has the dtype of b. `dots` holds one contribution per row to the gradient of the scale.

    The true dz is what the kernels store, times `dequant_scale` if there is one.
    """

    def __init__(
        self, problem: LogitsPass, needs: Needs, dtype: torch.dtype, b_scale: Tensor | None = None
    ) -> None:
        z, is_scaled = problem.z, b_scale is not None
        self.problem, self.needs, self.dtype, self._b_scale = problem, needs, dtype, b_scale
        self._b_dtype = z.b.dtype if is_scaled else dtype
        self.forms_a = kernels.sides(needs)[0] or (needs.scale and (z.per_query or is_scaled))
        # Whether dz^T @ a, if it is scaled as it is accumulated, needs no further pass to become
        # `db`. It must have no padding, and the gradient of the scale must not depend on it.
        self.may_finish_b = problem.width == z.d and (self.forms_a or not needs.scale)
        self.dequant_scale = None if z.a.dtype == torch.bfloat16 or z.per_query else z.new()
        self.da = z.new(z.m, z.d, dtype=dtype) if needs.a else None
        self.dots = z.new(z.m if self.forms_a else z.n) if needs.scale else None
        self.db: Tensor | None = None
        self.dbias: Tensor | None = None

    def results(self) -> Results:
        dots, dscale = self.dots, None if self.dots is None else self.problem.z.new()
        if dots is not None:
            self.problem.launch(
                "finish_gradient", "add_dots", dots=dots, count=len(dots), out=dscale
            )
        return self.da, self.db, dscale, self.dbias

    def add_blocks(self, blocks: Iterable[Block], are_weighed: bool = False) -> None:
        """Multiplies each block of dz with the operands, and accumulates all the gradients.

        `are_weighed` says that the blocks have `weights`. If `may_finish_b`, their `weighed_a` must
        already include the logits' factor and scale.
        """
        z, problem, call = self.problem.z, self.problem, self.problem.plan.call
        finishes_b = self.may_finish_b and (are_weighed or problem.variant.has_own_products)
        dtype, scaling = self._b_dtype if finishes_b else torch.float32, UNSCALED
        if finishes_b and not are_weighed:
            scaling = Scaling(self.dequant_scale, self._a_dequant, problem.scale, float(z.factor))
        sums, earlier, bias_sums = None, None, None
        for number, (live, dz, weights, a, twos) in enumerate(blocks):
            rows = slice(live["first"], live["first"] + dz.shape[1])
            times_dz = partial(multiply, problem, dz, live=live)
            if self.forms_a:
                own = times_dz(problem.b.planes, transposed=False)
                gradient = Unscaled(
                    own, self.dequant_scale, problem.b.dequant_scale, weights, live=live
                )
                outputs = (None if x is None else x[rows] for x in (self.da, self.dots))
                finish(problem, gradient, z.a[rows], *outputs)
            if (
                sums is not None
                and sums.itemsize == 2
                and number % partition.BLOCKS_IN_16_BITS == 0
            ):
                if earlier is None:
                    call(Tensor.zero_, earlier := z.new(*sums.shape))
                call(_carry_over, earlier, sums)
            if self.needs.b:
                a = problem.a.planes[:, rows] if a is None else a
                sums = times_dz(a, transposed=True, onto=sums, dtype=dtype, scaling=scaling)
            if self.needs.bias:
                if twos is None:
                    call(_fill_with_twos, twos := problem.new_planes(dz.shape[1], 8))
                bias_sums = times_dz(twos, transposed=True, onto=bias_sums)
        if bias_sums is not None:
            call(Tensor.mul_, bias_sums, 0.5)
        if earlier is not None:
            call(Tensor.add_, sums, earlier)
        if sums is not None and finishes_b:
            self.db, sums = problem.plan.add_up(sums, into=sums.new_empty((z.n, z.d))), None
        self.finish_columns(sums, None if bias_sums is None else bias_sums[..., 0])

    def finish_columns(self, sums: Tensor | None, bias_sums: Tensor | None) -> None:
        """Forms `db` and `dbias` from dz^T @ a and the column sums of dz, each in split-K parts."""
        z, problem = self.problem.z, self.problem
        if self.needs.b and sums is not None:
            fits_in_place = sums.shape == (1, z.n, z.d) and sums.dtype == self._b_dtype
            self.db = sums[0] if fits_in_place else z.new(z.n, z.d, dtype=self._b_dtype)
            gradient = Unscaled(sums, self.dequant_scale, self._a_dequant)
            finish(problem, gradient, z.b, self.db, None if self.forms_a else self.dots)
        if self.needs.bias and bias_sums is not None:
            self.dbias = add_up(problem, bias_sums)
            if self.dequant_scale is not None:
                problem.plan.call(Tensor.mul_, self.dbias, self.dequant_scale)

    @property
    def _a_dequant(self) -> Tensor | None:
        """The extra factor of dz^T @ a: the dequantisation scale of a, or `b_scale`.

        Only float32 has the former, and only float16 the latter.
        """
        return self.problem.a.dequant_scale if self._b_scale is None else self._b_scale


def _fill_with_twos(planes: Tensor) -> None:
    """Fills the operand whose product with dz^T is twice the gradient of the bias.

    Unlike 1, the number 2 has the same bits in float16 as in the upper half of a float32, so the
    same planes are valid in both formats of float32.
    """
    planes.zero_()[0].fill_(2)


def _carry_over(wide: Tensor, sums: Tensor) -> None:
    wide.add_(sums)
    sums.zero_()
