"""Times work on the current GPU while a graph is compiled."""

from collections.abc import Callable

import torch
from torch import Tensor

from fused_backend._torch import keep_gpu_busy

# GPU cycles (about half a millisecond) of busy-waiting per run, which give the CPU time to queue
# all runs before the first one starts.
_HEAD_START_CYCLES = 10**6


def gpu_microseconds(step: Callable[[], object], runs: int) -> float:
    """The GPU time of `step`, excluding launch overhead.

    The fastest run counts, since the GPU may be shared or still warming up.
    """
    step()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    keep_gpu_busy(runs * _HEAD_START_CYCLES)
    marks[0].record()
    for mark in marks[1:]:
        step()
        mark.record()
    marks[-1].synchronize()
    return 1e3 * float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])))


def randomised(tensor: Tensor) -> Tensor:
    """Fills the tensor with random numbers, without advancing the program's generator.

    Timing on zeros would mislead, because they draw less power and so run faster.
    """
    return tensor.normal_(generator=torch.Generator(tensor.device).manual_seed(0))
