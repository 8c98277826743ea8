"""Times our kernels against cuDNN's, whose speed on a given shape cannot be predicted."""

import functools
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._torch import is_inductor_deterministic
from fused_backend.build import BuildError
from fused_backend.ops._target import assumed, convolution_allows_tf32, exists
from fused_backend.ops.conv.geometry import ConvGeometry
from fused_backend.ops.conv.public import CONV2D
from fused_backend.ops.conv.window import memory_format
from fused_backend.ops.plan.listing import OpCall, load_kernels_of
from fused_backend.patterns.stopwatch import gpu_microseconds, randomised

_RUNS = 5
_MOST_BYTES = 2**28  # of input and result; for more, time part of the batch and scale up


class Trial(NamedTuple):
    """Everything that a layer's time depends on, except for torch's settings."""

    geometry: ConvGeometry
    device: torch.device
    # Whether our kernels would compute the input gradient, and the filter gradient.
    gradients: tuple[bool, bool]


class Times(NamedTuple):
    """In microseconds."""

    ours: float
    cudnn: float


def times_of(trials: Collection[Trial]) -> dict[Trial, Times]:
    """Times the trials, except where that is not allowed or the compiler or memory is lacking."""
    trials, found = {trial for trial in trials if _may_time(trial.device)}, {}
    settings = torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark
    with suppress(BuildError):
        load_kernels_of({_listed(trial) for trial in trials})
        for trial in trials:
            with suppress(torch.OutOfMemoryError), torch.cuda.device(trial.device):
                found[trial] = _time(trial, *settings, convolution_allows_tf32())
    return found


def _may_time(device: torch.device) -> bool:
    """Whether timing is allowed and possible.

    Timings vary between runs, so the choice of kernels would vary too, and with it the last bits of
    the results. The deterministic modes therefore rule it out.
    """
    must_repeat = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    if must_repeat or is_inductor_deterministic() or assumed().arch or not exists(device):
        return False
    return not torch.cuda.is_current_stream_capturing()


def _arguments(trial: Trial, make: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
    """The arguments of `CONV2D`. `make` turns meta tensors into the images and the filters."""
    geometry, layout = trial.geometry, memory_format(trial.geometry.channels_last)
    tensors = (
        make(torch.empty(shape, dtype=geometry.dtype, device="meta", memory_format=layout))
        for shape in (geometry.images, geometry.filters)
    )
    operands = map(Tensor.requires_grad_, tensors, trial.gradients)
    return *operands, None, *geometry.window, None, None, geometry.after


def _listed(trial: Trial) -> OpCall:
    return OpCall.of(CONV2D, _arguments(trial, lambda x: x), {})._replace(device=trial.device)


@functools.cache
def _time(trial: Trial, *settings: bool) -> Times:
    """Times both sides. cuDNN's `settings` are passed only to be part of the cache key."""
    geometry, (batch, *image) = trial.geometry, trial.geometry.images
    part = math.ceil(batch * min(_MOST_BYTES / geometry.traffic, 1))
    images, filters, *others = _arguments(
        trial._replace(geometry=geometry._replace(images=(part, *image))),
        lambda like: randomised(torch.empty_like(like, device=trial.device)),
    )
    padded, window = geometry.window.padded(images)
    trained = [x for x in (images, filters) if x.requires_grad]

    def time(convolve: Callable[[], Tensor]) -> float:
        def step() -> None:
            result = convolve()
            if trained:
                torch.autograd.grad(result, trained, result.detach())

        with torch.autograd.set_multithreading_enabled(False):
            return gpu_microseconds(step, _RUNS) * batch / part

    return Times(
        ours=time(lambda: CONV2D(images, filters, *others)),
        cudnn=time(lambda: F.conv2d(padded, filters, None, *window.plain())),
    )
