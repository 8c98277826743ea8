"""Estimates the work of a loss, on the hand-written kernels and under Inductor.

Our ops save Inductor's memory traffic for the logits, at the price of extra GEMMs and extra passes
over the operands. benchmarks/contrastive_sweep.py compares the estimates with measurements.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._grid import round_up
from fused_backend.ops._target import assumed, matmul_allows_tf32
from fused_backend.ops.contrastive import kernels, partition
from fused_backend.ops.contrastive.kernels import Variant
from fused_backend.patterns.card import Card
from fused_backend.patterns.contrastive.inductor_cost import (
    product_under_inductor,
)
from fused_backend.patterns.contrastive.terms import Score
from fused_backend.patterns.probe import card_of

# An op's overhead, as (calls from Python, launches of short kernels). Inductor's kernels must run
# longer than those calls take on the CPU. The third pair is for training in float16 or float32,
# where gradients are also scaled into float16's range.
_INFERENCE, _TRAINING, _SCALED_TRAINING = (6, 8), (10, 14), (20, 20)
# float32 is split into a high and a low 16-bit matrix, called planes, and multiplied in three
# GEMMs. This is their total time in units of one 16-bit GEMM, keyed by whether the Hopper kernels
# run.
PLANES_PRODUCTS = {True: 3.8, False: 3}
PER_QUERY = "with negatives for each query, the logits are small beside the inputs"
_ONE_WAVE = 2**21  # with fewer logits than this, some SMs are idle
# Memory traffic in bytes per operand element, for three jobs: rounding a gradient that was
# accumulated in float32; scaling one that was accumulated in 16 bits, where the GEMMs hide the
# accumulation; and scanning a float32 operand's range and splitting it into planes.
_SUMMING_BYTES, _SCALING_BYTES, _SPLITTING_BYTES = 20, 4, 12


def is_bound_by_launches(m: int, n: int, d: int) -> bool:
    """Whether an InfoNCE is so small that a single op wins just by having fewer launches.

    With wider or larger operands, that op normalises them more slowly than Inductor does.
    """
    is_small = d <= 512 and (2 * m + n) * d <= 2**23 and m * n * d <= 2**31
    return is_small and not assumed().large_batch


class LossShape(NamedTuple):
    """A loss over `m` by `n` logits of width `d`."""

    m: int
    n: int
    d: int
    dtype: torch.dtype
    training: bool
    columns: bool = False
    per_query: bool = False
    reduced: bool = False  # the mean or the sum of a cross-entropy with no label smoothing
    trains_b: bool = True
    # The size of the logits, if the graph returns them and they are deferred.
    returned_bytes: int = 0

    @property
    def gradients(self) -> int:
        """How many of the two operands get a gradient."""
        return self.training * (1 + self.trains_b)

    @property
    def logits_bytes(self) -> int:
        return self.m * self.n * self.dtype.itemsize

    @property
    def operands_bytes(self) -> int:
        return (self.m + self.n) * self.d * self.dtype.itemsize

    @property
    def gradients_bytes(self) -> int:
        return self.training * (self.m + self.n * self.trains_b) * self.d * self.dtype.itemsize


def of_softmax(z: Score, training: bool, columns: bool, reduced: bool, returned: int) -> Cost:
    """The cost of one hand-written op over `z`. `returned` is `LossShape.returned_bytes`."""
    sizes = size_hint(z.m), size_hint(z.n), size_hint(z.d)
    problem = LossShape(
        *sizes, z.dtype, training, columns, z.per_query, reduced, z.trains[1], returned
    )
    return estimate(problem, card_of(z.source.device))


def estimate(problem: LossShape, card: Card) -> Cost:
    m, n, d, dtype, *_ = problem
    if problem.per_query:
        return PER_QUERY
    tf32 = dtype == torch.float32 and matmul_allows_tf32()
    variant = Variant.bare(dtype, d, card.takes_hopper_kernels, tf32)
    skips = variant.hopper and kernels.is_worth_sorting(m, n, d)
    variant = variant._replace(columns=problem.columns, skips=skips)
    calls, launches = calls_and_launches(dtype, problem.training)
    passes = KernelWork(_our_traffic(problem, variant), launches=launches)
    ours = Work(
        [*_our_products(problem, variant), passes], calls, _our_peak_bytes(problem, variant)
    )
    how = " while TF32 is allowed" if tf32 else ""
    return Estimate(
        ours,
        _inductors_work(problem, tf32),
        if_slower=f"at a width of {d}, storing {m} x {n} logits is faster than avoiding them{how}",
        if_small=f"{m} x {n} logits are too few to pay for the extra launches",
    )


def calls_and_launches(dtype: torch.dtype, training: bool) -> tuple[int, int]:
    if not training:
        return _INFERENCE
    return _TRAINING if dtype == torch.bfloat16 else _SCALED_TRAINING


def _inductors_work(problem: LossShape, tf32: bool) -> Work:
    product, logits = product_under_inductor(*problem[:4], tf32), problem.logits_bytes
    # Forward reads the logits, and backward reads them and writes their gradient. With a softmax
    # down the columns too, forward takes three such passes and backward four.
    passes = (3 + 4 * problem.training) if problem.columns else (1 + 2 * problem.training)
    # Inductor makes a padded copy of the logits' gradient to align its rows. For returned logits,
    # it also fills a gradient with zeros, and reads it.
    is_padded = problem.training and problem.dtype.itemsize == 2 and problem.n % 8 != 0
    extra = problem.returned_bytes + logits * is_padded
    all_kernels = [*[product] * (1 + problem.gradients), KernelWork(passes * logits + 2 * extra)]
    stored = logits * (2 if problem.columns and problem.training else 1) + extra
    return Work(all_kernels, peak_bytes=problem.gradients_bytes + stored)


def _stores_exponentials(problem: LossShape, variant: Variant) -> bool:
    """Whether forward stores the exponentials, and forms the logits' gradient from them."""
    return problem.training and problem.reduced and variant.stores_exponentials


