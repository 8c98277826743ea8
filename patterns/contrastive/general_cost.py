"""Estimates the work of one `fused::_reduce_pairs` call, and of its formulas under Inductor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from fused_backend._torch import size_hint
from fused_backend.formula.expr import walk
from fused_backend.graph.sizes import Size
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._grid import round_up
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive.kernels import stream_width
from fused_backend.ops.contrastive.partition import sums_in_float32
from fused_backend.ops.pairs import blocks, streamed, tiled
from fused_backend.ops.pairs.derive import Trained, in_one_pass, in_two_passes
from fused_backend.ops.pairs.job import COLUMNS, TIMES_A, TIMES_B, Job, extents
from fused_backend.ops.pairs.public import sole_result_with_gradient
from fused_backend.ops.pairs.sweeps import Sweep, sweeps_of
from fused_backend.patterns import ranking
from fused_backend.patterns.card import Card
from fused_backend.patterns.contrastive.cost import PLANES_PRODUCTS, calls_and_launches
from fused_backend.patterns.contrastive.inductor_cost import product_under_inductor
from fused_backend.patterns.contrastive.terms import Score
from fused_backend.patterns.probe import card_of

# `KernelWork.exponentials` counts an exponential with the rest of a softmax's arithmetic. This many
# pointwise operations count as one of those.
_OPERATIONS_PER_EXPONENTIAL = 8
_OPERATIONS_OF_A_SWEEP = 3  # overhead per entry, for loading the score and for the loop
# In the block schedule, finishing a row's sweep takes as long as processing this many columns.
_COLUMNS_OF_A_MERGE = 4096


@dataclass(frozen=True)
class PairsCall:
    job: Job
    scores: Sequence[Score]
    dtype: torch.dtype
    trained: tuple[Trained, ...]
    returned_bytes: int  # the size of the logits, if the graph returns them and they are deferred
    ks: Sequence[Size]  # the k of each top-k among the results

    @property
    def a_is_b(self) -> bool:
        """Whether the first product multiplies one trained tensor by itself."""
        return self.scores[0].a == self.scores[0].b and all(self.scores[0].trains)

    @property
    def gains_from_saving_scores(self) -> bool:
        """Whether saving the scores for backward is cheaper than recomputing their GEMM."""
        fits = self._pairs * len(self.scores) * self.dtype.itemsize <= self._card.max_peak_bytes
        has_backward = bool(self.trained) and self._sole_result(False) is None
        return fits and has_backward and not self._is_streamed

    def cost(self, saves_scores: bool) -> Cost:
        (m, n), jobs = self._shape, self._jobs(saves_scores)
        if objection := next(filter(None, map(ranking.objection, self.ks)), None):
            return objection
        work = self._streamed if self._is_streamed else self._by_blocks
        is_single_pass = len(jobs) == 1 and not saves_scores
        if is_single_pass and not self._is_streamed and tiled.takes(jobs[0], *self._operands):
            work = self._tiled
        kernels = [kernel for job in jobs for kernel in work(job)]
        kernels += [ranking.our_selection(m * n, m, k) for k in self.ks]
        moved = self._copied_bytes + self._gradients_bytes * is_single_pass
        calls, launches = calls_and_launches(self.dtype, bool(self.trained))
        kernels.append(KernelWork(2 * moved, launches=launches))
        return Estimate(
            Work(kernels, calls, self._peak_bytes(saves_scores)),
            self._inductors_work(),
            if_slower=f"storing {m} x {n} scores is faster than avoiding them",
            if_small=f"{m} x {n} scores are too few to pay for the extra launches",
        )

    @cached_property
    def _shape(self) -> tuple[int, int]:
        return size_hint(self.scores[0].m), size_hint(self.scores[0].n)

    @cached_property
    def _widths(self) -> list[int]:
        return [size_hint(z.d) for z in self.scores]

    @property
    def _pairs(self) -> int:
        return self._shape[0] * self._shape[1]

    def _sole_result(self, saves_scores: bool) -> int | None:
        return sole_result_with_gradient(self.job, self.trained, {self.dtype}, saves_scores)

    @property
    def _card(self) -> Card:
        return card_of(self.scores[0].source.device)

    @property
    def _is_on_hopper(self) -> bool:
        return self._card.takes_hopper_kernels

    @property
    def _operands(self) -> tuple[int, torch.dtype, bool]:
        return self._widths[0], self.dtype, self._is_on_hopper

    @property
    def _is_streamed(self) -> bool:
        return streamed.takes(self.job, *self._operands)

    @property
    def _gradients(self) -> list[tuple[int, int]]:
        """For each operand that gets a gradient: its product's index, and 0 for a or 1 for b."""
        numbers = {x: number for number, x in enumerate(self.job.scores)}
        return [(numbers[x], side) for x, side in self.trained if x in numbers]

    @property
    def _gradients_bytes(self) -> int:
        elements = (self._shape[side] * self._widths[z] for z, side in self._gradients)
        return sum(elements) * self.dtype.itemsize

    @property
    def _copied_bytes(self) -> int:
        """The size of the operands that are copied, either for deferred logits or by a cast."""
        copied = [z for z in self.scores if self.returned_bytes or z.dtype != self.dtype]
        return sum(self._shape) * sum(size_hint(z.d) for z in copied) * self.dtype.itemsize

    def _jobs(self, saves_scores: bool) -> list[Job]:
        """The jobs that the op runs: one, or else one for forward and one for backward.

        With a sole trained result, the work is the same whether or not the scores' gradient is
        saved.
        """
        job = self.job.by_rows
        if (number := self._sole_result(saves_scores)) is not None:
            return [in_one_pass(job, self.trained, job.results[number], self.a_is_b)[0]]
        return [*in_two_passes(job, self.trained, saves_scores)[:2]] if self.trained else [job]

    def _product(self, number: int, dtype: torch.dtype) -> KernelWork:
        return product_under_inductor(
            *self._shape, self._widths[number], dtype, matmul_allows_tf32()
        )

    def _streamed(self, job: Job) -> Iterator[KernelWork]:
        """The kernels of the streamed schedule, with the sizes rounded up to whole tiles.

        Each reads both operands. One that forms a gradient also writes and rounds its sums.
        """
        m, n = (round_up(size, streamed.LARGEST_TILE) for size in self._shape)
        width = stream_width(*self._operands)
        products = PLANES_PRODUCTS[self._is_on_hopper] if self.dtype.itemsize == 4 else 1
        for sweeps in streamed.passes(job):
            multiplies = bool(sweeps[0].matrices)
            yield KernelWork(
                (m + n) * width * self.dtype.itemsize * (1 + 2 * multiplies),
                own_terms=m * n * width * products * (1 + multiplies),
                exponentials=m * n * sum(arithmetic(job, x) for x in sweeps),
            )

    def _tiled(self, job: Job) -> Iterator[KernelWork]:
        """The kernels of the tiled schedule.

        On an H100 the GEMM overlaps little with the formula in its epilogue, so their times add up.
        """
        (sweep,) = blocks.sweeps(job)
        stored = self._pairs * self.dtype.itemsize * len(sweep.matrices)
        yield KernelWork(stored, own_terms=self._pairs * self._widths[0])
        yield KernelWork(exponentials=self._pairs * arithmetic(job, sweep))
        yield from self._products_with_gradients(job)

    def _by_blocks(self, job: Job) -> Iterator[KernelWork]:
        if "z" in job.roles:
            yield from (self._product(number, self.dtype) for number in range(len(self.scores)))
        rounded, wide = blocks.matrices_of(job)
        entry_bytes = (len(self.scores) + len(rounded)) * self.dtype.itemsize
        entry_bytes += 8 * (len(wide) + len(job.expanded)) + 4 * job.roles.count("t")
        (m, n), sweeps = self._shape, [x for x in blocks.sweeps(job) if not x.takes_only_marks(job)]
        scores_bytes = len(self.scores) * self.dtype.itemsize
        uncached = max(n * scores_bytes - blocks.cached_bytes(self._is_on_hopper), 0)
        formulas = sum(arithmetic(job, x) for x in sweeps)
        yield KernelWork(
            self._pairs * entry_bytes + m * uncached * max(len(sweeps) - 1, 0),
            exponentials=m * (n + _COLUMNS_OF_A_MERGE) * formulas,
        )
        yield from self._products_with_gradients(job)

    def _products_with_gradients(self, job: Job) -> Iterator[KernelWork]:
        for result in (*job.named(*TIMES_B), *job.named(*TIMES_A)):
            yield self._product(job.scores.index(result.args[1]), self.dtype)

    def _peak_bytes(self, saves_scores: bool) -> int:
        (m, n), peak = self._shape, self._gradients_bytes + self._copied_bytes
        if self._is_streamed:  # float32 accumulators, and the operands' 16-bit planes
            return peak + 8 * (m + n) * self._widths[0]
        height = blocks.rows_at_once(m, n, self._widths, self.dtype)
        rows = (
            m
            if saves_scores and self._sole_result(saves_scores) is not None
            else height + saves_scores * m
        )
        if rows != m and sums_in_float32(m, height, self.dtype):
            peak += sum(4 * n * self._widths[z] for z, side in self._gradients if side)
        wide = max(
            (len(blocks.matrices_of(x)[1]) + len(x.expanded)) * blocks.wide_rows(x, height, n)
            for x in self._jobs(saves_scores)
        )
        return peak + 4 * wide * n + rows * n * len(self.scores) * self.dtype.itemsize

    def _inductors_work(self) -> Work:
        """Inductor reads the scores once per sweep in forward and once in backward, and overwrites
        them with their gradient.
        """
        dtypes = [z.dtype for z in self.scores]
        numbers = [*range(len(dtypes)), *(z for z, _ in self._gradients)]
        stored = self._pairs * sum(dtype.itemsize for dtype in dtypes)
        gradients = self._pairs * sum(dtypes[z].itemsize for z in {z for z, _ in self._gradients})
        reads = len(sweeps_of(self.job.by_rows, [])) + bool(self.trained)
        passes = KernelWork(reads * stored + gradients + 2 * self.returned_bytes)
        peak = stored + self.returned_bytes + self._gradients_bytes
        products = (self._product(z, dtypes[z]) for z in numbers)
        selections = [ranking.torchs_selection("topk", self._pairs, self.dtype, True)] * len(
            self.ks
        )
        return Work([*products, passes, *selections], peak_bytes=peak)


def arithmetic(job: Job, sweep: Sweep) -> float:
    """A sweep's arithmetic per pair, in the unit of `KernelWork.exponentials`."""
    terms = sweep.unmarked_terms(job)
    spans = extents(terms, job.inputs)
    parts = walk(*terms, parts=lambda x: x.args if spans[x] & COLUMNS else ())
    operations = sum(bool(x.args and spans[x] & COLUMNS) for x in parts)
    operations += _OPERATIONS_OF_A_SWEEP + len(sweep.states)
    softmaxes = sum(state.kind == "ExpSum" for state in sweep.states)
    return softmaxes + operations / _OPERATIONS_PER_EXPONENTIAL
