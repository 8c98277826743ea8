"""Runs analysis where it can neither see nor change the state of the program that is compiled."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Result = TypeVar("Result")


def in_isolation(work: Callable[[], Result]) -> Result:
    """The result of `work()`, from a new thread.

    torch keeps its saved-tensor hooks, dispatch and function modes, grad and inference modes,
    autocast settings and profiler for each thread, so a new one has none of the caller's. It gets
    only the current GPU, and the context variables, in which torch keeps its compiler's settings.
    """
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> Result:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        # All threads share autocast's cache, and the outermost autocast block empties it.
        torch.set_autocast_cache_enabled(False)
        torch.autocast_increment_nesting()
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, run).result()