def _adds_in_16_bits(problem: LossShape, variant: Variant) -> bool:
    return _stores_exponentials(problem, variant) and variant.adds_in_16_bits


def _our_products(problem: LossShape, variant: Variant) -> Iterator[KernelWork]:
    """The GEMM kernels of the schedule that the op would use (docs/contrastive-kernels.md)."""
    (m, n, d, *_), tile = problem, variant.tile
    logits = max(round_up(m, tile.block_height) * round_up(n, tile.width), _ONE_WAVE)
    width = variant.stream_width or round_up(d, partition.BOX)
    terms = (
        logits * width * (PLANES_PRODUCTS[variant.hopper] if variant.multiplies_two_planes else 1)
    )
    sweep = KernelWork(own_terms=terms, exponentials=logits * (1 + problem.columns))
    if not problem.training:
        yield sweep._replace(bytes=problem.operands_bytes)
    elif variant.stream_width:
        yield from [sweep] * problem.columns
        yield from [sweep._replace(own_terms=2 * terms)] * problem.gradients
    else:
        block = problem.logits_bytes
        yield sweep._replace(bytes=block + problem.operands_bytes)
        is_stored = problem.reduced and kernels.stores_first_block(variant, d)
        if is_stored and m and partition.gradient_rows(variant, m, max(n, 1), d) == m:
            yield KernelWork(2 * block)  # the exponentials become the logits' gradient
        elif not _stores_exponentials(problem, variant):
            yield sweep
        elif problem.dtype != torch.bfloat16:
            yield KernelWork(2 * block)  # here too, a pass turns them into that gradient
        is_own = variant.split or variant.hopper
        product = KernelWork(block + problem.operands_bytes, terms * (not is_own), terms * is_own)
        yield from [product] * problem.gradients


def _our_traffic(problem: LossShape, variant: Variant) -> int:
    """The bytes moved by the passes over the operands and their gradients.

    That includes the copy of the operands that deferred logits need.
    """
    m, n, d, _, training, *_ = problem
    for_b = problem.trains_b * (
        _SCALING_BYTES if _adds_in_16_bits(problem, variant) else _SUMMING_BYTES
    )
    traffic = training * (m * _SUMMING_BYTES + n * for_b) * d
    traffic += variant.split * (m + n) * d * _SPLITTING_BYTES
    return traffic + 2 * problem.operands_bytes * bool(problem.returned_bytes)


def _our_peak_bytes(problem: LossShape, variant: Variant) -> int:
    m, n, d, dtype, *_ = problem
    # The operands are copied once into float32's planes, and once for deferred logits.
    copies = variant.split + bool(problem.returned_bytes)
    peak = problem.gradients_bytes + problem.operands_bytes * copies
    if problem.training and m and n:
        stores_exponentials = _stores_exponentials(problem, variant)
        rows = partition.gradient_rows(variant, m, n, d, problem.trains_b, stores_exponentials)
        is_wider = partition.sums_in_float32(m, rows, dtype)
        sums_in_16_bits = _adds_in_16_bits(problem, variant) and not is_wider
        sums_in_place = stores_exponentials and d % 8 == 0 and (sums_in_16_bits or variant.split)
        peak += rows * n * dtype.itemsize * (not variant.stream_width)
        peak += 4 * n * d * (problem.trains_b and not sums_in_place)
    return peak
