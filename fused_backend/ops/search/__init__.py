"""Finds the best entries in each row of a formula of the scores `a @ b.T`, without storing those.

An entry is the formula's value for one score. A search returns the best k entries of each row, or
the best one in each segment of adjacent columns. The formula is written as in ops/pairs/job.py, and
has one score.
"""

from fused_backend.ops.search.public import CHOSEN_SCORES, SEARCH_PAIRS, similarity_topk

__all__ = ["CHOSEN_SCORES", "SEARCH_PAIRS", "similarity_topk"]
