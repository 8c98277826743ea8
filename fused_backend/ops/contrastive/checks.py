"""Checks the arguments of the contrastive ops."""

import torch
from torch import Tensor

from fused_backend.ops._checks import FLOATS, check_shape
from fused_backend.ops.contrastive.logits import Logits, Wanted


def check_logits(z: Logits, wanted: Wanted) -> None:
    _check_operand("a", z.a)
    if z.b.ndim not in (2, 3):
        raise ValueError(f"b must have shape [N, D] or [M, N, D], not {list(z.b.shape)}")
    _check_like("b", z.b, z.a, (z.m, z.n, z.d)[-z.b.ndim :], z.a.dtype)
    _check_like("labels", z.labels, z.a, (z.m,), torch.int64)
    _check_like("excluded", z.excluded, z.a, (z.m,), torch.int64)
    _check_like("bias", z.bias, z.a, (z.n,))
    _check_like("scale", z.scale, z.a, ())
    if z.softcap is not None and not 0 < abs(z.softcap) < float("inf"):
        raise ValueError(f"softcap must be finite and not zero, but is {z.softcap}")
    if wanted.columns and z.per_query:
        raise ValueError("columns needs a b of shape [N, D], which all rows share")
    if wanted.symmetric:
        _check_like("b", z.b, z.a, (z.m, z.d))
    if wanted.reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {wanted.reduction!r}")
    if wanted.smoothing is not None and not 0 <= wanted.smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {wanted.smoothing}")


def check_triples(query: Tensor, positive: Tensor, negatives: Tensor) -> None:
    _check_operand("query", query)
    _check_operand("negatives", negatives)
    _check_like("positive", positive, query, tuple(query.shape), query.dtype)
    _check_like("negatives", negatives, query, (negatives.shape[0], query.shape[1]), query.dtype)


def _check_operand(name: str, tensor: Tensor) -> None:
    if tensor.ndim != 2:
        raise ValueError(f"{name} must be a matrix, but has shape {list(tensor.shape)}")
    if tensor.dtype not in FLOATS and (tensor.dtype != torch.float64 or tensor.is_cuda):
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}")


def _check_like(
    name: str,
    tensor: Tensor | None,
    first: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype | None = None,
) -> None:
    """Checks the shape, the dtype, and that the device is that of `first`.

    Without a `dtype`, any floating-point one is accepted.
    """
    if tensor is None:
        return
    if tensor.device != first.device:
        raise ValueError(f"{name} must be on {first.device}, not on {tensor.device}")
    if not (tensor.dtype == dtype if dtype else tensor.is_floating_point()):
        raise TypeError(f"{name} must be {dtype or 'floating point'}, not {tensor.dtype}")
    check_shape(name, tensor, shape)
