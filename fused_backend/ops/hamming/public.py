"""The schemas of the Hamming ops, and their references."""

import torch
from torch import Tensor

from fused_backend.ops._library import check_devices, define_raw, define_shortcut
from fused_backend.ops.hamming import rows
from fused_backend.ops.hamming.operands import COUNTS, ELEMENTS, checked_shape

__all__ = ["COUNTS", "ELEMENTS", "HAMMING_DISTANCE"]


def _empty_result(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Tensor:
    check_devices("hamming", a=a, b=b)
    dtype = dtype or torch.int64
    shape = checked_shape((a.shape, b.shape), (a.dtype, b.dtype), dtype, by_difference)
    return a.new_empty(shape, dtype=dtype)


def _reference(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Tensor:
    counts = _empty_result(a, b, dtype, by_difference).copy_((a != b).sum(-1))
    return counts.masked_fill_((a - b).isnan().any(-1), torch.nan) if by_difference else counts


HAMMING_DISTANCE = define_raw(
    "hamming_distance(Tensor a, Tensor b, ScalarType? dtype=None, bool by_difference=False)"
    " -> Tensor",
    cpu=_reference,
    cuda=rows.count,
    fake=_empty_result,
    kernels=rows.kernels,
)
define_shortcut(HAMMING_DISTANCE, rows.prepare)
