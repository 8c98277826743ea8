"""Runs analysis where it can neither see nor change the state of the program that is compiled."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

Result = TypeVar("Result")


def in_isolation(work: Callable[[], Result]) -> Result:
    """Runs `work()` in a new thread, and returns its result.

    In torch, saved-tensor hooks, dispatch and function modes, grad and inference modes, autocast
    settings and the profiler are thread-local, so a new thread has none of the caller's. It
    inherits only the current stream and the context variables, which hold the compiler's settings.
    """
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def answer() -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)  # this also makes the stream's GPU the current device
            # All threads share autocast's weight cache, and leaving the outermost autocast block
            # empties it. This thread must neither fill it nor empty it.
            torch.set_autocast_cache_enabled(False)
            torch.autocast_increment_nesting()
            future.set_result(context.run(work))
        except BaseException as error:
            future.set_exception(error)

    # An executor would refuse the work once the main thread has ended, as it has in many servers.
    future: Future[Result] = Future()
    context = contextvars.copy_context()
    threading.Thread(target=answer).start()
    return future.result()
