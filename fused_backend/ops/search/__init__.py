"""The best entries in each row of a formula over a product, without storing the product.

A search gives the best k of each row, or the best one of each segment of adjacent columns. Its
formula is that of ops/pairs/job.py, with one score.
"""

from fused_backend.ops.search.public import CHOSEN_SCORES, SEARCH_PAIRS, similarity_topk

__all__ = ["CHOSEN_SCORES", "SEARCH_PAIRS", "similarity_topk"]
