"""Interprets two operands that broadcast as batches of queries against entries."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.ops._target import assumed

Shape = Sequence[int]

_MAX_LENGTH = 2**20  # in elements, so that several packed rows of any dtype fit in the workspace


class Pairing(NamedTuple):
    """The sizes of a comparison of `rows` queries with `columns` entries, of `length` elements.

    The result's dimensions are those of the batch, then the queries', then the entries'.
    """

    batch: tuple[int, ...]
    rows: int
    columns: int
    length: int
    swapped: bool = False  # `b` holds the queries

    @staticmethod
    def of_broadcast(a: Shape, b: Shape) -> "Pairing":
        """The pairing of operands of these shapes, as `hamming_distance` takes them."""
        sizes = _aligned(a[:-1], b[:-1])
        last = next((pair for pair in reversed(sizes) if not all(map(_is_one, pair))), (1, 1))
        swapped = not _is_one(last[0])
        if swapped:
            sizes = [(y, x) for x, y in sizes]
        columns = _pop_own(sizes, 1)
        rows = _pop_own(sizes, 0)
        return Pairing(_shared(sizes), rows, columns, a[-1], swapped)

    @staticmethod
    def of_search(a: Shape, b: Shape) -> "Pairing":
        """The pairing of queries [..., rows, length] and entries [..., columns, length]."""
        sizes = _aligned(a[:-2], b[:-2])
        rows = a[-2] * _pop_own(sizes, 0)
        return Pairing(_shared(sizes), rows, b[-2], a[-1])

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @property
    def is_all_pairs(self) -> bool:
        return not _is_one(self.rows) and not _is_one(self.columns)

    @property
    def can_be_packed(self) -> bool:
        has_pairs = self.is_all_pairs and self.batches * self.rows * self.columns > 0
        return has_pairs and 0 < self.length <= _MAX_LENGTH

    @property
    def suits_packing(self) -> bool:
        """Whether rows are reused often enough to be worth packing, and tiles are well filled."""
        pairs = self.rows * self.columns
        enough = min(self.rows, self.columns) >= 4 and pairs >= 2**12
        is_large = (enough and self.batches * pairs >= 2**16) or assumed().large_batch
        return is_large and self.can_be_packed

    def arranged(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Queries [batches, rows, length] and entries [batches, columns, length], of one dtype."""
        dtype, ndim = torch.promote_types(a.dtype, b.dtype), max(a.ndim, b.ndim)

        def arrange(codes: Tensor, count: int) -> Tensor:
            codes = codes.to(dtype)
            if self.batches != 1:
                codes = codes[(None,) * (ndim - codes.ndim)]
                codes = codes.expand(*self.batch, *codes.shape[len(self.batch) :])
            return codes.reshape(self.batches, count, self.length)

        queries, entries = (b, a) if self.swapped else (a, b)
        return arrange(queries, self.rows), arrange(entries, self.columns)


def _is_one(size: int) -> bool:
    return isinstance(size, int) and size == 1


def _aligned(a: Shape, b: Shape) -> list[tuple[int, int]]:
    ndim = max(len(a), len(b))
    return list(zip([1] * (ndim - len(a)) + [*a], [1] * (ndim - len(b)) + [*b], strict=True))


def _pop_own(sizes: list[tuple[int, int]], side: int) -> int:
    """Pops the trailing dimensions that only this side has, and returns their sizes' product."""
    count = 1
    while sizes and _is_one(sizes[-1][1 - side]):
        count *= sizes.pop()[side]
    return count


def _shared(sizes: list[tuple[int, int]]) -> tuple[int, ...]:
    return tuple(y if _is_one(x) else x for x, y in sizes)
