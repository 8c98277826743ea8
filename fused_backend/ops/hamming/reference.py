"""The Hamming ops in plain PyTorch."""

import torch
from torch import Tensor

from fused_backend.ops.hamming.operands import Rule, searched_dtype


def distance(a: Tensor, b: Tensor, dtype: torch.dtype, rule: Rule) -> Tensor:
    counts = (_ones_in(a ^ b) if rule.packed else a != b).sum(-1).to(dtype).contiguous()
    return counts.masked_fill_((a - b).isnan().any(-1), torch.nan) if rule.by_difference else counts


def _ones_in(words: Tensor) -> Tensor:
    bits = ((words >> place) & 1 for place in range(8 * words.itemsize))
    return sum(bits, torch.zeros_like(words))


def all_pairs(a: Tensor, b: Tensor, rule: Rule) -> Tensor:
    dtype = searched_dtype(a, b, rule)
    return distance(a.unsqueeze(-2), b.unsqueeze(-3), dtype, rule)


def nearest(distances: Tensor, largest: bool) -> tuple[Tensor, ...]:
    return tuple(distances.max(-1) if largest else distances.min(-1))


def topk(distances: Tensor, k: int, largest: bool, sorted: bool) -> tuple[Tensor, ...]:
    return tuple(distances.topk(k, -1, largest, sorted))


def ranking(distances: Tensor, k: int, largest: bool) -> tuple[Tensor, ...]:
    return tuple(x[..., :k].contiguous() for x in distances.sort(stable=True, descending=largest))


def within(distances: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clamps the bounds first, because a comparison casts them to the distances' dtype."""
    low, high = (bound.clamp(-1, 2**31 - 1) for bound in (low, high))
    return ((distances >= low) & (distances <= high)).sum(-1)
