"""The tiled schedule, which runs a job's only sweep in a Hopper GEMM's epilogue.

It launches csrc/pairs/tiled.cu.
"""

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import LogitsPass
from fused_backend.ops.contrastive.logits import Logits, Wanted
from fused_backend.ops.pairs import arguments, blocks
from fused_backend.ops.pairs.emit import header
from fused_backend.ops.pairs.job import Job, Operands
from fused_backend.ops.plan import Plan, matrix


def takes(job: Job, d: int, dtype: torch.dtype, hopper: bool) -> bool:
    """Whether this schedule can run the job.

    Its scores are not bitwise equal to cuBLAS's, so the caller must also check that no other pass
    recomputes them.
    """
    rounded, wide = blocks.matrices_of(job)
    stores_little = len(rounded) <= 1 and not wide and not job.named("stored")
    hides_epilogue = kernels.Variant.bare(dtype, d, hopper).tile.alternate
    is_one_sweep = len(blocks.sweeps(job)) == 1
    return job.has_one_score and stores_little and hides_epilogue and is_one_sweep


class Tiles(blocks.Blocks):
    """Like `Blocks`, but it stores only the scores' gradient, a block of rows at a time."""

    def __init__(self, plan: Plan, out: list[Tensor], given: Operands) -> None:
        super().__init__(plan, out, given, tf32=False)
        a, b = self._factors[given.job.scores[0]]
        self._z = Logits(a, b)
        self._problem = LogitsPass(plan, self._z, Wanted())
        self._header = header(given.job, self._sweeps, arguments.source_dtypes(given))
        self._records = arguments.records(given, self._header)

    def _sweep(self, rows: slice) -> blocks.Rounded:
        problem, height, (sweep,) = self._problem, rows.stop - rows.start, self._sweeps
        gradient = problem.new_block(height) if self._rounded else None
        parts = ceil_div(self._z.n, problem.variant.tile.width)
        states = self._z.new(parts, len(sweep.states), height, 2)
        self._plan.launch(
            kernels.tiled("pairs/tiled", problem.variant, generated=self._header.text),
            "sweep_tiles",
            a=matrix(problem.a.planes),
            b=matrix(problem.b.planes),
            x=arguments.sources(self._given),
            records=self._records,
            band=dict(first_row=rows.start, rows=height, states=states),
            matrix=matrix(gradient),
            out=arguments.targets(self._given, self._out),
        )
        return {} if gradient is None else dict.fromkeys(self._rounded, gradient[0])
