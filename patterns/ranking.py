"""The cost of selecting each row's top k, with the kernels in csrc/ranking and with torch's."""

import torch

from fused_backend.graph.sizes import Size, size_hint
from fused_backend.graph.work import KernelWork
from fused_backend.ops._ranking import MOST_K

RESULT_BYTES = 12  # a float32 value and its int64 index

# These costs were measured on an H200, and are given as the number of float32 multiply-adds that
# take as long on the CUDA cores.
# torch's `topk` and `sort`: per entry, keyed by the entry's size in bytes. The figure for the
# 16-bit sort is estimated from the 32-bit one.
_TOPK_TERMS, _SORT_TERMS = {2: 175, 4: 275}, {2: 1000, 4: 1800}
# Our select.cu: per entry, per row, and per selected entry.
_NUMBER_TERMS, _ROW_TERMS, _KEPT_TERMS = 75, 80_000, 400


def objection(k: Size) -> str | None:
    """Why our kernels cannot select `k` entries, or None if they can."""
    k = size_hint(k)
    return None if 0 < k <= MOST_K else f"the kernels select from 1 to {MOST_K} entries, not {k}"


def our_selection(numbers: int, rows: int, k: Size) -> KernelWork:
    """The work of selecting from `numbers` entries in all, which lie in `rows` rows.

    A row that is processed in several pieces counts once per piece.
    """
    terms = numbers * _NUMBER_TERMS + rows * (_ROW_TERMS + size_hint(k) * _KEPT_TERMS)
    return KernelWork(4 * numbers, selection_terms=terms, launches=4)


def torchs_selection(name: str, entries: int, dtype: torch.dtype, has_formula: bool) -> KernelWork:
    """The work of torch's `topk` or `sort`. Inductor cannot fuse a pointwise formula into either,
    so a formula costs an extra pass over memory.
    """
    terms = (_SORT_TERMS if name == "sort" else _TOPK_TERMS)[dtype.itemsize]
    moved = entries * dtype.itemsize * (1 + 2 * has_formula)
    return KernelWork(moved, selection_terms=entries * terms, launches=6)


def torchs_peak_bytes(name: str, entries: int, dtype: torch.dtype) -> int:
    return entries * (dtype.itemsize + RESULT_BYTES * (name == "sort"))
