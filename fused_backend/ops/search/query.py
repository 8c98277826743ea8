"""The options of a search, and the shapes of its results."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import constant
from fused_backend.ops._ranking import MOST_K
from fused_backend.ops.pairs.job import Operands

SHORTEST_SEGMENT = constant("search/segments.cu", "kShortestSegment")
JOB_SCHEMA = "Tensor[] tensors, str roles, str formula"
QUERY_SCHEMA = "SymInt k, bool by_segments, bool largest, bool gives_scores, bool counts_ties"


class Query(NamedTuple):
    """The options of a search. Among equal entries, the lowest column comes first.

    NaN is the greatest entry, as in `topk`. With `by_segments` it also wins when the smallest entry
    is wanted, as in `min`.
    """

    k: int  # results in each row; with `by_segments`, one for each of k equal segments
    by_segments: bool = False
    largest: bool = True
    gives_scores: bool = False  # return the chosen raw scores instead of the formula's entries
    counts_ties: bool = False  # also count the entries that tie for the best of each segment

    def has_kernels(self, n: int) -> bool:
        """Whether the CUDA kernels support this search. If not, the reference runs on the GPU."""
        if self.by_segments:
            return self.k > 0 and n // self.k >= SHORTEST_SEGMENT
        return 0 < self.k <= MOST_K

    def empty_results(self, given: Operands) -> list[Tensor]:
        """Allocates the best values [M, k] and their columns [M, k].

        With `counts_ties`, a third result [M, k, 2] has each best entry and how many equal it.
        """
        shape, new = (given.shape[0], self.k), given.a.new_empty
        ties = [new((*shape, 2), dtype=given.dtype)] if self.counts_ties else []
        return [new(shape, dtype=given.dtype), new(shape, dtype=torch.int64), *ties]
