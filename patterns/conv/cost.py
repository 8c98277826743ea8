"""Where our kernels beat cuDNN. The rules come from benchmarks/conv_sweep.py on an H100."""

import math

from fused_backend.ops.conv import depthwise, launch
from fused_backend.patterns.conv.layer import Layer
from fused_backend.patterns.policy import TOO_SMALL

_AS_FAST = "cuDNN is as fast on this shape"
_LEAST_BYTES = 2**25


def objection(layer: Layer) -> str | None:
    problem = layer.problem
    if not depthwise.accepts(problem):
        if problem.window.groups > 1 or problem.filters[1] > 16 or problem.filters[0] > 128:
            return _AS_FAST
        if not launch.takes_tensor_cores(problem):
            return _AS_FAST
    traffic = (math.prod(problem.images) + math.prod(problem.result)) * problem.dtype.itemsize
    return TOO_SMALL if traffic < _LEAST_BYTES else None
