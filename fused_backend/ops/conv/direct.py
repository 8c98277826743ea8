"""Launches csrc/conv/direct.cu, which takes any convolution."""

from fused_backend.ops.conv.geometry import ConvGeometry, Convolving
from fused_backend.ops.plan import Plan

_STAGED_WEIGHTS = 8192  # floats of shared memory for the filters of one input channel
_PIXELS, _CHANNELS = 4, 16


def convolve(plan: Plan, problem: ConvGeometry, work: Convolving) -> None:
    groups, most = problem.window.groups, max(min(_CHANNELS, _STAGED_WEIGHTS // problem.taps), 1)
    # `tile`, the number of output channels that a thread accumulates, is a power of two.
    tile = min(1 << (problem.filters[0] // groups - 1).bit_length(), 1 << most.bit_length() - 1)
    plan.launch(
        problem.kernel("direct", PIXELS=_PIXELS, CHANNELS=tile),
        "convolve",
        **work.tensors(),
        before=work.before,
        after=work.after,
        padding=problem.padding,
        groups=groups,
    )
