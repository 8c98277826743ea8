"""Launches csrc/conv/direct.cu, which takes any convolution."""

from fused_backend.ops.conv.geometry import ConvGeometry, Convolving
from fused_backend.ops.plan import Plan

_STAGED_WEIGHTS = 8192  # floats of shared memory for the filters of one input channel
_PIXELS, _CHANNELS = 4, 16


def convolve(plan: Plan, geometry: ConvGeometry, work: Convolving) -> None:
    groups, most = geometry.window.groups, max(min(_CHANNELS, _STAGED_WEIGHTS // geometry.taps), 1)
    # `tile`, the number of output channels that a thread accumulates, is a power of two.
    tile = min(1 << (geometry.filters[0] // groups - 1).bit_length(), 1 << most.bit_length() - 1)
    plan.launch(
        geometry.kernel("direct", PIXELS=_PIXELS, CHANNELS=tile),
        "convolve",
        **work.tensors(),
        before=work.before,
        after=work.after,
        padding=geometry.padding,
        groups=groups,
    )
