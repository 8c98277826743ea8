"""Launches csrc/hamming/pack.cu or words.cu, piece by piece into a bounded workspace, and
non_finite.cu.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops._grid import ceil_div, even_share, round_up, slices
from fused_backend.ops.hamming.operands import Rule
from fused_backend.ops.plan import Plan, Struct

# For each operand. The host cannot know how well the values will pack, and must plan for the worst.
WORKSPACE_BYTES = 2**27

_ALPHABET_BYTES = constant("hamming/pack.cu", "kAlphabetBytes")
_PRODUCT_WORDS = constant("hamming/format.cuh", "kProductWords")


class Piece(NamedTuple):
    """Packed queries and entries, which stay valid until the next piece is asked for."""

    pairs: Struct  # the `Pairs` of csrc/hamming/format.cuh
    first_query: int  # counted through the batches; a piece's queries are adjacent in that count
    first_column: int
    is_last: bool  # of these queries


class Packer:
    """For queries [batches, rows, length] and entries [batches, columns, length] on a GPU."""

    def __init__(self, plan: Plan, queries: Tensor, entries: Tensor, rule: Rule) -> None:
        self.plan, self.queries, self.entries, self._rule = plan, queries, entries, rule
        source = "hamming/words.cu" if rule.packed else "hamming/pack.cu"
        self._kernel = Kernel.of(source, T=queries.dtype)
        self.words = ceil_div(rule.positions(queries), 32)
        are_bits = rule.packed or queries.dtype == torch.bool
        planes = 2 if are_bits else 8 * queries.itemsize
        self._row_bytes = 4 * round_up(planes * self.words, _PRODUCT_WORDS)
        self._capacity = WORKSPACE_BYTES // self._row_bytes
        self.columns_at_once = even_share(entries.shape[1], self._capacity)
        self._surveys_entries = entries.shape[1] < queries.shape[1]
        self._alphabet = None if are_bits else self._survey()

    def pieces(self, most_queries: int | None = None) -> Iterator[Piece]:
        batches, rows, columns = *self.queries.shape[:2], self.entries.shape[1]
        room = min(self._capacity, most_queries or self._capacity)
        rows_at_once = even_share(rows, room)
        batches_at_once = max(min(batches, room // rows, self._capacity // columns), 1)
        packed_queries = self._allocate(batches_at_once * rows_at_once * self._row_bytes)
        packed_entries = self._allocate(batches_at_once * self.columns_at_once * self._row_bytes)
        for batch in slices(batches, batches_at_once):
            for own in slices(rows, rows_at_once):
                self._pack(packed_queries, queries := self.queries[batch, own], of_entries=False)
                for others in slices(columns, self.columns_at_once):
                    entries = self.entries[batch, others]
                    if own.start == 0 or self.columns_at_once < columns:
                        self._pack(packed_entries, entries, of_entries=True)
                    pairs = dict(
                        alphabet=self._alphabet,
                        queries=packed_queries,
                        entries=packed_entries,
                        batches=len(queries),
                        rows=queries.shape[1],
                        columns=entries.shape[1],
                        words=self.words,
                        first_column=others.start,
                    )
                    first_query = batch.start * rows + own.start
                    yield Piece(pairs, first_query, others.start, others.stop >= columns)

    def redo_non_finite(self, result: str, out: torch.dtype, **arguments: Any) -> None:
        """Gives a "matrix", "search" or "count" the NaNs of `cdist`. A search has -1 for them."""
        kernel = Kernel.of("hamming/non_finite.cu", T=self.queries.dtype, OUT=out)
        queries, entries = codes(self.queries), codes(self.entries)
        operands = dict(alphabet=self._alphabet, queries=queries, entries=entries)
        self.plan.launch(kernel, f"redo_{result}", operands=operands, **arguments)

    def _pack(self, packed: Tensor, part: Tensor, of_entries: bool) -> None:
        if self._rule.packed:
            self.plan.launch(self._kernel, "pack", packed=packed, codes=codes(part))
            return
        side = of_entries != self._surveys_entries
        self.plan.launch(
            self._kernel,
            "pack",
            packed=packed,
            alphabet=self._alphabet,
            codes=codes(part),
            side=side,
        )

    def _survey(self) -> Tensor:
        alphabet = self._allocate(_ALPHABET_BYTES)
        smaller = self.entries if self._surveys_entries else self.queries
        self.plan.launch(self._kernel, "survey", alphabet=alphabet, codes=codes(smaller))
        return alphabet

    def _allocate(self, size: int) -> Tensor:
        return self.queries.new_empty(size, dtype=torch.uint8)


def codes(tensor: Tensor) -> Struct:
    """The `Codes` of csrc/hamming/format.cuh."""
    (batches, rows, length), (batch_stride, row_stride, step) = tensor.shape, tensor.stride()
    sizes = dict(batches=batches, rows=rows, length=length)
    return dict(data=tensor, **sizes, batch_stride=batch_stride, row_stride=row_stride, step=step)
