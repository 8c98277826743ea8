"""The raw ops on a GPU: dispatches each pass to the kernel that suits it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.ops._target import convolution_allows_tf32, setting
from fused_backend.ops.conv import depthwise, direct, narrow, norm_launch
from fused_backend.ops.conv.geometry import Arguments, ConvGeometry, Convolving
from fused_backend.ops.plan import Plan


def takes_tensor_cores(geometry: ConvGeometry, tf32: bool) -> bool:
    is_allowed = geometry.dtype != torch.float32 or tf32
    return is_allowed and not depthwise.accepts(geometry) and narrow.accepts(geometry)


def forward(plan: Plan, out: Tensor, given: Arguments, statistics: Tensor | None = None) -> None:
    """If the kernel cannot compute the result's `statistics` as it writes, a second pass does."""
    if out.numel() == 0:
        return
    geometry, input = given.geometry, given.input
    affines = given.before.affine(None), given.after.affine(given.bias)
    work = Convolving(out, input, given.weight, *affines)
    if depthwise.accepts(geometry):
        depthwise.convolve(plan, geometry, work := work._replace(totals=statistics))
    # Like cuDNN, follow the TF32 setting at the time of each call.
    elif takes_tensor_cores(geometry, input.itemsize == 4 and plan.asks(convolution_allows_tf32)):
        work = work._replace(totals=statistics) if geometry.channels_last else work
        narrow.convolve(plan, geometry, work)
    else:
        direct.convolve(plan, geometry, work)
    if statistics is not None and work.totals is None:
        norm_launch.statistics(plan, statistics, out)


def input_gradient(plan: Plan, out: Tensor, given: Arguments, grad: Tensor) -> None:
    if out.numel() and depthwise.accepts(geometry := given.geometry, backward=True):
        depthwise.convolve(plan, geometry, Convolving(out, grad, given.weight), transposed=True)
    else:
        _by_cudnn(plan, (out, None, None), given, grad)


def filter_gradients(plan: Plan, out: Sequence[Tensor], given: Arguments, grad: Tensor) -> None:
    if grad.numel() and depthwise.accepts(given.geometry, backward=True):
        for_weight, for_bias = out
        depthwise.filter_gradients(plan, given.geometry, for_weight, for_bias, grad, given.input)
    else:
        _by_cudnn(plan, (None, *out), given, grad)


def _by_cudnn(plan: Plan, out: Sequence[Tensor | None], given: Arguments, grad: Tensor) -> None:
    """Computes gradients with cuDNN's deterministic algorithms, as our kernels are deterministic.

    Those algorithms have 20 times eager's error in the filter gradient. That only shows in float32
    without TF32, so this case is computed in float64.
    """
    wanted, window, dtype = [x is not None for x in out], given.window, grad.dtype
    if wanted[1] and dtype == torch.float32 and not plan.asks(convolution_allows_tf32):
        dtype = torch.float64

    def run(*tensors: Tensor) -> Sequence[Tensor | None]:
        with setting(torch.backends.cudnn, "deterministic", True):
            return window.gradients_by_torch(*(x.to(dtype) for x in tensors), wanted=wanted)

    plan.compute(out, run, grad, given.input, given.weight)
