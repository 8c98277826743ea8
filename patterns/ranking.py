"""The work of selecting the best k of each row: in csrc/ranking, and in torch."""

import torch

from fused_backend.graph.sizes import Size, size_hint
from fused_backend.graph.work import KernelWork
from fused_backend.ops._ranking import MOST_K

RESULT_BYTES = 12  # of a number and its index

# In terms of the float32 units, as measured on an H200. For each entry, by its size, of torch's
# `topk` and of its `sort`; and in select.cu for each number, for each row, and for each of its k.
# The sort of 16 bits is an estimate, from that of 32.
_TOPK_TERMS, _SORT_TERMS = {2: 175, 4: 275}, {2: 1000, 4: 1800}
_NUMBER_TERMS, _ROW_TERMS, _KEPT_TERMS = 75, 80_000, 400


def objection(k: Size) -> str | None:
    k = size_hint(k)
    return None if 0 < k <= MOST_K else f"the kernels select from 1 to {MOST_K} entries, not {k}"


def our_selection(numbers: int, rows: int, k: Size) -> KernelWork:
    """A row that comes in several pieces counts once for each."""
    terms = numbers * _NUMBER_TERMS + rows * (_ROW_TERMS + size_hint(k) * _KEPT_TERMS)
    return KernelWork(4 * numbers, selection_terms=terms, launches=4)


def torchs_selection(name: str, entries: int, dtype: torch.dtype, has_formula: bool) -> KernelWork:
    """Inductor fuses no formula into `topk` or `sort`, so one takes a pass of its own."""
    terms = (_SORT_TERMS if name == "sort" else _TOPK_TERMS)[dtype.itemsize]
    moved = entries * dtype.itemsize * (1 + 2 * has_formula)
    return KernelWork(moved, selection_terms=entries * terms, launches=6)


def torchs_peak_bytes(name: str, entries: int, dtype: torch.dtype) -> int:
    return entries * (dtype.itemsize + RESULT_BYTES * (name == "sort"))
