"""Times work on the current GPU while a graph is compiled."""

from collections.abc import Callable

import torch
from torch import Tensor

from fused_backend._torch import keep_gpu_busy

_HEAD_START_CYCLES = 10**6  # for each run: half a millisecond, in which the host queues it


def gpu_microseconds(step: Callable[[], object], runs: int) -> float:
    """Without the host's time. The best run counts, since the GPU may be shared or warming up."""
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
    """Zeros would draw less power, and run faster. The program's generator is left alone."""
    return tensor.normal_(generator=torch.Generator(tensor.device).manual_seed(0))
