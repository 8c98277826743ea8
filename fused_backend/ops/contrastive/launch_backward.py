"""Backward on a GPU: forms dz, multiplies it with the operands, and rounds the gradients."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops.contrastive import kernels, partition
from fused_backend.ops.contrastive.arguments import WIDEST_TILE, LogitsPass, sequence, smoothing
from fused_backend.ops.contrastive.gradients import Block, Gradients
from fused_backend.ops.contrastive.launch_forward import FirstBlock
from fused_backend.ops.contrastive.logits import Needs, Results, Saved, Upstream, Wanted
from fused_backend.ops.contrastive.products import (
    LiveRows,
    Scaling,
    Unscaled,
    add_up,
    finish,
    multiply_and_round,
)
from fused_backend.ops.plan import matrix


def backward(
    problem: LogitsPass, wanted: Wanted, saved: Saved, upstream: Upstream, needs: Needs
) -> Results:
    # A saved-tensor hook may give the same values back in any layout.
    dense: Any = (None if x is None else problem.plan.dense(x) for x in saved)
    return Backward(problem, wanted, Saved(*dense), upstream, needs, problem.z.a.dtype).run()


class Backward(Gradients):
    """Plans a backward pass that forms dz from the maxima and sums that forward has saved.

    The gradients of the operands have the given `dtype`. If the upstream gradient of a
    cross-entropy is absent, it counts as 1.
    """

    def __init__(
        self,
        problem: LogitsPass,
        wanted: Wanted,
        saved: Saved,
        upstream: Upstream,
        needs: Needs,
        dtype: torch.dtype,
        b_scale: Tensor | None = None,
    ) -> None:
        super().__init__(problem, needs, dtype, b_scale)
        z, self.saved = problem.z, saved
        padded_m, padded_n = round_up(z.m, WIDEST_TILE), round_up(z.n, WIDEST_TILE) * wanted.columns
        self.at_label = z.new(z.m)
        self.weights = None if saved.expected is None else z.new(z.m)
        factors = dict(reference=saved.rows, rows=z.new(padded_m), columns=z.new(padded_n))
        self.terms = dict(
            rows=z.new(padded_m, 4),
            columns=z.new(padded_n, 4),
            at_label=self.at_label,
            totals=z.new(z.m) if problem.variant.totals else None,
            dequant_scale=self.dequant_scale,
            factors=factors if wanted.columns else dict.fromkeys(factors),
        )
        given = {name: sequence(gradient) for name, gradient in upstream._asdict().items()}
        problem.lopsided_upstream = z.new(dtype=torch.int32) if problem.variant.split else None
        problem.launch(
            "terms",
            "prepare_terms",
            problem=problem.struct,
            rows=saved.rows,
            columns=saved.columns,
            upstream=dict(
                **given,
                smoothing=smoothing(wanted),
                mean_factor=saved.mean_factor,
                symmetric=wanted.symmetric,
            ),
            terms=self.terms,
            weights=self.weights,
            padded_m=padded_m,
            padded_n=padded_n,
            lopsided=problem.lopsided_upstream,
        )

    def run(self, first_block: FirstBlock | None = None) -> Results:
        if self.problem.z.per_query:
            self._per_query()
        elif self.problem.variant.stream_width:
            self._streamed()
        else:
            self._blocked(first_block)
        return self.results()

    def _streamed(self) -> None:
        z, problem = self.problem.z, self.problem
        if self.forms_a and self.saved.expected is not None:
            gradient = Unscaled(
                self.saved.expected[None],
                weights=self.weights,
                at_label=self.at_label,
                label_dequant=self.dequant_scale,
            )
            finish(problem, gradient, z.a, self.da, self.dots)
        elif self.forms_a:
            gradient = Unscaled(
                self._stream(transposed=False)[0], self.dequant_scale, problem.b.dequant_scale
            )
            finish(problem, gradient, z.a, self.da, self.dots)
        if self.needs.b or self.needs.bias:
            self.finish_columns(*self._stream(transposed=True))

    def _blocked(self, first_block: FirstBlock | None) -> None:
        z, problem = self.problem.z, self.problem
        step = partition.gradient_rows(problem.variant, z.m, z.n, z.d)
        may_round = (
            self.dtype == z.a.dtype and self.needs.a and self.needs.b and not self.needs.bias
        )
        blocks = self._gradient_blocks(step, first_block)
        if may_round and partition.uses_rounded_product(
            problem.variant, z.m, z.n, z.d, problem.plan.multiprocessors
        ):
            self._whole(next(blocks).dz)
        else:
            self.add_blocks(blocks)

    def _per_query(self) -> None:
        z, problem = self.problem.z, self.problem
        sums = z.new(1, z.m, z.d) if self.forms_a else None
        self.db = z.new(*z.b.shape, dtype=z.b.dtype) if self.needs.b else None
        dz = z.new(z.m, z.n) if self.needs.bias else None
        inputs = dict(problem=problem.struct, all=problem.candidates, terms=self.terms)
        out = dict(a_sums=sums, b=self.db, logits=dz)
        problem.launch("per_query", "per_query_backward", **inputs, out=out)
        if sums is not None:
            finish(problem, Unscaled(sums), z.a, self.da, self.dots)
        self.dbias = None if dz is None else add_up(problem, dz)

    def _stream(self, transposed: bool) -> tuple[Tensor, Tensor | None]:
        z, problem = self.problem.z, self.problem
        rows, others = (z.n, z.m) if transposed else (z.m, z.n)
        parts = partition.stream_parts(problem.variant, rows, others, problem.plan.multiprocessors)
        sums = z.new(parts, rows, problem.width)
        bias_sums = z.new(parts, rows) if transposed and z.bias is not None else None
        kernel = kernels.streaming("stream_backward", problem.variant, TRANSPOSED=transposed)
        inputs = dict(**problem.operands, terms=self.terms, parts=parts)
        problem.launch(kernel, "stream_backward", **inputs, sums=sums, bias_sums=bias_sums)
        return sums, bias_sums

    def _gradient_blocks(self, step: int, first_block: FirstBlock | None) -> Iterator[Block]:
        """Yields dz in blocks of `step` rows. Each block overwrites the last in the same buffer."""
        z, problem = self.problem.z, self.problem
        block = problem.new_block(step) if first_block is None else first_block.block
        kernel = kernels.tiled("logit_gradient", problem.variant)
        for first in range(0, z.m, step):
            dz, again = block[:, : z.m - first], None
            if first_block is not None and first == 0:
                again = z.new(1, dtype=torch.int32)
                inputs = dict(exponentials=matrix(dz), tiles=first_block.tiles, terms=self.terms)
                problem.launch(
                    kernels.tiled("first_block", problem.variant),
                    "weigh_exponentials",
                    **inputs,
                    again=again,
                )
            inputs = dict(**problem.operands, first=first, terms=self.terms)
            problem.launch(kernel, "logit_gradient", **inputs, out=matrix(dz), only_if=again)
            yield Block(LiveRows(count=None, first=first), dz)

    def _whole(self, dz: Tensor) -> None:
        """Forms the gradients from a single block that holds all of dz.

        It uses few launches, because at such sizes a training step is CPU-bound.
        """
        z, problem = self.problem.z, self.problem
        assert self.da is not None
        self.db = z.new(z.n, z.d, dtype=self.dtype)
        if self.needs.scale:
            self.dots = z.new(ceil_div(z.d, problem.variant.product_tile.width) * z.m)
        by = Scaling(self.dequant_scale, None, problem.scale, float(z.factor))
        multiply_and_round(problem, dz, False, problem.b.planes, self.da[None], by, dots=self.dots)
        multiply_and_round(problem, dz, True, problem.a.planes, self.db[None], by)
