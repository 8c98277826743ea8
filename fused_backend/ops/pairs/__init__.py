"""Reductions of any formula over the products of all pairs of rows, without storing those.

The backend alone calls this op. reductions.py has the language, job.py what a pass is given and
asked for, and derive.py turns a forward job into a backward one.
"""

from fused_backend.ops.pairs.public import REDUCE_PAIRS

__all__ = ["REDUCE_PAIRS"]
