"""Stored distances: all pairs by csrc/hamming/matrix.cu, and anything else row by row."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import entry
from fused_backend.ops._layout import Ints
from fused_backend.ops._library import check_devices
from fused_backend.ops.hamming import non_finite, packing, rows
from fused_backend.ops.hamming.operands import checked_shape
from fused_backend.ops.hamming.pairing import Pairing

# A tile has 128 entries, but can do with 32 queries. With fewer entries, the two change places.
_FEW_COLUMNS = 32


@functools.cache
def kernel(out: torch.dtype) -> Kernel:
    return Kernel.of("hamming/matrix.cu", OUT=out)


def kernels(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> list[Kernel]:
    pairing, out = Pairing.of_broadcast(a.shape, b.shape), dtype or torch.int64
    element = torch.promote_types(a.dtype, b.dtype)
    by_rows, packed = (
        rows.kernels(a, b, dtype, by_difference),
        [packing.kernel(element), kernel(out)],
    )
    if by_difference:
        packed.append(non_finite.kernel(element, out))
    if pairing.is_symbolic and pairing.is_all_pairs:
        return by_rows + packed
    return packed if pairing.is_all_pairs and pairing.suits_packing else by_rows


def prepare(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The launch for such operands, or None if they need more than one."""
    packs = _plan(a.shape, b.shape, a.dtype, b.dtype, dtype or torch.int64, by_difference)
    return None if packs else rows.prepare(a, b, dtype, by_difference)


def count(
    a: Tensor, b: Tensor, dtype: torch.dtype | None = None, by_difference: bool = False
) -> Tensor:
    plan = _plan(a.shape, b.shape, a.dtype, b.dtype, dtype or torch.int64, by_difference)
    if plan is None:
        return rows.count(a, b, dtype, by_difference)
    check_devices("hamming", a=a, b=b)
    pairing, shape = plan
    queries, entries = pairing.arranged(a, b)
    if pairing.columns <= _FEW_COLUMNS < pairing.rows:
        flipped = (pairing.batches, pairing.columns, pairing.rows)
        counts = _all_pairs(entries, queries, flipped, dtype or torch.int64, by_difference)
        return counts.mT.contiguous().view(shape)
    return _all_pairs(queries, entries, shape, dtype or torch.int64, by_difference)


@functools.lru_cache(maxsize=1024)
def _plan(
    a: Ints,
    b: Ints,
    a_dtype: torch.dtype,
    b_dtype: torch.dtype,
    out: torch.dtype,
    by_difference: bool,
) -> tuple[Pairing, Ints] | None:
    """The pairing and the shape of the result, if the operands are to be packed."""
    shape = checked_shape((a, b), (a_dtype, b_dtype), out, by_difference)
    pairing = Pairing.of_broadcast(a, b)
    return (pairing, shape) if pairing.suits_packing else None


def _all_pairs(
    queries: Tensor, entries: Tensor, shape: Ints, dtype: torch.dtype, by_difference: bool
) -> Tensor:
    counts, packer = queries.new_empty(shape, dtype=dtype), packing.Packer(queries, entries)
    store, columns = entry(kernel(dtype), "store", packer.device), entries.shape[1]
    for piece in packer.pieces():
        offset = (piece.first_query * columns + piece.first_column) * dtype.itemsize
        store(*piece.pairs, counts.data_ptr() + offset, queries.shape[1] * columns, columns)
    if by_difference:
        non_finite.redo("matrix", packer, dtype, counts.data_ptr())
    return counts
