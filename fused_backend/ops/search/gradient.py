"""The gradient of the scores that a search has chosen: launches csrc/search/gradient.cu."""

import torch
from torch import Tensor

from fused_backend.ops._grid import even_slices
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import check_rows, strided
from fused_backend.ops.plan import Plan

_SORTED_AT_ONCE = 2**21  # terms, if they can be cut. torch's sort takes 36 bytes for each.


def add_chosen_rows(
    plan: Plan,
    out: Tensor,
    weights: Tensor,
    columns: Tensor,
    a: Tensor,
    b: Tensor,
    of_b: bool,
    by_segments: bool,
) -> None:
    if not (out.numel() and weights.numel()):
        plan.call(Tensor.zero_, out)
        return
    check_rows(weights.numel(), len(b))
    weights, columns, (m, k) = weights.contiguous(), columns.contiguous(), weights.shape
    if not of_b:
        _launch(plan, out, weights, columns, b)
        return
    for own in even_slices(k, _SORTED_AT_ONCE // m if by_segments else k):
        rows = slice(own.start * len(b) // k, own.stop * len(b) // k)
        terms = weights[:, own], columns[:, own]
        order = columns.new_empty(terms[0].numel())
        starts = columns.new_empty(rows.stop - rows.start + 1)
        plan.call(_sort_by_columns, order, starts, *terms, rows.start)
        _launch(plan, out[rows], *terms, a, order, starts)


def _launch(
    plan: Plan,
    out: Tensor,
    weights: Tensor,
    columns: Tensor,
    other: Tensor,
    order: Tensor | None = None,
    starts: Tensor | None = None,
) -> None:
    terms = dict(weights=weights, columns=columns, k=weights.shape[1], stride=weights.stride(0))
    plan.launch(
        kernels.plain("search/gradient", kernels.Variant(other.dtype, hopper=False)),
        "add_chosen_rows",
        chosen=terms | dict(order=order, starts=starts),
        other=strided(other),
        rows=len(out),
        d=other.shape[1],
        out=out,
    )


def _sort_by_columns(
    order: Tensor, starts: Tensor, weights: Tensor, columns: Tensor, first: int
) -> None:
    """Zeros go last and are left out. Masked segments would heap them on their first columns."""
    end = first + len(starts) - 1
    keys = columns.to(torch.int32, memory_format=torch.contiguous_format)
    keys = keys.masked_fill_(weights == 0, end).view(-1)
    keys, _ = torch.sort(keys, stable=True, out=(torch.empty_like(keys), order))
    all_columns = torch.arange(first, end + 1, dtype=keys.dtype, device=keys.device)
    torch.searchsorted(keys, all_columns, out=starts)
