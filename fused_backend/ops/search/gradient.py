"""The gradient of the scores that a search has chosen: launches csrc/search/gradient.cu."""

import torch
from torch import Tensor

from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import check_rows, strided
from fused_backend.ops.plan import Plan


def add_chosen_rows(
    plan: Plan, out: Tensor, weights: Tensor, columns: Tensor, a: Tensor, b: Tensor, of_b: bool
) -> None:
    if not (out.numel() and weights.numel()):
        plan.call(Tensor.zero_, out)
        return
    check_rows(weights.numel(), len(b))
    weights, columns, order, starts = weights.contiguous(), columns.contiguous(), None, None
    if of_b:
        order, starts = columns.new_empty(columns.numel()), columns.new_empty(len(b) + 1)
        plan.call(_sort_by_columns, order, starts, weights, columns)
    plan.launch(
        kernels.plain("search/gradient", kernels.Variant(a.dtype, hopper=False)),
        "add_chosen_rows",
        chosen=dict(
            weights=weights, columns=columns, k=weights.shape[1], order=order, starts=starts
        ),
        other=strided(a if of_b else b),
        rows=len(out),
        d=a.shape[1],
        out=out,
    )


def _sort_by_columns(order: Tensor, starts: Tensor, weights: Tensor, columns: Tensor) -> None:
    """Zeros go last and are left out. Masked segments would heap them on their first columns."""
    keys = columns.int().masked_fill_(weights == 0, len(starts) - 1).view(-1)
    keys, _ = torch.sort(keys, stable=True, out=(torch.empty_like(keys), order))
    all_columns = torch.arange(len(starts), dtype=keys.dtype, device=keys.device)
    torch.searchsorted(keys, all_columns, out=starts)
