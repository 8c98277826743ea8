"""Gives a language model's head few distinct sizes, however the number of its tokens varies.

A size that is new costs the host a launch plan, and cuBLAS a search for each product's kernel.
Together they take longer than the head of a small model does on the GPU.
"""

import torch

from fused_backend._torch import depends_on_data, size_hint
from fused_backend.ops._grid import round_up
from fused_backend.ops.contrastive.logits import Logits

_ROW_MULTIPLE = 128  # the tiles of the products are at least as high
_FEWEST_CLASSES = 8192  # with fewer, copying the rows would take more than 2% of the products' time


def with_rounded_rows(z: Logits) -> Logits:
    """For a reduced cross-entropy of the rows alone, whose loss and gradients this leaves the same.

    The added rows repeat the last one under an ignored label, so they add zeros, or a NaN where
    that row has already added one. Rows of zeros would make new NaNs with an infinite weight.
    """
    is_round = isinstance(z.m, int) and z.m % _ROW_MULTIPLE == 0
    # Inductor cannot compile the slices that undo this for a size that depends on data.
    if is_round or size_hint(z.n) < _FEWEST_CLASSES or depends_on_data(z.m):
        return z
    assert z.labels is not None and z.ignore_index is not None
    positions = torch.arange(round_up(z.m, _ROW_MULTIPLE), device=z.a.device)
    sources = positions.clamp(max=z.m - 1)
    return z._replace(
        a=z.a.index_select(0, sources),
        labels=z.labels.index_select(0, sources).masked_fill_(positions >= z.m, z.ignore_index),
        excluded=None if z.excluded is None else z.excluded.index_select(0, sources),
    )
