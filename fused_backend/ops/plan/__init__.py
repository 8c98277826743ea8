"""How an op runs on a GPU.

A pass is the GPU work of one raw op, such as a forward or a backward. An op describes each pass
once, as a `Pass`: the results to allocate, and the steps (kernel launches and torch calls) that
fill them. The steps are recorded in a `Plan`, once for each layout of the arguments, on stand-in
tensors that hold no memory. Everything else follows from that description:

- A call allocates the results and one workspace. One C call then issues each run of consecutive
  launches (program.py).
- The fake kernel returns the results without filling them.
- The kernels to build are those that the plan names (listing.py).
"""

from fused_backend.ops.plan.listing import by_size, either
from fused_backend.ops.plan.passes import Pass
from fused_backend.ops.plan.steps import Plan, Struct, matrix

__all__ = ["Pass", "Plan", "Struct", "by_size", "either", "matrix"]
