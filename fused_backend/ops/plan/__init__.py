"""How an op runs on a GPU.

An op describes each of its passes once, as a `Pass`: the results that it has, and the steps that
fill them. The steps are written down in a `Plan`, once for each layout of the arguments, on
stand-ins that hold no memory. Everything else follows from that description:

- A call allocates the results and one workspace, and one C call walks the launches (program.py).
- The fake kernel gives the results.
- The kernels to build are those that the plan names (listing.py).
"""

from fused_backend.ops.plan.listing import by_size, either
from fused_backend.ops.plan.passes import Pass
from fused_backend.ops.plan.steps import Plan, Struct, matrix

__all__ = ["Pass", "Plan", "Struct", "by_size", "either", "matrix"]
