"""Where the contrastive ops are no slower than Inductor."""

import torch


def objection(
    m: int,
    n: int,
    d: int,
    dtype: torch.dtype,
    *,
    training: bool,
    columns: bool,
    per_query: bool,
    reduced: bool,
    device: torch.device,
) -> str | None:
    """Why a loss over `m` by `n` logits of width `d` is better left to Inductor, if it is."""
    if per_query:
        return "with negatives for each query, the logits are small beside the inputs"
    if m * n < (2**24 if training else 2**20):
        return f"{m} x {n} logits are too few to pay for the extra launches"
    return None
