"""Reductions of any formula of the scores `a @ b.T`, without storing all the scores.

Only the backend calls this op. reductions.py defines the reductions that a formula may use. job.py
defines a job, which is the inputs and the results of one forward or backward pass. derive.py turns
a forward job into a backward one.
"""

from fused_backend.ops.pairs.public import REDUCE_PAIRS

__all__ = ["REDUCE_PAIRS"]
