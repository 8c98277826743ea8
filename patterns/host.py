"""Whether a network keeps its GPU busy. If it does not, a faster kernel gains nothing.

The figures are from the models of benchmarks/models.py.
"""

import functools
import math

from fused_backend._torch import size_hint
from fused_backend.graph.fates import PRODUCTS
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.work import KernelWork
from fused_backend.patterns.card import CALL_TIME, Card

# A smaller graph may be a piece of a step that is bound by the GPU.
_FEWEST_LAYERS = 12
# The calls whose time a layer's forward pass must hide, by `training`. This is three quarters of
# what a slow host needed.
_CALLS_PER_LAYER = {False: 1.7, True: 2.6}
# What a term of 16 bits costs cuDNN: in terms of cuBLAS's, and in terms of the float32 units.
_DENSE_TERM, _STEM_TERM, _DEPTHWISE_TERM = 1.35, 1.4, 3.7

HOST_BOUND = "the host bounds this network: try a larger batch, or mode='reduce-overhead'"


class Network:
    """The convolutions and matrix products of a graph."""

    def __init__(self, trace: Trace) -> None:
        self._layers = trace.named("convolution", *PRODUCTS)
        self._idle_time = functools.cache(self._find_idle_time)

    def waits(self, card: Card, other_work: KernelWork | None) -> bool:
        """Whether the GPU waits for the host to launch the layers, even with that work to do."""
        if len(self._layers) < _FEWEST_LAYERS:
            return False
        return self._idle_time(card) > card.time(other_work or KernelWork())

    def _find_idle_time(self, card: Card) -> float:
        host = CALL_TIME * sum(_CALLS_PER_LAYER[layer.tracked] for layer in self._layers)
        return host - sum(card.time(_work(layer)) for layer in self._layers)


def _work(layer: Value) -> KernelWork:
    """Under Inductor, with one pointwise pass after it."""
    traffic = sum(x.bytes_hint for x in layer.inputs) + 3 * layer.bytes_hint
    results = layer.bytes_hint / 2  # one of float32 counts as two
    if layer.name in PRODUCTS:
        depth = size_hint(layer.inputs[-1].shape[-2])
        return KernelWork(traffic, cublas_terms=results * depth * _DENSE_TERM)
    _, channels, *taps = map(size_hint, layer["weight"].shape)
    terms = results * channels * math.prod(taps)
    if channels > 4:
        return KernelWork(traffic, cublas_terms=terms * _DENSE_TERM)
    return KernelWork(
        traffic, float_terms=terms * (_STEM_TERM if channels > 1 else _DEPTHWISE_TERM)
    )
