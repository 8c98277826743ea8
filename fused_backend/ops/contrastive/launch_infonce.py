"""InfoNCE without gradients on a GPU, as one call into infonce.cu."""

import functools
import itertools

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops._launch import Entry, entry, matmul_allows_tf32, use_hopper
from fused_backend.ops.contrastive import kernels, reference
from fused_backend.ops.contrastive.arguments import Flat, check_rows


def infonce(
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    temperature: float,
    eps: float,
    positive_eps: float,
) -> Tensor:
    (m, d), n, device = query.shape, negatives.shape[0], query.get_device()
    if m == 0 or n == 0:
        return reference.infonce(query, positive, negatives, temperature, eps, positive_eps)
    hopper, tf32 = use_hopper(device), matmul_allows_tf32()
    launch, plan, words = _plan(m, n, d, query.dtype, device, hopper, tf32)
    workspace = query.new_empty(words, dtype=torch.float32)
    loss = workspace.new_empty(())
    launch(
        *(query.data_ptr(), *query.stride()),
        *(positive.data_ptr(), *positive.stride()),
        *(negatives.data_ptr(), *negatives.stride()),
        *(*plan, temperature, eps, positive_eps, workspace.data_ptr(), loss.data_ptr()),
    )
    return loss


@functools.lru_cache(maxsize=256)
def _plan(
    m: int, n: int, d: int, dtype: torch.dtype, device: int, hopper: bool, tf32: bool
) -> tuple[Entry, Flat, int]:
    """The entry point, its `Plan`, and the size of its workspace in 32-bit words."""
    check_rows(m, n)
    variant, kernel = kernels.infonce(dtype, d, hopper, tf32)
    if variant.stream_width:
        rows, parts = m, kernels.stream_parts(variant, m, n, device)
    else:
        rows, parts = kernels.statistics_rows(variant, m, n), ceil_div(n, variant.tile.width)
    width = round_up(max(d, 1), 8)
    sizes = m * width * dtype.itemsize, n * width * dtype.itemsize, 4 * m, 8 * parts * rows, 4
    *offsets, end = itertools.accumulate(round_up(size, 256) for size in sizes)
    return entry(kernel, "infonce", device), (m, n, d, width, rows, parts, *offsets), end // 4
