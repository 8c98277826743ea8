"""Backward of the scores that a search chose, to a and b: launches csrc/search/gradient.cu."""

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import check_rows, strided
from fused_backend.ops.plan import Plan, Struct, by_size

_SORT = Kernel.of("search/sort_segments.cu")
LONGEST_COUNTED = constant(_SORT.source, "kLongestSegment")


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
    kernel = kernels.plain("search/gradient", kernels.Variant(a.dtype, hopper=False))
    chosen, length = dict(weights=weights, columns=columns, k=k), len(b) // k
    by_columns: Struct = dict(terms=None, begins=None, ends=None)
    terms, bounds = (a.new_empty(x, dtype=torch.int32) for x in ((m * k, 2), (2, len(b) + 1)))
    if of_b and by_segments and by_size("short segments", length <= LONGEST_COUNTED):
        by_columns = dict(terms=terms, begins=bounds[0], ends=bounds[1])
        given = dict(chosen=chosen, rows=m, length=length, unsorted=torch.empty_like(terms))
        plan.launch(_SORT, "sort_segments", **given, out=by_columns)
    elif of_b:
        by_columns = dict(terms=terms, begins=bounds[0], ends=bounds[0, 1:])
        plan.call(_sort_by_columns, terms, bounds[0], weights, columns)
    plan.launch(
        kernel,
        "add_chosen_rows",
        chosen=chosen,
        sorted=by_columns,
        other=strided(a if of_b else b),
        rows=len(out),
        d=a.shape[1],
        out=out,
    )


def _sort_by_columns(terms: Tensor, starts: Tensor, weights: Tensor, columns: Tensor) -> None:
    """Sorts the chosen scores by column, in torch. sort_segments.cu takes only short segments.

    Terms of weight zero are sorted last, outside every column's range.
    """
    keys = columns.int().masked_fill_(weights == 0, len(starts) - 1).view(-1)
    keys, order = torch.sort(keys, stable=True)
    terms[:, 0], terms[:, 1] = order // weights.shape[1], weights.view(torch.int32).take(order)
    all_columns = torch.arange(len(starts), dtype=keys.dtype, device=keys.device)
    torch.searchsorted(keys, all_columns, out_int32=True, out=starts)
