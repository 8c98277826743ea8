"""The work of one call of `fused::_reduce_pairs`, and of the same formulas under Inductor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from fused_backend._torch import size_hint
from fused_backend.formula.expr import walk
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.pairs import blocks, streamed
from fused_backend.ops.pairs.derive import Trained, in_one_pass, in_two_passes
from fused_backend.ops.pairs.emit import Sweep, sweeps_of
from fused_backend.ops.pairs.job import COLUMNS, Job, extents
from fused_backend.ops.pairs.public import takes_one_pass
from fused_backend.patterns.contrastive.cost import PLANES_PRODUCTS, product_under_inductor
from fused_backend.patterns.contrastive.terms import Score
from fused_backend.patterns.probe import card_of

# The kernels of csrc/pairs are compiled by the tests, but no GPU has checked or timed them. Until
# one has, only the policy "always" takes them, and the estimates below are not fitted.
HAVE_RUN_ON_A_GPU = False
UNPROVEN = (
    'the kernels for this formula have not been verified on a GPU; fused.policy="always" takes them'
)

_CALLS, _LAUNCHES = 8, 6  # of each job
_OPERATIONS_PER_EXPONENTIAL = 8  # in a softmax, which `KernelWork.exponentials` stands for


@dataclass(frozen=True)
class PairsCall:
    job: Job
    scores: Sequence[Score]
    dtype: torch.dtype
    trained: tuple[Trained, ...]
    returned_bytes: int  # of logits that the graph returns, and that are deferred

    @property
    def gains_from_keeping(self) -> bool:
        """Whether storing the scores for backward saves a product that costs more than that."""
        return bool(self.trained) and self._total is None and not self._is_streamed

    def cost(self, keeps: bool) -> Cost:
        if not HAVE_RUN_ON_A_GPU:
            return UNPROVEN
        (m, n), jobs = self._shape, self._jobs(keeps)
        work = self._streamed if self._is_streamed else self._by_blocks
        kernels = [kernel for job in jobs for kernel in work(job)]
        kernels.append(KernelWork(2 * self._copied_bytes, launches=_LAUNCHES * len(jobs)))
        return Estimate(
            Work(kernels, _CALLS * len(jobs), self._peak_bytes(keeps)),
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

    @property
    def _total(self) -> int | None:
        return takes_one_pass(self.job, {x for x, _ in self.trained}, {self.dtype})

    @property
    def _is_streamed(self) -> bool:
        hopper = card_of(self.scores[0].source.device).takes_hopper_kernels
        return streamed.takes(self.job.roles, self._widths[0], self.dtype, hopper)

    @property
    def _gradients(self) -> list[tuple[int, int]]:
        """The number of the score, and that of its operand."""
        numbers = {x: number for number, x in enumerate(self.job.scores)}
        return [(numbers[x], side) for x, side in self.trained if x in numbers]

    @property
    def _gradients_bytes(self) -> int:
        elements = (self._shape[side] * self._widths[z] for z, side in self._gradients)
        return sum(elements) * self.dtype.itemsize

    @property
    def _copied_bytes(self) -> int:
        """The operands of deferred logits, and those that are cast."""
        copied = [z for z in self.scores if self.returned_bytes or z.dtype != self.dtype]
        return sum(self._shape) * sum(size_hint(z.d) for z in copied) * self.dtype.itemsize

    def _jobs(self, keeps: bool) -> list[Job]:
        job = self.job.by_rows
        if self._total is not None:
            return [in_one_pass(job, self.trained, job.results[self._total])[0]]
        return [*in_two_passes(job, self.trained, keeps)[:2]] if self.trained else [job]

    def _product(self, number: int, dtype: torch.dtype) -> KernelWork:
        return product_under_inductor(
            *self._shape, self._widths[number], dtype, matmul_allows_tf32()
        )

    def _arithmetic(self, job: Job, sweep: Sweep) -> float:
        """In exponentials of a softmax."""
        spans = extents(sweep.terms, job.inputs)
        parts = walk(*sweep.terms, parts=lambda x: x.args if spans[x] & COLUMNS else ())
        operations = sum(bool(x.args and spans[x] & COLUMNS) for x in parts)
        softmaxes = sum(state.kind == "ExpSum" for state in sweep.states)
        return self._pairs * (softmaxes + operations / _OPERATIONS_PER_EXPONENTIAL)

    def _streamed(self, job: Job) -> Iterator[KernelWork]:
        terms = (
            self._pairs
            * self._widths[0]
            * (PLANES_PRODUCTS[True] if self.dtype.itemsize == 4 else 1)
        )
        for sweep in streamed.sweeps(job):
            yield KernelWork(
                own_terms=terms * (1 + len(sweep.matrices)),
                exponentials=self._arithmetic(job, sweep),
            )

    def _by_blocks(self, job: Job) -> Iterator[KernelWork]:
        if "z" in job.roles:
            yield from (self._product(number, self.dtype) for number in range(len(self.scores)))
        rounded, wide = blocks.matrices_of(job)
        entry_bytes = (len(self.scores) + len(rounded)) * self.dtype.itemsize
        entry_bytes += 8 * (len(wide) + job.roles.count("g")) + 4 * job.roles.count("t")
        arithmetic = sum(self._arithmetic(job, x) for x in sweeps_of(job, [*rounded, *wide]))
        yield KernelWork(self._pairs * entry_bytes, exponentials=arithmetic)
        for result in job.named("times_a", "times_b"):
            yield self._product(job.scores.index(result.args[1]), self.dtype)

    def _peak_bytes(self, keeps: bool) -> int:
        (m, n), peak = self._shape, self._gradients_bytes + self._copied_bytes
        if self._is_streamed:  # float32 sums, and the operands' planes
            return peak + 8 * (m + n) * self._widths[0]
        rows = blocks.rows_at_once(m, n, self._widths, self.dtype) + keeps * m
        return peak + rows * n * len(self.scores) * self.dtype.itemsize

    def _inductors_work(self) -> Work:
        """It reads the scores once for each sweep of either pass, and writes their gradient."""
        dtypes = [z.dtype for z in self.scores]
        numbers = [*range(len(dtypes)), *(z for z, _ in self._gradients)]
        stored = self._pairs * sum(dtype.itemsize for dtype in dtypes)
        gradients = self._pairs * sum(dtypes[z].itemsize for z in {z for z, _ in self._gradients})
        reads = len(sweeps_of(self.job.by_rows, [])) + bool(self.trained)
        passes = KernelWork(reads * stored + gradients + 2 * self.returned_bytes)
        peak = stored + gradients + self.returned_bytes + self._gradients_bytes
        return Work([*(self._product(z, dtypes[z]) for z in numbers), passes], peak_bytes=peak)
