"""Packs codes piece by piece, so that the workspace stays bounded.

This launches survey.cu, pack.cu, words.cu and non_finite.cu of csrc/hamming.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops._grid import ceil_div, even_piece_size, round_up, slices
from fused_backend.ops.hamming.operands import Rule
from fused_backend.ops.plan import Plan, Struct

# The limit for each packed operand. The format is chosen on the device, so pieces are sized for the
# largest format that the dtype can need.
WORKSPACE_BYTES = 2**27

_ALPHABET_BYTES = constant("hamming/survey.cu", "kAlphabetBytes")
_PRODUCT_WORDS = constant("hamming/format.cuh", "kProductWords")


class Piece(NamedTuple):
    """Packed queries and entries, which stay valid until the next piece is asked for."""

    pairs: Struct  # the `Pairs` of csrc/hamming/format.cuh
    first_query: int  # an index into the queries of all batches, in which a piece's are contiguous
    first_column: int
    is_last: bool  # this is the last piece of entries for these queries


class Packer:
    """Packs queries [batches, rows, length] and entries [batches, columns, length] on a GPU."""

    def __init__(
        self, plan: Plan, queries: Tensor, entries: Tensor, rule: Rule, masks: Sequence[Tensor] = ()
    ) -> None:
        """Bools may have `masks`: the valid positions of the queries, and those of the entries."""
        self.plan, self.queries, self.entries = plan, queries, entries
        self._rule, self._masks = rule, masks
        source = "hamming/words.cu" if rule.packed else "hamming/pack.cu"
        self._kernel = Kernel.of(source, T=queries.dtype)
        self.words = ceil_div(rule.positions(queries), 32)
        are_bits = rule.packed or queries.dtype == torch.bool
        planes = 1 if rule.packed else 2 if are_bits else 8 * queries.itemsize
        self._row_bytes = 4 * round_up(planes * self.words, _PRODUCT_WORDS)
        self._capacity = WORKSPACE_BYTES // self._row_bytes
        self.columns_at_once = even_piece_size(entries.shape[1], self._capacity)
        self._surveys_entries = entries.shape[1] < queries.shape[1]
        self._alphabet = None if are_bits else self._survey()

    def pieces(self, most_queries: int | None = None) -> Iterator[Piece]:
        batches, rows, columns = *self.queries.shape[:2], self.entries.shape[1]
        room = min(self._capacity, most_queries or self._capacity)
        rows_at_once = even_piece_size(rows, room)
        batches_at_once = max(min(batches, room // rows, self._capacity // columns), 1)
        for batch in slices(batches, batches_at_once):
            for own in slices(rows, rows_at_once):
                queries, packed_queries = self.queries[batch, own], self._packed(0, batch, own)
                for others in slices(columns, self.columns_at_once):
                    entries = self.entries[batch, others]
                    if own.start == 0 or self.columns_at_once < columns:
                        packed_entries = self._packed(1, batch, others)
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
        """Corrects a "matrix", "search" or "count" where `cdist` would have given NaN."""
        kernel = Kernel.of("hamming/non_finite.cu", T=self.queries.dtype, OUT=out)
        queries, entries = codes(self.queries), codes(self.entries)
        operands = dict(alphabet=self._alphabet, queries=queries, entries=entries)
        self.plan.launch(kernel, f"redo_{result}", operands=operands, **arguments)

    def sweeping(self, source: str, **macros: Any) -> Kernel:
        """The kernel of one of sweep.cuh's sinks."""
        return Kernel.of(f"hamming/{source}.cu", WORDS=self._rule.packed, **macros)

    def _packed(self, side: int, batch: slice, rows: slice) -> Tensor:
        """Packs a slice of the queries (`side` 0) or of the entries (`side` 1)."""
        plan, part = self.plan, (self.queries, self.entries)[side][batch, rows]
        if self._rule.packed:
            plan.may_launch(self._kernel)
            is_whole = part.shape[2] * part.itemsize == self._row_bytes
            if is_whole and part.is_contiguous() and plan.is_aligned(part):
                return part
        packed = self._allocate(len(part) * part.shape[1] * self._row_bytes)
        if self._rule.packed:
            plan.launch(self._kernel, "pack", packed=packed, codes=codes(part))
        elif self._masks:
            valid = codes(self._masks[side][batch, rows])
            plan.launch(self._kernel, "pack_masked", packed=packed, codes=codes(part), valid=valid)
        else:
            given = dict(alphabet=self._alphabet, codes=codes(part))
            plan.launch(
                self._kernel, "pack", packed=packed, **given, side=side != self._surveys_entries
            )
        return packed

    def _survey(self) -> Tensor:
        alphabet = self._allocate(_ALPHABET_BYTES)
        smaller = self.entries if self._surveys_entries else self.queries
        kernel = Kernel.of("hamming/survey.cu", T=smaller.dtype)
        self.plan.launch(kernel, "survey", alphabet=alphabet, codes=codes(smaller))
        return alphabet

    def _allocate(self, size: int) -> Tensor:
        return self.queries.new_empty(size, dtype=torch.uint8)


def codes(tensor: Tensor) -> Struct:
    """The `Codes` of csrc/hamming/format.cuh."""
    (batches, rows, length), (batch_stride, row_stride, step) = tensor.shape, tensor.stride()
    sizes = dict(batches=batches, rows=rows, length=length)
    return dict(data=tensor, **sizes, batch_stride=batch_stride, row_stride=row_stride, step=step)
