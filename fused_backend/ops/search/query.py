"""What a search is asked for, and the results that it has."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.ops.pairs.job import Operands

QUERY_SCHEMA = "SymInt k, bool by_segments, bool largest, bool gives_scores"


class Query(NamedTuple):
    """Equal entries go by their columns, the lowest first.

    NaN is the greatest entry, as in `topk`. In a segment it is also the least, as in `min`.
    """

    k: int  # results in each row; with `by_segments`, one for each of k equal segments
    by_segments: bool = False
    largest: bool = True
    gives_scores: bool = False  # in place of the entries that the formula makes of them

    def empty_results(self, given: Operands) -> tuple[Tensor, Tensor]:
        """The numbers and their columns."""
        shape, new = (given.shape[0], self.k), given.a.new_empty
        return new(shape, dtype=given.dtype), new(shape, dtype=torch.int64)
