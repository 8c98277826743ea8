"""Decides whether replacing a whole gated layer pays.

Memory traffic is counted in passes. A pass is one read or one write of a tensor of the gates' size.
"""

from fused_backend._torch import size_hint
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.work import Estimate, KernelWork, Work
from fused_backend.ops._target import assumed, use_hopper
from fused_backend.ops.gated.projections import accepts
from fused_backend.patterns.gated.projections import DownProjection, Linear
from fused_backend.patterns.neighbours import fusable_consumer
from fused_backend.patterns.policy import decide
from fused_backend.patterns.probe import card_of

# The GEMM works on 256 rows at a time, and needs enough rows to fill most of those tiles. On an
# H100 with 600 rows, it is 13% slower than cuBLAS followed by the gate kernel.
_FEWEST_ROWS = 2048
# With more input features, the time that fusion saves is within the noise of the GEMM's own time.
_LONGEST_INPUT = 3072
_FEW_ROWS = f"cuBLAS is faster below {_FEWEST_ROWS} rows"


def objection_in_inference(x: Value, gates: Value) -> str | None:
    rows, depth = map(size_hint, x.shape)
    if not _takes_epilogue(x, gates, depth):
        return "the kernel needs Hopper, 16 bits, and widths that are multiples of 8"
    if depth > _LONGEST_INPUT:
        return f"beyond {_LONGEST_INPUT} inputs the gate's pass no longer shows beside them"
    if assumed().large_batch:
        return None
    # Fusion saves reading both projections back, which must outweigh the op's launch overhead.
    saving = Estimate(Work(calls=1), Work([KernelWork(2 * gates.bytes_hint)]))
    return _FEW_ROWS if rows < _FEWEST_ROWS else decide(saving, card_of(x.device))


def objection_in_training(
    trace: Trace, gates: Value, up: list[Linear], down: DownProjection, layers: int
) -> str | None:
    """Why replacing the layer does not pay in training, or None if it does.

    `layers` counts the graph's layers of this size, whose saved tensors are all in memory at once.
    """
    if trace.policy == "always":
        return None
    x, depth, width = up[0].x, up[0].depth, sum(layer.width for layer in down.layers)
    adapted = sum(2 // len(up) for layer in up if layer.adapter)  # the sides with an adapter
    fuses_up = _takes_epilogue(x, gates, depth) and not adapted
    fuses_down = _takes_epilogue(x, gates, width) and not down.adapters_dropout
    if (fuses_up or fuses_down) and size_hint(x.shape[0]) < _FEWEST_ROWS:
        return _FEW_ROWS
    size = gates.numel_hint * x.dtype.itemsize

    def kernel(passes: float, cublas_depth: int = 0, own_depth: int = 0) -> KernelWork:
        return KernelWork(passes * size, cublas_depth * size / 2, own_depth * size / 2)

    # Both versions run the down projection, and the GEMMs for the input's and weights' gradients.
    gradients = 2 * x.requires_grad + sum(2 // len(up) for layer in up if layer.is_trained)
    shared = kernel(0, gradients * depth + (1 + down.is_trained) * width)
    projections, to_gates = kernel(2, 2 * depth), kernel(bool(width), width)

    # For each adapter, Inductor writes its product, reads it back, writes the sum, and in backward
    # scales its gradient. An adapter on the down projection adds a second gradient of the gates,
    # which is written and read.
    pointwise = kernel(3 + 3 * adapted), kernel(5 + adapted + 2 * (len(down.layers) == 2))
    theirs = [shared, projections, to_gates, *pointwise]

    streams = 4 + down.is_trained
    ours = [shared, kernel(2 * bool(down.dropout))]
    ours += [kernel(3, own_depth=2 * depth)] if fuses_up else [projections, kernel(3 + adapted)]
    ours += [kernel(streams, own_depth=width)] if fuses_down else [to_gates, kernel(1 + streams)]
    if down.adapters_dropout:  # Inductor fuses this dropout with the gate, and the op does not
        theirs.append(kernel(2))
        ours.append(kernel(5))
    if not width and fusable_consumer(gates):  # Inductor fuses it with the gate, both ways
        ours.append(kernel(4))
    stored = 0 if trace.is_recomputed else layers * size
    cost = Estimate(Work(ours, 2, 2 * stored), Work(theirs, 0, (2 + down.is_trained) * stored))
    return decide(cost, card_of(x.device), trace.policy)


def _takes_epilogue(x: Value, gates: Value, depth: int) -> bool:
    sizes = size_hint(x.shape[0]), size_hint(gates.shape[-1]), depth
    return accepts(x.dtype, *sizes) and use_hopper(x.device)
