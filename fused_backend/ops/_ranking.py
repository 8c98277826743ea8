"""Selects the best k numbers of each row, for all searches: launches csrc/ranking/select.cu.

A top-k search first finds the best number in each group of adjacent indices. The best k numbers lie
in the best k groups, however the numbers are ordered, so only those groups are recomputed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops.plan import Plan, Struct, by_size

SELECT = Kernel.of("ranking/select.cu")
MOST_K = constant("ranking/ranking.cuh", "kMostK")
# The bound on a row's length. A rank (the sort key of csrc/ranking/rank.cuh) has 31 bits for its
# index, and the last tile may extend past the end of the row.
INDEX_LIMIT = 2**31 - 2**16


def best_columns(numbers: Tensor, k: int, largest: bool) -> Tensor:
    """The columns of each row's best k numbers, in plain PyTorch."""
    return numbers.argsort(stable=True, descending=largest)[..., :k]


def best_of_segments(numbers: Tensor, count: int, largest: bool) -> Tensor:
    """The best column in each of a row's `count` equal segments, in plain PyTorch."""
    segments, n = numbers.unflatten(1, (count, -1)), numbers.shape[1]
    best = segments.argmax(2) if largest else segments.argmin(2)
    return best + torch.arange(0, n, n // count, device=best.device)


def tied_bests(numbers: Tensor, count: int, largest: bool) -> Tensor:
    """[M, count, 2]: each segment's best number and how many equal it, in plain PyTorch."""
    segments = numbers.unflatten(1, (count, -1))
    best = (torch.amax if largest else torch.amin)(segments, 2, keepdim=True)
    return torch.cat([best, (segments == best).sum(2, keepdim=True, dtype=best.dtype)], 2)


def select(plan: Plan, numbers: Tensor, largest: bool, into: Sequence[Tensor]) -> None:
    """Writes the best k numbers in each row of a float32 matrix, and their columns, to `into`.

    k is the width of those two tensors. If the kernel cannot take the sizes, torch sorts instead.
    """
    n, k = numbers.shape[1], into[1].shape[1]
    if by_size("selects", 0 < k <= MOST_K and n < INDEX_LIMIT):
        Best(plan, k, largest).add(numbers, n, into=into)
    else:
        plan.compute(into, lambda x: (x.gather(1, at := best_columns(x, k, largest)), at), numbers)


class Groups(NamedTuple):
    """The groups of 2^depth adjacent indices that were selected in each row.

    The index in each of `ranks` is the number of a group. If `ranks` is None, all indices count.
    """

    ranks: Tensor | None = None
    depth: int = 0

    @property
    def struct(self) -> Struct:
        """The kernel argument `ChosenGroups`."""
        stride = 0 if self.ranks is None else self.ranks.stride(0)
        return dict(ranks=self.ranks, stride=stride, depth=self.depth)


class Best:
    """Plans a running top-k of each row, over numbers that arrive in pieces of columns.

    NaN is the greatest number, and the lowest index wins among equal ones.
    """

    def __init__(self, plan: Plan, k: int, largest: bool) -> None:
        self._plan, self.k, self._largest, self._held = plan, k, largest, 0
        self.lists: Tensor | None = None  # each row's best ranks so far, unsorted

    def add(
        self,
        numbers: Tensor,
        indices: int,
        first: int = 0,
        groups: Groups | None = None,
        into: Sequence[Tensor | None] = (None, None),
        by_index: bool = False,
    ) -> None:
        """Adds a piece that covers `indices` consecutive indices, from `first` on.

        `numbers` has a column for each of them, or with `groups` only for those in the groups. For
        the last piece, `into` may give two contiguous tensors, which receive the best numbers and
        their indices. These are sorted best first, or with `by_index` by index.
        """
        rows, count = len(numbers), numbers.shape[1] if groups else indices
        if self.lists is None and into[0] is None:
            self.lists = numbers.new_empty((rows, self.k + 1), dtype=torch.int64)
        given = dict(numbers=numbers, rows=rows, count=count, stride=numbers.stride(0))
        given |= dict(groups=(groups or Groups()).struct, first=first, end=first + indices)
        out: Struct = dict(k=self.k, largest=self._largest, lists=self.lists, held=self._held)
        out |= dict(numbers=into[0], indices=into[1], by_index=by_index)
        self._plan.launch(SELECT, "select_best", given=given, out=out)
        self._held = min(self._held + indices, self.k)

    def best_groups(self, bests: Tensor, depth: int) -> tuple[Groups, Tensor]:
        """Selects the best groups, given each group's best number.

        It also returns an uninitialised tensor with room for all the numbers of those groups.
        """
        chosen = Best(self._plan, min(self.k, bests.shape[1]), self._largest)
        chosen.add(bests, bests.shape[1])
        return Groups(chosen.lists, depth), bests.new_empty((len(bests), chosen.k << depth))
