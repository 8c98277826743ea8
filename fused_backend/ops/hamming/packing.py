"""Launches csrc/hamming/pack.cu, piece by piece, into a workspace of bounded size."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._grid import ceil_div
from fused_backend.ops._launch import entry, pointer
from fused_backend.ops._layout import Ints

# For each operand. The host cannot know how well the values will pack, and must plan for the worst.
WORKSPACE_BYTES = 2**27

_ALPHABET_BYTES = 2**14  # with the survey's own room


@functools.cache
def kernel(element: torch.dtype) -> Kernel:
    return Kernel.of("hamming/pack.cu", T=element)


class Piece(NamedTuple):
    """Packed queries and entries, which stay valid until the next piece is asked for."""

    pairs: Ints  # a flat `Pairs` of csrc/hamming/format.cuh
    first_query: int  # counted through the batches; a piece's queries are adjacent in that count
    first_column: int
    is_last: bool  # of these queries


class Packer:
    """For queries [batches, rows, length] and entries [batches, columns, length] on a GPU."""

    def __init__(self, queries: Tensor, entries: Tensor) -> None:
        self.queries, self.entries = queries, entries
        self.device = queries.get_device()
        self.words = ceil_div(queries.shape[2], 32)
        planes = 2 if queries.dtype == torch.bool else 8 * queries.itemsize
        self._row_bytes = ceil_div(planes * self.words, 8) * 32
        self._capacity = WORKSPACE_BYTES // self._row_bytes
        self.columns_at_once = _even_share(entries.shape[1], self._capacity)
        self._surveys_entries = entries.shape[1] < queries.shape[1]
        self._alphabet = None if queries.dtype == torch.bool else self._survey()

    @property
    def operands(self) -> Ints:
        """A flat `Operands` of csrc/hamming/non_finite.cu."""
        return (pointer(self._alphabet), *_codes(self.queries), *_codes(self.entries))

    def pieces(self, most_queries: int | None = None) -> Iterator[Piece]:
        batches, rows, columns = *self.queries.shape[:2], self.entries.shape[1]
        room = min(self._capacity, most_queries or self._capacity)
        rows_at_once = _even_share(rows, room)
        batches_at_once = max(min(batches, room // rows, self._capacity // columns), 1)
        query_bytes = batches_at_once * rows_at_once * self._row_bytes
        entry_bytes = batches_at_once * self.columns_at_once * self._row_bytes
        workspace = self._allocate(query_bytes + entry_bytes)
        packed_queries, packed_entries = workspace.data_ptr(), workspace.data_ptr() + query_bytes
        alphabet, side = pointer(self._alphabet), int(self._surveys_entries)
        pack = entry(kernel(self.queries.dtype), "pack", self.device)
        for batch in _ranges(batches, batches_at_once):
            for own in _ranges(rows, rows_at_once):
                pack(packed_queries, alphabet, *_codes(self.queries, batch, own), side)
                for others in _ranges(columns, self.columns_at_once):
                    if own.start == 0 or len(others) < columns:
                        codes = _codes(self.entries, batch, others)
                        pack(packed_entries, alphabet, *codes, 1 - side)
                    sizes = (len(batch), len(own), len(others), self.words)
                    pairs = (alphabet, packed_queries, packed_entries, *sizes, others.start)
                    first_query = batch.start * rows + own.start
                    yield Piece(pairs, first_query, others.start, others.stop == columns)

    def _survey(self) -> Tensor:
        alphabet = self._allocate(_ALPHABET_BYTES)
        smaller = self.entries if self._surveys_entries else self.queries
        entry(kernel(smaller.dtype), "survey", self.device)(alphabet.data_ptr(), *_codes(smaller))
        return alphabet

    def _allocate(self, size: int) -> Tensor:
        return self.queries.new_empty(size, dtype=torch.uint8)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest pieces of at most `most`, if they are of nearly one size."""
    return ceil_div(count, ceil_div(count, most))


def _ranges(count: int, step: int) -> Iterator[range]:
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def _codes(tensor: Tensor, batch: range | None = None, rows: range | None = None) -> Ints:
    """A flat `Codes` of csrc/hamming/format.cuh, for the whole tensor or for a part."""
    strides = tensor.stride()
    if batch is None or rows is None:
        return (tensor.data_ptr(), *tensor.shape, *strides)
    offset = (batch.start * strides[0] + rows.start * strides[1]) * tensor.itemsize
    return (tensor.data_ptr() + offset, len(batch), len(rows), tensor.shape[2], *strides)
