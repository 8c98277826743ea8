"""Calls the C entry points of kernel libraries (see csrc/common/entry.cuh)."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fused_backend._torch import current_device_index, current_stream_handle
from fused_backend.build import Kernel, architecture, build

Entry = Callable[..., None]

_assumed: list[str] = []


@functools.cache
def entry(kernel: Kernel, name: str, device: int) -> Entry:
    """`FUSED_ENTRY(name, ...)` of `kernel`, to be called with flat ints and floats.

    It launches on the current stream of `device`, and raises if the launch fails.
    """
    library = _load(kernel, architecture(device))
    call, describe = library[f"fused_{name}"], library[f"fused_{name}_format"]
    describe.restype = ctypes.c_char_p
    pack = struct.Struct(describe()).pack

    def launch(*arguments: float) -> None:
        if current_device_index() != device:
            with torch.cuda.device(device):
                return launch(*arguments)
        if status := call(pack(current_stream_handle(device), *arguments)):
            cause = library.fused_error_text(status).decode()
            raise RuntimeError(f"fused-backend: {name} in {kernel.source} failed: {cause}")

    return launch


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def real(number: float) -> int:
    """As a `Real`."""
    return struct.unpack("q", struct.pack("d", number))[0]


def use_hopper(device: torch.device | int) -> bool:
    """Whether to take the sm_90a path. FUSED_BACKEND_PORTABLE=1 forces the portable one."""
    if os.environ.get("FUSED_BACKEND_PORTABLE") == "1":
        return False
    return _assumed[-1] == "sm_90a" if _assumed else _is_hopper(device)


@contextmanager
def assuming(arch: str) -> Iterator[None]:
    """Chooses kernels as if the tensors were on such a GPU."""
    _assumed.append(arch)
    try:
        yield
    finally:
        _assumed.pop()


@functools.cache
def _is_hopper(device: torch.device | int) -> bool:
    on_gpu = torch.cuda.is_available() and (isinstance(device, int) or device.type == "cuda")
    return on_gpu and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def _load(kernel: Kernel, arch: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(build([kernel], arch)[kernel]))
    library.fused_error_text.restype = ctypes.c_char_p
    return library
