"""Calls the C entry points of kernel libraries (see csrc/common/entry.cuh)."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import current_device_index, current_stream_handle
from fused_backend.build import Kernel, architecture, load

Entry = Callable[..., None]


class Assumed(NamedTuple):
    """A run on a GPU, whose kernels `fused-backend build` lists. The defaults assume nothing."""

    arch: str = ""
    large_batch: bool = False  # the batch is past every threshold, whatever its size is here
    tf32: bool = True  # False if that run turns TF32 off
    cdist_gives_nan: bool = True  # for a NaN and p=0, which depends on torch's version


_assumed = [Assumed()]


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
    return arch == "sm_90a" if (arch := _assumed[-1].arch) else _is_hopper(device)


def tf32_is_overridden() -> bool:
    """NVIDIA_TF32_OVERRIDE=0 turns TF32 off in cuDNN and cuBLAS, whatever torch's flags say."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" or not _assumed[-1].tf32


def matmul_allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not tf32_is_overridden()


def stands_for_gpu(tensor: Tensor) -> bool:
    """Whether the tensor is on a GPU, or kernels are being listed as if it were."""
    return tensor.is_cuda or bool(_assumed[-1].arch)


def assumed() -> Assumed:
    return _assumed[-1]


def possible_runs() -> list[Assumed]:
    """Runs on the assumed GPU that, between them, make each choice that a CPU cannot foresee.

    No family depends on both TF32 and `cdist`, so those two need not be varied apart.
    """
    return [
        assumed()._replace(large_batch=large_batch, tf32=usual, cdist_gives_nan=usual)
        for large_batch in (False, True)
        for usual in (True, False)
    ]


@contextmanager
def assuming(arch: str, *others: bool) -> Iterator[None]:
    """Chooses kernels as for a run on such a GPU. Takes the fields of `Assumed`."""
    _assumed.append(Assumed(arch, *others))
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
    return load([kernel], arch)[kernel]
