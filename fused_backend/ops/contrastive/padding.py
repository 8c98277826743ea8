"""Pads the rows of a language model's head, so that varying token counts give few distinct sizes.

Each new size costs CPU time: we build a launch plan, and cuBLAS searches for a kernel for each
GEMM. Together they take longer than the head of a small model does on the GPU.
"""

import torch

from fused_backend._torch import depends_on_data, size_hint
from fused_backend.ops._grid import round_up
from fused_backend.ops.contrastive.logits import Logits

_ROW_MULTIPLE = 128  # the GEMMs' tiles have at least this many rows
# With fewer classes, nothing is padded: copying the rows would take over 2% of the GEMMs' time.
_FEWEST_CLASSES = 8192


def with_rounded_rows(z: Logits) -> Logits:
    """Pads the rows to a multiple of `_ROW_MULTIPLE`, without changing the loss or its gradients.

    The loss must be a reduced cross-entropy that is not symmetric. The added rows repeat the last
    one with an ignored label, so they contribute zeros, or a NaN where that row has already
    contributed one. Rows of zeros would create new NaNs if b held an infinity.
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
