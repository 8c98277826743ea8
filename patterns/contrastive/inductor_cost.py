"""Inductor's work for the GEMMs of a loss or a search, which the costs of all plans include."""

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.patterns.contrastive.losses import Loss

# Inductor unrolls a sum of fewer terms than this.
_UNROLLED = 8


def product_under_inductor(m: int, n: int, d: int, dtype: torch.dtype, tf32: bool) -> KernelWork:
    """The work of one cuBLAS GEMM that writes or reads all m x n scores."""
    traffic, is_wide = (m * n + (m + n) * d) * dtype.itemsize, dtype == torch.float32
    if is_wide and not tf32:
        return KernelWork(traffic, float_terms=m * n * d)
    return KernelWork(traffic, cublas_terms=m * n * d * (1 + is_wide))


def as_inductor_fuses(cost: Cost, loss: Loss) -> Cost:
    """Corrects an estimate of Inductor's work for what Inductor really fuses in this loss.

    The estimates assume that Inductor stores the products, and fuses everything after them. But it
    cannot fuse a scatter, and stores one more matrix for each. Backward adds a scatter for each
    gather or index of the logits, and another for each scatter in forward.
    """
    if not isinstance(cost, Estimate):
        return cost
    if all(z.source.name == "sum" and size_hint(z.d) < _UNROLLED for z in loss.scores):
        return "Inductor computes so short a sum where it is needed, and stores no logits"
    steps = (x for x in loss.reach.in_order if x.inputs and x.inputs[0] in loss.matrices)
    counts = dict(gather=0, index=0, scatter=1, index_put=1)
    sizes = [
        x.inputs[0].bytes_hint
        for x in steps
        if x.name in counts
        for _ in range(counts[x.name] + x.trained)
    ]
    kernels, calls, peak_bytes = _with_each_product_once(cost.theirs, loss)
    more = KernelWork(2 * sum(sizes))
    return cost._replace(theirs=Work([*kernels, more], calls, peak_bytes + max(sizes, default=0)))


def _with_each_product_once(theirs: Work, loss: Loss) -> Work:
    """Scales Inductor's work down so that each GEMM counts once.

    Each op's estimate counts the products that it reads, but Inductor computes a product once for
    all reductions.
    """

    def terms(kernel: KernelWork) -> float:
        return kernel.cublas_terms + kernel.float_terms

    needed = 0.0
    for z in (loss.reach.whole_score(x) for x in loss.reach.products if x in loss.matrices):
        m, n, d = map(size_hint, (z.m, z.n, z.d))
        product = product_under_inductor(m, n, d, z.dtype, matmul_allows_tf32())
        needed += terms(product) * (1 + sum(z.trains) * bool(loss.trained))
    fraction = min(needed / max(sum(map(terms, theirs.kernels)), 1), 1)
    scaled = [KernelWork(*(fraction * x for x in k)) if terms(k) else k for k in theirs.kernels]
    return Work(scaled, theirs.calls, int(fraction * theirs.peak_bytes))
