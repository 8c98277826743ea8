"""Whether a network keeps its GPU busy. If it does not, a faster kernel gains nothing.

The figures are an H100's, with the models of benchmarks/models.py.
"""

import math

from fused_backend._torch import size_hint
from fused_backend.graph.fates import PRODUCTS
from fused_backend.graph.trace import Trace, Value

# A smaller graph may be a piece of a step that is bound by the GPU.
_FEWEST_LAYERS = 12
# The forward time of a layer, in us, that hides the host's work for it, by `training`. This is
# three quarters of what a slow host needed.
_LEAST_TIME = {False: 45, True: 70}
# In a microsecond, with 16 bits.
_BYTES, _DENSE_PRODUCTS, _STEM_PRODUCTS, _DEPTHWISE_PRODUCTS = 2.5e6, 2.5e8, 1.6e7, 6e6

HOST_BOUND = "the host bounds this network: try a larger batch, or mode='reduce-overhead'"


def idle_time(trace: Trace) -> float:
    """How long the GPU waits for the host to launch the graph's layers, in us."""
    layers = trace.named("convolution", *PRODUCTS)
    if len(layers) < _FEWEST_LAYERS:
        return 0
    return sum(_LEAST_TIME[x.tracked] - _time(x) for x in layers)


def _time(layer: Value) -> float:
    """Under Inductor, with one pointwise pass after it."""
    traffic = sum(x.bytes_hint for x in layer.inputs) + 3 * layer.bytes_hint
    if layer.name in PRODUCTS:
        depth, rate = size_hint(layer.inputs[-1].shape[-2]), _DENSE_PRODUCTS
    else:
        _, channels, *taps = map(size_hint, layer["weight"].shape)
        depth = channels * math.prod(taps)
        narrow = _DEPTHWISE_PRODUCTS if channels == 1 else _STEM_PRODUCTS
        rate = narrow if channels <= 4 else _DENSE_PRODUCTS
    return max(traffic / _BYTES, layer.numel_hint * depth / rate * layer.dtype.itemsize / 2)
