"""Every use of a private torch API, so that a new torch release is checked in one place."""

from collections.abc import Callable

import torch
from torch._ops import OpOverload

__all__ = ["OpOverload"]

# Absent from CPU-only builds. Each takes a tenth of the time of its public counterpart.
current_stream_handle: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_device_index: Callable[[], int] = getattr(
    torch._C, "_cuda_getDevice", torch.cuda.current_device
)

# What a size that depends on data is taken to be, where only speed is at stake.
_UNKNOWN_SIZE = 4096


def size_hint(size: int | torch.SymInt) -> int:
    """The value that a size has in the call being compiled. Adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    hint = size.node.hint
    return _UNKNOWN_SIZE if hint is None else int(hint)
