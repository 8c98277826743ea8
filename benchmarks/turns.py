"""Runs jobs that compile side by side, and that take turns at timing.

Each job is a process. While one is timed, the others are stopped, with the compilers that they have
started, so that it has the host and the GPU to itself.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from statistics import median
from typing import Any

import torch

from fused_backend._cli.measuring import seconds_in_loop

Job = Callable[[], Any]
Step = Callable[[], object]

# The arguments of `torch.compile` for a comparison in which every match is replaced.
BACKENDS: dict[str, dict[str, Any]] = {
    "inductor": {},
    "fused": {"backend": "fused", "options": {"fused.policy": "always"}},
}

_ASKS, _DONE, _RESULT = range(3)
_DRAIN_SECONDS = 0.1  # for the kernels that the stopped jobs have queued
_ROUNDS = 9
_HEAD_START_SECONDS, _CYCLES_PER_SECOND = 1e-3, 2e9
_parent: list[Connection] = []


def results_of(jobs: Iterable[Job], workers: int) -> Iterator[Any]:
    """In the order in which the jobs end."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or importing Inductor would start CUDA
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx"])
    pending, running = [*jobs][::-1], dict[Any, Any]()
    failures = 0
    try:
        while pending or running:
            while pending and len(running) < workers:
                ours, theirs = context.Pipe()
                running[ours] = context.Process(target=_work, args=(pending.pop(), theirs))
                running[ours].start()
                theirs.close()
            link: Any = wait(running)[0]
            try:
                kind, result = link.recv()
                if kind == _ASKS:
                    with _stopped([job.pid for other, job in running.items() if other is not link]):
                        link.send(None)
                        link.recv()
                    continue
                yield result
            except (EOFError, ConnectionError):  # its traceback is printed, and the others go on
                failures += 1
            del running[link]
    finally:
        _signal([job.pid for job in running.values()], signal.SIGKILL)
    if failures:
        raise ChildProcessError(f"{failures} jobs failed")


@contextmanager
def alone() -> Iterator[None]:
    """Within a job: its turn."""
    _parent[0].send((_ASKS, None))
    _parent[0].recv()
    try:
        yield
    finally:
        _parent[0].send((_DONE, None))


def wall_us(steps: Mapping[str, Step], sample_seconds: float = 0.003) -> dict[str, float]:
    """The time of a call in a loop.

    A shared host's speed drifts by a third, so the steps alternate, and each is held against the
    first one's time in the same round.
    """
    calls = {
        name: max(2, round(sample_seconds / min(seconds_in_loop(step, 1) for _ in range(2))))
        for name, step in steps.items()
    }
    rounds = [
        {name: seconds_in_loop(steps[name], calls[name]) for name in steps} for _ in range(_ROUNDS)
    ]
    first = next(iter(steps))
    unit = 1e6 * median(times[first] for times in rounds)
    return {name: unit * median(times[name] / times[first] for times in rounds) for name in steps}


def gpu_us(step: Step, calls: int = 1) -> float:
    """The time of a call whose launches are already queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    before = time.perf_counter()
    step()
    head_start = _HEAD_START_SECONDS + 2 * calls * (time.perf_counter() - before)
    times = []
    for _ in range(2):
        torch.cuda._sleep(int(head_start * _CYCLES_PER_SECOND))
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return min(times)


def _work(job: Job, parent: Connection) -> None:
    os.setpgrp()
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)  # as in `measuring.seconds`
    _parent.append(parent)
    parent.send((_RESULT, job()))


@contextmanager
def _stopped(groups: list[int]) -> Iterator[None]:
    try:
        _signal(groups, signal.SIGSTOP)
        time.sleep(_DRAIN_SECONDS)
        yield
    finally:
        _signal(groups, signal.SIGCONT)


def _signal(groups: list[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError):
            try:
                os.killpg(group, number)
            except ProcessLookupError:  # it is too young to lead a group, or has ended
                os.kill(group, number)
