"""Two-dimensional convolutions."""

from collections.abc import Iterator

from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Trace, Value
from fused_backend.ops._library import FLOATS
from fused_backend.ops.conv.public import CONV2D
from fused_backend.patterns.policy import LAUNCH_BOUND_BYTES, fusable_consumer


def find(trace: Trace) -> Iterator[Match]:
    for value in trace.named("convolution"):
        if value.ndim == 4 and not value["transposed"]:
            yield _match(value)


def _match(value: Value) -> Match:
    tensors = [value[name] for name in ("input", "weight", "bias")]
    match = Match(value, {value}, describe(tensors[0].shape, tensors[1].shape))
    if value.dtype not in FLOATS:
        match.obstacle = f"the kernels do not compute in {value.dtype}"
        return match
    pin = match.assumptions.pin
    for size in tensors[1].shape:
        pin(size)
    window = [[pin(n) for n in value[name]] for name in ("stride", "padding", "dilation")]
    operands = [
        x and (Call.of(x).detach() if value.cuts(x) else Call.of(x)) for x in tensors
    ]
    pairs = [(numbers * 2)[:2] for numbers in window]
    match.replacements[value] = Call(CONV2D, *operands, *pairs, pin(value["groups"]))
    match.objection = _objection(value)
    return match


def _objection(value: Value) -> str | None:
    _, depth, rows, columns = map(size_hint, value["weight"].shape)
    narrow = depth * rows * columns <= 36 and value["groups"] == 1
    if value.tracked or not narrow or value.strides[-1] != 1 or fusable_consumer(value):
        return "cuDNN is as fast on this shape"
    if value.bytes_hint < LAUNCH_BOUND_BYTES:
        return "it is too small to pay for a launch of its own"
    return None


FAMILY = Family("conv", find, clues=("conv",))
