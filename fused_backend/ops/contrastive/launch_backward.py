"""Backward on a GPU: the terms of dz, its products with the operands, and their rounding."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fused_backend.ops._grid import round_up
from fused_backend.ops.contrastive import kernels, reference
from fused_backend.ops.contrastive.arguments import (
    WIDEST_TILE,
    Flat,
    Problem,
    matrix,
    run_pass,
    sequence,
    smoothing,
)
from fused_backend.ops.contrastive.gradients import Gradients
from fused_backend.ops.contrastive.launch_forward import Kept
from fused_backend.ops.contrastive.logits import Logits, Needs, Results, Saved, Upstream, Wanted
from fused_backend.ops.contrastive.products import (
    LiveRows,
    Unscaled,
    add_up,
    finish,
    multiply_and_round,
)


def backward(z: Logits, wanted: Wanted, saved: Saved, upstream: Upstream, needs: Needs) -> Results:
    if z.m == 0 or z.n == 0:
        return reference.backward(z, wanted, saved, upstream, needs)
    return run_pass(_plan, z, wanted, needs, *map(_as_forward_made_it, saved), *upstream)


def _as_forward_made_it(saved: Tensor | None) -> Tensor | None:
    """Dense and aligned. A saved-tensor hook may give the same values back in any layout."""
    if saved is None or (saved.is_contiguous() and saved.data_ptr() % 16 == 0):
        return saved
    return saved.clone(memory_format=torch.contiguous_format)


def _plan(problem: Problem, wanted: Wanted, needs: Needs, *tensors: Tensor) -> Results:
    saved, upstream = tensors[: len(Saved._fields)], tensors[len(Saved._fields) :]
    return gradients(problem, wanted, Saved(*saved), Upstream(*upstream), needs, problem.z.a.dtype)


def gradients(
    problem: Problem,
    wanted: Wanted,
    saved: Saved,
    upstream: Upstream,
    needs: Needs,
    dtype: torch.dtype,
    kept: Kept | None = None,
) -> Results:
    """Those of the operands come in `dtype`. A cross-entropy's absent upstream counts as 1."""
    work = _Backward(problem, wanted, saved, upstream, needs, dtype)
    if problem.z.per_query:
        work.per_query()
    elif problem.variant.stream_width:
        work.streamed()
    else:
        work.blocked(kept)
    return work.results()


class _Backward(Gradients):
    """The ways that form dz from the sums that forward has saved."""

    def __init__(
        self,
        problem: Problem,
        wanted: Wanted,
        saved: Saved,
        upstream: Upstream,
        needs: Needs,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(problem, needs, dtype)
        z, self.saved = problem.z, saved
        padded = round_up(z.m, WIDEST_TILE), round_up(z.n, WIDEST_TILE) * wanted.columns
        self.at_label = z.new(z.m)
        self.weights = None if saved.expected is None else z.new(z.m)
        pairs = (z.new(size, 4) for size in padded)
        totals = z.new(z.m) if problem.variant.totals else None
        factors = (saved.rows, *map(z.new, padded)) if wanted.columns else (None,) * 3
        self.terms: Flat = *pairs, self.at_label, totals, self.unit, *factors
        given = (argument for gradient in upstream for argument in sequence(gradient))
        inputs = (
            *problem.flat,
            saved.rows,
            saved.columns,
            *given,
            smoothing(wanted),
            saved.share,
            wanted.symmetric,
        )
        problem.lopsided_upstream = z.new(dtype=torch.int32) if problem.variant.split else None
        outputs = *self.terms, self.weights, *padded, problem.lopsided_upstream
        problem.launch("terms", "prepare_terms", *inputs, *outputs)

    def streamed(self) -> None:
        z, problem = self.problem.z, self.problem
        if self.forms_a and self.saved.expected is not None:
            gradient = Unscaled(
                self.saved.expected[None],
                weights=self.weights,
                at_label=self.at_label,
                label_unit=self.unit,
            )
            finish(problem, gradient, z.a, self.da, self.dots)
        elif self.forms_a:
            gradient = Unscaled(self._stream(transposed=False)[0], self.unit, problem.b.unit)
            finish(problem, gradient, z.a, self.da, self.dots)
        if self.needs.b or self.needs.bias:
            self.finish_columns(*self._stream(transposed=True))

    def blocked(self, kept: Kept | None) -> None:
        z, problem = self.problem.z, self.problem
        step = kernels.gradient_rows(problem.variant, z.m, z.n, z.d)
        whole = step == z.m and self.dtype == z.a.dtype and self.needs[:2] == (True, True)
        device = problem.script.device.index
        blocks = self._gradient_blocks(step, kept)
        if whole and not self.needs.bias and kernels.rounds(problem.variant, z.m, z.n, z.d, device):
            self._whole(next(blocks)[1])
        else:
            self.add_blocks(blocks, step)

    def per_query(self) -> None:
        z, problem = self.problem.z, self.problem
        sums = z.new(1, z.m, z.d) if self.forms_a else None
        self.db = z.new(*z.b.shape, dtype=z.b.dtype) if self.needs.b else None
        dz = z.new(z.m, z.n) if self.needs.bias else None
        inputs = *problem.flat, *problem.candidates, *self.terms
        problem.launch("per_query", "per_query_backward", *inputs, sums, self.db, dz)
        if sums is not None:
            finish(problem, Unscaled(sums), z.a, self.da, self.dots)
        self.dbias = None if dz is None else add_up(problem, dz)

    def _stream(self, transposed: bool) -> tuple[Tensor, Tensor | None]:
        z, problem = self.problem.z, self.problem
        rows, others = (z.n, z.m) if transposed else (z.m, z.n)
        parts = kernels.stream_parts(problem.variant, rows, others, problem.script.device.index)
        sums = z.new(parts, rows, problem.width)
        bias_sums = z.new(parts, rows) if transposed and z.bias is not None else None
        kernel = kernels.streaming("stream_backward", problem.variant, TRANSPOSED=transposed)
        inputs = *problem.operands, *self.terms, parts
        problem.launch(kernel, "stream_backward", *inputs, sums, bias_sums)
        return sums, bias_sums

    def _gradient_blocks(self, step: int, kept: Kept | None) -> Iterator[tuple[LiveRows, Tensor]]:
        """Stores dz, `step` rows at a time, in one place."""
        z, problem = self.problem.z, self.problem
        block = problem.new_block(step) if kept is None else kept.block
        kernel = kernels.tiled("logit_gradient", problem.variant)
        for first in range(0, z.m, step):
            dz, again = block[:, : z.m - first], None
            if kept is not None and first == 0:
                again = z.new(1, dtype=torch.int32)
                inputs = *matrix(dz), kept.tiles, *self.terms
                problem.launch(kept.kernel, "weigh_kept", *inputs, again)
            inputs = *problem.operands, first, *self.terms
            problem.launch(kernel, "logit_gradient", *inputs, *matrix(dz), again)
            yield LiveRows(None, first), dz

    def _whole(self, dz: Tensor) -> None:
        """All of dz at once, in few launches: at such sizes the host bounds a step."""
        z, problem, unit = self.problem.z, self.problem, self.unit
        assert self.da is not None
        self.db, dots = z.new(z.n, z.d, dtype=self.dtype), self.needs.scale
        self.dots = multiply_and_round(problem, dz, unit, self.da, transposed=False, dots=dots)
        multiply_and_round(problem, dz, unit, self.db, transposed=True, dots=False)
