"""What a search is asked for, and the results that it has."""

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
    """Equal entries go by their columns, the lowest first.

    NaN is the greatest entry, as in `topk`. In a segment it is also the least, as in `min`.
    """

    k: int  # results in each row; with `by_segments`, one for each of k equal segments
    by_segments: bool = False
    largest: bool = True
    gives_scores: bool = False  # in place of the entries that the formula makes of them
    counts_ties: bool = False  # in segments

    def has_kernels(self, n: int) -> bool:
        """Other searches take the reference, on a GPU too."""
        if self.by_segments:
            return self.k > 0 and n // self.k >= SHORTEST_SEGMENT
        return 0 < self.k <= MOST_K

    def empty_results(self, given: Operands) -> list[Tensor]:
        """The numbers, their columns, and perhaps each best entry with how many equal it."""
        shape, new = (given.shape[0], self.k), given.a.new_empty
        ties = [new((*shape, 2), dtype=given.dtype)] if self.counts_ties else []
        return [new(shape, dtype=given.dtype), new(shape, dtype=torch.int64), *ties]
