"""Runs a program forward and backward, and measures its time, memory and error."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import tree_leaves

Step = Callable[[], list[Tensor]]

_SAMPLE_SECONDS = 0.02
_SAMPLES = 5


def step_of(program: Callable[..., Any], inputs: Sequence[Tensor]) -> Step:
    """Returns a function that runs the program once, with backward if an input requires grad.

    That function returns the results, followed by the gradients of those inputs.
    """
    trained = [x for x in inputs if x.requires_grad]
    if not trained:
        return lambda: tree_leaves(program(*inputs))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        upstream = 1 + torch.rand_like(program(*inputs))

    def step() -> list[Tensor]:
        result = program(*inputs)
        return [result.detach(), *torch.autograd.grad(result, trained, upstream)]

    return step


def seconds(step: Callable[[], object]) -> float:
    """The median wall-clock time of a call in a loop, so launch overhead counts too."""
    # On a virtual machine, waking autograd's thread has added 1 to 2 ms of noise to every step.
    with torch.autograd.set_multithreading_enabled(False):
        seconds_in_loop(step, 2)
        calls = max(2, round(_SAMPLE_SECONDS / seconds_in_loop(step, 2)))
        return statistics.median(seconds_in_loop(step, calls) for _ in range(_SAMPLES))


def seconds_in_loop(step: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def peak_bytes(step: Step) -> int:
    """Returns the peak GPU memory of one step, beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def distance(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """Returns the largest relative L2 error among the tensors, or NaN if any contains a NaN."""
    pairs = [(a.double(), b.double()) for a, b in zip(got, wanted, strict=True)]
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max().item()
