"""Hamming distance: the number of positions at which two rows differ.

The searches take queries `a` [..., rows, length] and entries `b` [..., columns, length], whose
leading dimensions broadcast. Their memory does not grow with rows times columns.

With `packed`, a and b are integers of one dtype, and each of their bits is a position.
"""

import torch
from torch import Tensor

from fused_backend.ops.hamming import masked, public, table  # noqa: F401  (for saved graphs)


def hamming_distance(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype | None = None,
    by_difference: bool = False,
    *,
    packed: bool = False,
) -> Tensor:
    """`(a != b).sum(-1)` as `dtype` (int64 by default). The other dimensions broadcast.

    With `by_difference`, a count is NaN if any `a - b` in it is, as in `torch.cdist(p=0)` on
    the CPU.
    """
    return public.HAMMING_DISTANCE(a, b, dtype, by_difference, packed)


def hamming_nearest(
    a: Tensor, b: Tensor, largest: bool = False, *, packed: bool = False
) -> tuple[Tensor, Tensor]:
    """The distance and index of each query's nearest (or farthest) entry; the first at a tie."""
    return public.HAMMING_NEAREST(a, b, largest, packed=packed)


def hamming_topk(
    a: Tensor, b: Tensor, k: int, largest: bool = False, *, packed: bool = False
) -> tuple[Tensor, Tensor]:
    """The distances and indices of each query's `k` nearest (or farthest) entries, best first.

    Ties are broken as in `torch.topk`.
    """
    return public.HAMMING_TOPK(a, b, k, largest, packed=packed)


def hamming_within(a: Tensor, b: Tensor, radius: int, *, packed: bool = False) -> Tensor:
    """How many entries lie at a distance of at most `radius` from each query."""
    if not isinstance(radius, int | torch.SymInt):
        raise TypeError(f"hamming: radius must be an int, not {type(radius).__name__}")
    low, high = (a.new_full((), bound, dtype=torch.int64) for bound in (0, radius))
    return public.HAMMING_WITHIN(a, b, low, high, packed=packed)
